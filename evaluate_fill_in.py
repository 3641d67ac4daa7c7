"""Score a model's fill-ins on held-out documents, whose last tokens give a start, a middle and an ending.

python evaluate_fill_in.py --checkpoint=out/bst [--judge=out/gpt] [--sampling_mode=M] [--key=value ...]

docs/evaluating.md explains each figure.
"""

import json
import sys
from dataclasses import dataclass, replace
from typing import Any

from nanobst.errors import UserError, run_script, warn
from nanobst.keys import key
from nanobst.overrides import read_overrides
from nanobst.prelude import before_imports
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.model_keys import ModelKeys


@dataclass(frozen=True)
class Settings(ModelKeys, Decoding):
    max_new_tokens: int = key(
        96, "a fill-in that reaches this many tokens has not stopped by itself", least=1
    )
    rollout_count: int = key(16, "texts that a search tries", least=1)
    join_tries: int = key(
        1,
        "with a length, keep the best of this many draws, which flatters the judge's figure",
        least=1,
        below=1025,
    )
    checkpoint: str = key("out", "the model: a run folder or any other source that sample.py takes")
    judge: str = key("", "a separately trained GPT, to score the ending after each generated middle")
    dataset: str = key(
        "", "take documents from this data's validation split; left out, the model's own", heading="Fill-ins"
    )
    documents: int = key(100, "held-out documents to score", least=1)
    start_tokens: int = key(32, "length of the start", least=1)
    middle_tokens: int = key(32, "length of the true middle", least=1)
    ending_tokens: int = key(24, "length of the ending, which is the goal", least=1)
    last_tokens: int = key(4, "the middle's last tokens, whose loss is also given apart", least=1)
    samples: int = key(0, "print the first N fill-ins, unedited", least=0)
    json: bool = key(False, "print one JSON object")
    sentences: bool = key(False, "take three whole sentences as the start, the middle and the ending")


if __name__ == "__main__":
    before_imports(Settings, __doc__)

from nanobst.api import load, open_source
from nanobst.data.datasets import load_dataset
from nanobst.data.split_keys import is_same_data
from nanobst.data.unseen import require_held_out
from nanobst.evaluation.fill_in import gaps_between_sentences, held_out_gaps, score_fill_ins
from nanobst.sampling.printing import GOAL_STYLE, PROMPT_STYLE, SEPARATOR, show
from nanobst.sampling.writing_task import check_request


def main(argv: list[str]) -> dict[str, Any]:
    settings = Settings(**read_overrides(Settings, argv, __doc__))
    checkpoint = open_source(settings.checkpoint, settings.n_head, settings.tokenizer)
    model = load(checkpoint, **settings.loading())
    check_request(model.network, settings.sampling_mode, has_goal=False)
    judge = load(settings.judge, settings.device, settings.dtype) if settings.judge else None
    if judge is not None and judge.config.gpt_mode == "fim":
        raise UserError("a gpt_mode=fim model never learned to write endings; use a plain GPT as the judge")

    config = replace(model.config, gpt_mode="next_token", prepare_batch=None)  # documents as they are written
    if settings.dataset and not is_same_data(settings.dataset, config.dataset):
        config = replace(config, val_dataset="", test_dataset="", val_keys=None, test_keys=None)
    config = replace(config, dataset=settings.dataset or config.dataset, eval_only=True)
    sizes = settings.start_tokens, settings.middle_tokens, settings.ending_tokens
    dataset = load_dataset(config, model.tokenizer)
    require_held_out(config, dataset, checkpoint.config, checkpoint.loop, "val")
    split, count, inside = dataset.val, settings.documents, settings.open_goal
    if settings.sentences:
        gaps = gaps_between_sentences(split, model.tokenizer, 4 * sum(sizes), count, inside)
        enough, fix = "three sentences", "drop sentences"
    else:
        gaps = held_out_gaps(split, model.tokenizer, sizes, count, inside)
        enough, fix = f"{sum(sizes)} tokens", "lower start_tokens or middle_tokens"
    if not gaps:
        raise UserError(f"no held-out document has {enough}; {fix}")
    if len(gaps) < count:
        warn(f"only {len(gaps)} held-out documents have {enough}")
    if (longest := max(sum(map(len, gap)) for gap in gaps)) > config.block_size:
        warn(f"these {longest} tokens are more than the model's context of {config.block_size}")

    means, samples = score_fill_ins(
        (model.network, model.tokenizer),
        None if judge is None else (judge.network, judge.tokenizer),
        gaps,
        settings.last_tokens,
        settings,
    )
    figures = {"sampling_mode": settings.sampling_mode, "documents": len(gaps), **means}
    report = figures | {"samples": samples[: settings.samples]}
    if settings.json:
        show(json.dumps(report) + "\n")
        return report
    for sample in samples[: settings.samples]:
        show(sample["start"], PROMPT_STYLE)
        show(f"[{sample['generated']}{']' if sample['stopped'] or settings.length else '...]'}")
        show(sample["ending"], GOAL_STYLE)
        show(SEPARATOR)
    for name, value in figures.items():
        show(f"{name:40} {value:.3f}\n" if isinstance(value, float) else f"{name:40} {value}\n")
    return report


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower rollout_batch_size or max_new_tokens")
