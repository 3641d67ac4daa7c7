"""Score a checkpoint on a dataset or a task.

    python evaluate.py --checkpoint=RUN [--dataset=D] [--split=val|test|all] [--predictions=OUT.jsonl] [--json]
    torchrun --nproc_per_node=8 evaluate.py --checkpoint=RUN

A task's own keys are flags here too. docs/evaluating.md explains each figure.
"""

import json
import math
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, run_script, say
from nanobst.evaluation.data_keys import DataKeys
from nanobst.keys import key
from nanobst.overrides import read_overrides
from nanobst.prelude import before_imports


@dataclass(frozen=True)
class Settings(DataKeys):
    checkpoint: str = key("out", "a run folder, or any other model that sample.py takes", heading="Scoring")
    max_rows: int = key(0, "score only this many rows, spread evenly; 0 = all", least=0)
    predictions: str = key("", "a JSON Lines file for each row's prompt, expected, generated and right")
    join_tries: int = key(
        0, "for a gap, weigh this many draws by its goal; 0 = as its task says", least=0, below=4097
    )
    tries: int = key(
        0, "also draw this many answers for each row, for pass_at and a vote", least=0, below=4097
    )
    temperature: float = key(1.0, "of those draws", least=0)
    seed: int = key(1337, "likewise", least=0, below=2**63)
    json: bool = key(False, "print one JSON object")


if __name__ == "__main__":
    before_imports(Settings, __doc__)

import torch.distributed as dist

from nanobst import atomic, check
from nanobst.api import pick_precision
from nanobst.data import dataset_keys
from nanobst.evaluation.answers import FilledGap, Prediction, Tries, scores_of
from nanobst.evaluation.loading import load_with_data
from nanobst.evaluation.referee import last_scores, score_rows, spread_rows
from nanobst.hardware import claim_device
from nanobst.sampling.writing_task import decodes_itself
from nanobst.tasks.gap_rows import Gaps
from nanobst.training.log import figure
from nanobst.world import World, backend_for, is_one_of_several, rendezvous


def check_writable(path: Path, dataset: Any) -> None:
    """Before any work is done. Only earlier predictions are ever replaced, and never while they are the data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.exists():
        return
    is_predictions = False
    if path.is_file() and not (isinstance(dataset, str) and Path(dataset).resolve() == path):
        with open(path, "rb") as file, suppress(ValueError, TypeError):
            line = file.readline(1 << 24)
            is_predictions = not line or tuple(json.loads(line)) in (Prediction._fields, FilledGap._fields)
    if not is_predictions:
        raise UserError(f"--predictions would replace {path}, which is not ours to replace; name another")


def write_predictions(path: Path, predictions: list[Prediction]) -> None:
    with atomic.atomic_file(path) as file:
        for prediction in predictions:
            file.write(json.dumps(prediction._asdict(), ensure_ascii=False).encode(errors="replace") + b"\n")
    say(f"wrote {len(predictions):,} predictions to {path}")


def score(settings: Settings, world: World) -> dict[str, Any]:
    out = Path(settings.predictions).expanduser().resolve() if settings.predictions else None
    if out:
        world.from_rank_0(lambda: check_writable(out, settings.dataset))
    model, tokenizer, split, name = load_with_data(settings.checkpoint, settings, world.device)
    indices, has_answers = spread_rows(split, settings.max_rows), split.has_answers
    if (asks := "--predictions" if out else "--tries" * bool(settings.tries)) and not has_answers:
        raise UserError(f"this data is running text, with no prompts to answer; drop {asks}")
    if settings.join_tries > 1:
        if not isinstance(split, Gaps):
            raise UserError("join_tries is for a task with gaps, and this data has none; use --tries")
        if decodes_itself(model):
            raise UserError(
                "this model writes through its own generate_batch, which weighs no draws; drop join_tries"
            )
    if isinstance(split, Gaps):
        split.join_tries = settings.join_tries
    of_all = f" of {split.size:,}" if len(indices) < split.size else ""
    can_write = decodes_itself(model) or check.is_decodable(model, split.rows(indices[:1]))
    if asks and not can_write:
        raise UserError(check.why_not_decodable(model))
    judged = "the data's check of each answer" if split.check and can_write else "exact match"
    unit = f"rows ({name}), by {judged}" if has_answers else f"windows of {split.width - 1} tokens ({name})"
    say(f"scoring {len(indices):,}{of_all} {unit}")

    dtype = pick_precision(settings.dtype, world.device)
    generates = bool(out or (has_answers and model.config.answer_length))
    tries = Tries(settings.tries, settings.temperature, settings.seed) if settings.tries else None
    keys: dict[str, Any] = dict(predictions=generates, progress=True, tries=tries)
    metrics, predictions, tried = score_rows(model, split, indices, tokenizer, dtype, world, name, **keys)
    if out:
        if not math.isfinite(metrics["loss"]):
            raise UserError("the model's output is not finite; try --dtype=float32 or an earlier checkpoint")
        world.from_rank_0(lambda: write_predictions(out, predictions))
    if split.rows(indices[:1]).graded is not None:  # a prompt is never written backward
        metrics.pop("loss_prev_token", None)
    metrics |= last_scores(model, split, indices, tokenizer)
    used = dataset_keys.task_keys(model.config, "train" if name == "all" else name)
    report = {"split": name, **({"task_keys": used} if used else {}), "rows": len(indices), **metrics}
    if tries:
        report |= scores_of(tried, tries.count, split.asked / (split.asked + split.unasked))
    bounds = [metric for metric in model.bounded_metrics() if metric in metrics]
    return report | ({"bounds": bounds} if bounds else {})


def print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        unknown = [name for name, x in report.items() if isinstance(x, float) and not math.isfinite(x)]
        return print(json.dumps(report | dict.fromkeys(unknown)))  # JSON has no NaN
    for name, value in report.items():
        if isinstance(value, float):
            value = "<= " * (name in report.get("bounds", ())) + figure(name, value)
        if name == "pass_at":
            value = ", ".join(f"{k}: {figure(name, chance)}" for k, chance in value.items())
        if name != "bounds":
            print(f"{name:18} {dataset_keys.spelt(value) if isinstance(value, dict) else value}")


def main(argv: list[str]) -> dict[str, Any]:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    world = World(claim_device(settings.device))
    if is_one_of_several():
        dist.init_process_group(backend_for("auto", world.device), **rendezvous())
        world = World.of_process_group(world.device)
    report = score(settings, world)
    world.leave()
    if world.rank == 0:
        print_report(report, settings.json)
    return report


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower batch_size or block_size")
