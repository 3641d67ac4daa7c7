"""What do a model's states hold? Fit linear probes for a task's true beliefs, or else for the token k steps on.

    python -m nanobst probe RUN... [--ahead=1,2,3,4] [--layers=-1] [--dataset=D] [--out=probes.png]

A RUN is a run folder, or any other model that sample.py takes. docs/evaluating.md explains the method.
"""

# ruff: noqa: E402
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nanobst.errors import UserError, run_script, say, warn
from nanobst.evaluation.data_keys import DataKeys
from nanobst.keys import key
from nanobst.overrides import asks_for_help, read_command


@dataclass(frozen=True)
class Options(DataKeys):
    ahead: tuple[int, ...] = key(
        (), "steps to the token; left out, a task's beliefs or else 1,2,3,4", 1, 1025, heading="Probes"
    )
    layers: tuple[int, ...] = key(
        (), "0 is the embeddings, and n the output of block n; left out, the last, or all for beliefs"
    )
    positions: Literal["auto", "prompt_end", "all"] = key(
        "auto", "whose states are probed; auto = a prompt's last token, or all of a text"
    )
    examples: int = key(20_000, "most states to use", least=100, below=2_000_001)
    seed: int = key(1337, "decides the order in which a probe meets them", least=0, below=2**63)
    labels: tuple[str, ...] = key((), "names of the runs, separated by commas; by default their paths")
    out: str = key("probes.png", "the picture; .svg and .pdf work too, and empty draws none")
    json: bool = key(False, "print a JSON object for each line of the table")


if __name__ == "__main__" and any(map(asks_for_help, sys.argv[1:])):  # before torch, which takes seconds
    read_command(Options, ["--help"], __doc__)

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from nanobst import check
from nanobst.api import open_source, pick_precision
from nanobst.data.splits import Split, epoch_order
from nanobst.evaluation.beliefs import Probe, can_be_read, probe_layers
from nanobst.evaluation.loading import load_with_data
from nanobst.experiments import pictures
from nanobst.experiments.results import aligned
from nanobst.hardware import autocast, pick_device
from nanobst.sampling.windows import checked_layer, encode_to_layer
from nanobst.tasks.gap_rows import Documents
from nanobst.user_files import SAVED

Row = dict[str, Any]  # run, layer, ahead, accuracy, majority, tested; or run, state, r2, longer_r2
FITTING, TUNING, TESTING = range(3)
# The part of each row, in turn.
PARTS = (FITTING, TESTING, FITTING, TUNING, FITTING, FITTING, TESTING, FITTING, FITTING, FITTING)
LEAST_ROWS = 100  # long rows give only some of their states, so that the examples come from this many
BATCH, STEPS_PER_ROUND, MOST_ROUNDS, PATIENCE = 256, 50, 60, 4
TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])


class Examples(NamedTuple):
    states: Tensor  # (N, C)
    targets: Tensor  # (N, K): the token each number of steps ahead, or -1 past the answer or document
    parts: Tensor  # (N,) FITTING, TUNING or TESTING; a row's examples stay together


class ProbeScore(NamedTuple):
    accuracy: float
    majority: float  # the accuracy of always guessing the commonest fitting token
    tested: int


