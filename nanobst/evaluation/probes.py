"""How far ahead do a model's states see? Fit linear probes for the token k steps on, and compare checkpoints.

    python -m nanobst probe RUN... [--ahead=1,2,3,4] [--layers=-1] [--dataset=D] [--out=probes.png]

A RUN is a run folder, or any other model that sample.py takes. docs/evaluating.md explains the method.
"""

import json
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from tqdm import tqdm

from nanobst.errors import UserError, require, run_script, say, warn
from nanobst.evaluation.data_keys import DataKeys
from nanobst.experiments import pictures
from nanobst.experiments.results import aligned
from nanobst.keys import key
from nanobst.overrides import read_command
from nanobst.sampling.model_keys import ModelKeys
from nanobst.user_files import SAVED

Row = dict[str, Any]  # run, layer, ahead, accuracy, majority, tested


@dataclass(frozen=True)
class Options(DataKeys, ModelKeys):
    ahead: tuple[int, ...] = key((1, 2, 3, 4), "steps to the token; 1 is the next", 1, 1025, heading="Probes")
    layers: tuple[int, ...] = key((-1,), "0 is the embeddings, n the output of block n, and -1 the last")
    positions: Literal["auto", "prompt_end", "all"] = key(
        "auto", "whose states are probed; auto = a prompt's last token, or all of a text"
    )
    examples: int = key(20_000, "most states to use", least=100, below=2_000_001)
    seed: int = key(1337, "decides the order in which a probe meets them", least=0, below=2**63)
    labels: tuple[str, ...] = key((), "names of the runs, separated by commas; by default their paths")
    out: str = key("probes.png", "the picture; .svg and .pdf work too, and empty draws none")
    json: bool = key(False, "print a JSON object for each line of the table")


def probe_run(source: str, label: str, options: Options) -> list[Row]:
    say(f"opening {source}")
    # These import torch, which --help should not wait for.
    from nanobst import check
    from nanobst.api import open_source, pick_precision
    from nanobst.evaluation.linear_probe import collect, fit_and_test
    from nanobst.evaluation.referee import spread_rows
    from nanobst.evaluation.subject import open_subject
    from nanobst.hardware import autocast, pick_device
    from nanobst.sampling.windows import checked_layer

    device, checkpoint = pick_device(options.device), open_source(source, options.n_head, options.tokenizer)
    own = replace(options, arch=_model_file(checkpoint.config.arch, options.arch))
    subject = open_subject(checkpoint, _model_file(checkpoint.config.model, options.model), own, device)
    check.require_decodable(subject.model)  # or its states may have read the tokens that are asked for
    has_prompts = subject.split.rows(spread_rows(subject.split, 1)).graded is not None
    if options.positions == "prompt_end" and not has_prompts:
        raise UserError(f"the data of {label} is running text, with no prompts; use --positions=all")
    at_prompt_end = has_prompts and options.positions != "all"
    say(f"probing {label} at {'the last token of each prompt' if at_prompt_end else 'every scored position'}")
    rows = []
    for layer in [checked_layer(subject.model, layer) for layer in options.layers]:
        with autocast(device, pick_precision(options.dtype, device)):
            examples = collect(subject, layer, options.ahead, at_prompt_end, options.examples)
        for column, k in enumerate(tqdm(options.ahead, unit=" probes", leave=False, disable=None)):
            if score := fit_and_test(
                examples.states, examples.targets[:, column], examples.parts, options.seed
            ):
                rows.append({"run": label, "layer": layer, "ahead": k, **score._asdict()})
            else:
                warn(f"{label} is not probed {k} ahead: too few of its {subject.name} rows go on for so long")
    return rows


def _model_file(trained_as: str, named: str) -> str:
    """Runs may differ in kind. Each that needs a file takes the one of its own name among those named."""
    files = named.split(",") if trained_as.startswith(SAVED) else [""]
    return next((file for file in files if Path(file).name == Path(trained_as).name), files[0])


def table(rows: list[Row]) -> str:
    """Markdown, with its columns lined up for a terminal."""
    lines = [list(rows[0])]
    for row in rows:
        lines.append(
            [f"{x:.3f}" if isinstance(x, float) else str(x).replace("|", "\\|") for x in row.values()]
        )
    return "\n".join(aligned(lines))


def plot(rows: list[Row]) -> Any:
    """A matplotlib Figure. It is made without pyplot, so it needs no display."""
    figure = require("matplotlib.figure", "plot").Figure(figsize=(6, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel="tokens ahead", ylabel="held-out accuracy of a linear probe")
    lines, names = [], []
    probes = list(dict.fromkeys((row["run"], row["layer"]) for row in rows))
    for (run, layer), colour in zip(probes, pictures.colours(len(probes)), strict=True):
        own = sorted(
            (row["ahead"], row["accuracy"], row["majority"])
            for row in rows
            if (row["run"], row["layer"]) == (run, layer)
        )
        ahead, accuracy, majority = zip(*own, strict=True)
        baseline = axes.plot(ahead, majority, ":", color="gray")
        lines += axes.plot(ahead, accuracy, "o-", color=colour)
        names.append(f"{run}, layer {layer}")
    axes.set(xticks=sorted({row["ahead"] for row in rows}), ylim=(-0.03, 1.03))
    pictures.finish(figure, lines + baseline, [*names, "commonest token"], columns=2)
    return figure


def main(argv: list[str]) -> list[Row]:
    sources, options = read_command(Options, argv, __doc__)
    sources, out = sources or ["out"], Path(options.out).expanduser()
    labels = options.labels or sources
    if len(labels) != len(sources) or len(set(labels)) < len(labels):
        raise UserError(
            f"there are {len(sources)} runs and {len(set(labels))} different labels; give one each"
        )
    if not options.ahead or not options.layers:
        raise UserError("ahead and layers each need a number, as in --ahead=1,2 --layers=-1")
    if options.out:
        pictures.check_name(out)

    rows = [
        row
        for source, label in zip(sources, labels, strict=True)
        for row in probe_run(source, label, options)
    ]
    if not rows:
        raise UserError("there are too few rows to probe; name more with --dataset, or lower --ahead")
    print("\n".join(map(json.dumps, rows)) if options.json else table(rows), flush=True)
    if options.out:
        pictures.save(plot(rows), out)
        say(f"wrote {out}")
    return rows


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower examples or batch_size")
