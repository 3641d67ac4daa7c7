"""For `nanobst probe`: how well each layer holds a task's true beliefs, beside three controls, and a picture."""

import math
import random
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from nanobst import check
from nanobst.evaluation.beliefs import Probe, prefix_states, probe, texts_to_probe
from nanobst.experiments import pictures
from nanobst.models import build_model
from nanobst.randomness import derive_seed
from nanobst.sampling.windows import checked_layer
from nanobst.tasks.gap_rows import Documents

LAST_TOKENS, LONGER_DOCUMENTS = 4, 300
TRIANGLE = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])


class Reading(NamedTuple):
    name: str
    probe: Probe
    longer_r2: float | None  # on the tokens of longer documents that lie past the end of any usual one


def read_model(model: Any, split: Documents, layers: Sequence[int]) -> Iterator[Reading]:
    """Each of these layers, or all of them. A model that does not read from left to right shows only its last."""
    depth = checked_layer(model, -1)
    layers = [checked_layer(model, layer) for layer in layers] or range(depth + 1)
    for layer in layers if check.is_decodable(model) else [depth]:
        yield _read(f"layer {layer}", split, _states(model, split, layer))


def read_controls(model: Any, split: Documents) -> Iterator[Reading]:
    untrained = build_model(model.config).to(next(model.parameters()).device).eval()
    yield _read("the untrained model", split, _states(untrained, split, None))
    if split.file.has_next_tokens:
        yield _read("the true next-token distribution", split, split.next_tokens)
    yield _read(f"the last {LAST_TOKENS} tokens", split, partial(_last_tokens, split))


def _states(model: Any, split: Documents, layer: int | None) -> Any:
    """Rotary positions go on past the context, and so a longer document is read whole."""
    has_table = any(name.endswith("position_embedding.weight") for name, _ in model.named_parameters())

    def states(texts: list[str]) -> list[np.ndarray]:
        is_whole = not has_table and texts[0] not in split.texts
        return prefix_states(model, split, texts, layer, context=sys.maxsize * is_whole)

    return states


def _last_tokens(split: Documents, texts: list[str]) -> list[np.ndarray]:
    """(tokens, LAST_TOKENS * V) for each: those tokens, one-hot."""
    documents = list(map(split.encode, texts))
    used = np.unique(np.concatenate(documents))
    padded = [np.pad(np.equal.outer(ids, used), [(LAST_TOKENS - 1, 0), (0, 0)]) for ids in documents]
    return [
        np.hstack([rows[n : len(rows) - LAST_TOKENS + n + 1] for n in range(LAST_TOKENS)]) for rows in padded
    ]


@lru_cache(maxsize=1)  # every layer and control of a run is read on the same documents
def _documents(split: Documents) -> list[tuple[list[str], list[np.ndarray]]]:
    """The held-out texts with their beliefs, and then the longer ones if the task has any."""
    groups = [texts_to_probe(split, split.texts)]
    if split.file.has_longer_documents:
        rng = random.Random(derive_seed("longer"))
        longer = [split.file.document(rng, "longer_document").prompt for _ in range(LONGER_DOCUMENTS)]
        groups.append(texts_to_probe(split, longer))
    return [(texts, split.beliefs(texts)) for texts in groups]


def _read(name: str, split: Documents, states_of: Any) -> Reading:
    (texts, beliefs), *longer = _documents(split)
    usual, longer_r2 = max(map(len, beliefs)), None
    for own_texts, own_beliefs in longer:
        longer_r2 = probe([x[usual:] for x in states_of(own_texts)], [x[usual:] for x in own_beliefs]).r2
    return Reading(name, probe(states_of(texts), beliefs), longer_r2)


def plot(probes: dict[str, Probe]) -> Any:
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
    components = np.pad(np.linalg.svd(true - true.mean(axis=0), full_matrices=False)[2].T, [(0, 0), (0, 2)])[
        :, :3
    ]
    shades = true @ components
    return components[:, :2], 0.85 * (shades - shades.min(axis=0)) / np.ptp(shades, axis=0).clip(min=1e-9)