@torch.no_grad()
def collect(
    model: Any, split: Split, layer: int, ahead: Sequence[int], at_prompt_end: bool, most: int
) -> Examples:
    """States of the forward encoder alone, since a backward one has read the tokens that are asked for."""
    order = epoch_order(0, np.arange(min(split.size, most)), split.size)
    per_row, device = most // min(split.size, LEAST_ROWS), next(model.parameters()).device
    found, count, size = [], 0, model.config.batch_size
    for first in range(0, len(order), size):
        batch = model.with_longer_prompts(split.rows(order[first : first + size]))
        scored = model.scored(batch) if batch.graded is None else batch.graded
        targets = torch.stack([_tokens_ahead(batch.tokens, scored, k, model.config.eos_id) for k in ahead], 2)
        place = scored.cumsum(dim=1) - 1  # among its row's scored positions
        stride = (-(-scored.sum(dim=1, keepdim=True) // per_row)).clamp(min=1)
        chosen = scored & (place == 0 if at_prompt_end else place % stride == 0)
        states = encode_to_layer(model, batch.tokens[:, :-1].to(device), False, layer)
        parts = torch.tensor(PARTS)[(first + chosen.nonzero()[:, 0]) % len(PARTS)]
        found.append((states[chosen].float(), targets[chosen].to(device), parts.to(device)))
        if (count := count + len(parts)) >= most:
            break
    return Examples(*(torch.cat(column)[:most] for column in zip(*found, strict=True)))


def _tokens_ahead(tokens: Tensor, scored: Tensor, k: int, eos: int) -> Tensor:
    """(B, T): token i + k, if all up to it are scored and no EOS lies between; else -1."""
    T = scored.size(1)
    later, scored = F.pad(tokens[:, 1:], (0, k), value=-1), F.pad(scored, (0, k))
    reached = scored[:, :T].clone()
    for step in range(1, k):
        reached &= scored[:, step : step + T] & (later[:, step - 1 : step - 1 + T] != eos)
    return torch.where(reached, later[:, k - 1 : k - 1 + T], -1)


@torch.enable_grad()
def fit_and_test(states: Tensor, targets: Tensor, parts: Tensor, seed: int) -> ProbeScore | None:
    """Logistic regression, stopped where it does best on the tuning rows. None if a part has no example."""
    fitting, tuning, testing = ((parts == part) & (targets >= 0) for part in (FITTING, TUNING, TESTING))
    if not (fitting.any() and tuning.any() and testing.any()):
        return None
    x = (states - states[fitting].mean(dim=0)) / states[fitting].std(dim=0, correction=0).clamp(min=1e-6)
    tokens, labels, counts = targets[fitting].unique(return_inverse=True, return_counts=True)
    weight = x.new_zeros(len(tokens), x.size(1), requires_grad=True)
    bias = counts.float().log().requires_grad_()  # so it starts as the majority guess
    optimizer = torch.optim.AdamW([weight, bias], lr=0.1 / x.size(1) ** 0.5, weight_decay=0)
    inputs, generator = x[fitting], torch.Generator().manual_seed(seed)

    @torch.no_grad()
    def accuracy(chosen: Tensor) -> float:
        guesses = torch.cat([F.linear(piece, weight, bias).argmax(dim=1) for piece in x[chosen].split(1024)])
        return int((tokens[guesses] == targets[chosen]).sum()) / len(guesses)

    majority = tested = accuracy(testing)
    best, best_round = accuracy(tuning), 0
    for done in range(1, MOST_ROUNDS + 1):
        for picks in torch.randint(len(inputs), (STEPS_PER_ROUND, BATCH), generator=generator).to(x.device):
            optimizer.zero_grad()
            F.cross_entropy(F.linear(inputs[picks], weight, bias), labels[picks]).backward()
            optimizer.step()
        if (tuned := accuracy(tuning)) > best:
            best, best_round, tested = tuned, done, accuracy(testing)
        if best == 1 or done - best_round >= PATIENCE:
            break
    return ProbeScore(tested, majority, int(testing.sum()))


def probe_run(source: str, label: str, options: Options) -> tuple[list[Row], Probe | None]:
    """The lines of the table and, for beliefs, the last layer's probe."""
    say(f"opening {source}")
    device, checkpoint = pick_device(options.device), open_source(source, options.n_head, options.tokenizer)
    trained = checkpoint.config
    file, arch = _model_file(trained.model, options.model), _model_file(trained.arch, options.arch)
    model, _, split, name = load_with_data(checkpoint, replace(options, model=file, arch=arch), device)
    if isinstance(split, Documents) and split.has_beliefs and not options.ahead and can_be_read(model):
        say(f"probing {label} for the true beliefs")
        rows, last = probe_layers(model, split, options.layers)
        return [{"run": label, **row} for row in rows], last
    check.require_decodable(model)  # or its states may have read the tokens that are asked for
    has_prompts = split.rows(np.arange(1)).graded is not None
    if options.positions == "prompt_end" and not has_prompts:
        raise UserError(f"the data of {label} is running text, with no prompts; use --positions=all")
    at_prompt_end = has_prompts and options.positions != "all"
    say(f"probing {label} at {'the last token of each prompt' if at_prompt_end else 'every scored position'}")
    rows, ahead = [], options.ahead or (1, 2, 3, 4)
    for layer in [checked_layer(model, layer) for layer in options.layers or [-1]]:
        with autocast(device, pick_precision(options.dtype, device)):
            examples = collect(model, split, layer, ahead, at_prompt_end, options.examples)
        for column, k in enumerate(tqdm(ahead, unit=" probes", leave=False, disable=None)):
            score = fit_and_test(examples.states, examples.targets[:, column], examples.parts, options.seed)
            if score:
                rows.append({"run": label, "layer": layer, "ahead": k, **score._asdict()})
            else:
                warn(f"{label} is not probed {k} ahead: too few of its {name} rows go on for so long")
    return rows, None


def _model_file(trained_as: str, named: str) -> str:
    """Runs may differ in kind. Each that needs a file takes the one of its own name among those named."""
    files = named.split(",") if trained_as.startswith(SAVED) else [""]
    return next((file for file in files if Path(file).name == Path(trained_as).name), files[0])


# ---- The table and the pictures


def table(rows: list[Row]) -> str:
    """Markdown, with its columns lined up for a terminal."""
    cells = [[f"{x:.3f}" if isinstance(x, float) else str(x) for x in row.values()] for row in rows]
    return "\n".join(aligned([list(rows[0]), *([x.replace("|", "\\|") for x in line] for line in cells)]))


def plot_accuracies(rows: list[Row]) -> Any:
    figure = pictures.new_figure(6, 4)
    axes = figure.add_subplot(xlabel="tokens ahead", ylabel="held-out accuracy of a linear probe")
    lines, names = [], []
    probes = list(dict.fromkeys((row["run"], row["layer"]) for row in rows))
    for (run, layer), colour in zip(probes, pictures.colours(len(probes)), strict=True):
        own = [row for row in rows if (row["run"], row["layer"]) == (run, layer)]
        own.sort(key=lambda row: row["ahead"])
        ahead, accuracy, majority = ([row[name] for row in own] for name in ("ahead", "accuracy", "majority"))
        baseline = axes.plot(ahead, majority, ":", color="gray")
        lines += axes.plot(ahead, accuracy, "o-", color=colour)
        names.append(f"{run}, layer {layer}")
    axes.set(xticks=sorted({row["ahead"] for row in rows}), ylim=(-0.03, 1.03))
    pictures.finish(figure, lines + baseline, [*names, "commonest token"], columns=2)
    return figure


def plot_beliefs(probes: dict[str, Probe]) -> Any:
    """The true beliefs, and beside them what each probe finds. A point's colour follows from its true belief."""
    first = next(iter(probes.values()))
    panels = [("True beliefs\n", first.true, first.true)]
    panels += [(f"{name}\nR² = {each.r2:.3f}", each.true, each.found) for name, each in probes.items()]
    down = math.ceil(len(panels) / 4)
    across = math.ceil(len(panels) / down)
    figure = pictures.new_figure(3.6 * across, 3.6 * down)
    figure.set_dpi(170)
    for number, (title, true, shown) in enumerate(panels, 1):
        axes, (to_plane, to_colour) = figure.add_subplot(down, across, number, aspect="equal"), _views(true)
        is_triangle, frame = to_plane is TRIANGLE, true @ to_plane
        if is_triangle:
            frame = TRIANGLE
            axes.fill(*TRIANGLE.T, facecolor="none", edgecolor="0.7", linewidth=0.7)
        size = 2 if shown is not true or len(np.unique(true.round(4), axis=0)) > 300 else 24
        axes.scatter(*(shown @ to_plane).T, size, to_colour, linewidths=0, alpha=0.7, rasterized=True)
        low, high = frame.min(axis=0), frame.max(axis=0)
        margin = (0.08 if is_triangle else 0.2) * (high - low).max()
        axes.set(xlim=(low[0] - margin, high[0] + margin), ylim=(low[1] - margin, high[1] + margin))
        axes.set_title(title, fontsize=11, parse_math=False)
        axes.set_axis_off()
    return figure


def _views(true: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An (S, 2) projection, and (N, 3) colours: of a distribution over three states, or by principal components."""
    if true.shape[1] == 3 and true.min() >= 0 and np.allclose(true.sum(axis=1), 1):
        return TRIANGLE, true.clip(0, 1) * 0.9
    directions = np.linalg.svd(true - true.mean(axis=0), full_matrices=False)[2].T
    components = np.pad(directions, [(0, 0), (0, 2)])[:, :3]
    shades = true @ components
    return components[:, :2], 0.85 * (shades - shades.min(axis=0)) / np.ptp(shades, axis=0).clip(min=1e-9)


def main(argv: list[str]) -> list[Row]:
    sources, options = read_command(Options, argv, __doc__)
    sources, out = sources or ["out"], Path(options.out).expanduser()
    labels = options.labels or sources
    if len(labels) != len(sources) or len(set(labels)) < len(labels):
        raise UserError(
            f"there are {len(sources)} runs and {len(set(labels))} distinct labels; give one each"
        )
    if options.out:
        pictures.check_name(out)

    found = {label: probe_run(source, label, options) for source, label in zip(sources, labels, strict=True)}
    rows = [row for own, _ in found.values() for row in own]
    beliefs = {label: probe for label, (_, probe) in found.items() if probe is not None}
    if len({tuple(row) for row in rows}) > 1:
        raise UserError(
            "these runs' tasks do not all state the same beliefs; probe them apart, or give --ahead"
        )
    if not rows:
        raise UserError("there are too few rows to probe; name more with --dataset, or lower --ahead")
    print("\n".join(map(json.dumps, rows)) if options.json else table(rows), flush=True)
    if options.out:
        pictures.save(plot_beliefs(beliefs) if beliefs else plot_accuracies(rows), out)
        say(f"wrote {out}")
    return rows


if __name__ == "__main__":
    run_script(lambda: main(sys.argv[1:]), "lower examples or batch_size")
