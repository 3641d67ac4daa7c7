"""How much of a task's true belief state a model's state holds, by the R² of an affine map from one to the other.

Shapes: N tokens of all the documents, C = n_embd, S hidden states.
"""

import math
import random
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from nanobst import check
from nanobst.data.answers import document_opening
from nanobst.models import build_model
from nanobst.randomness import derive_seed
from nanobst.sampling.windows import Passage, Window, checked_layer, long_stride, read_passages
from nanobst.sampling.writing_task import is_fim
from nanobst.tasks.gap_rows import Documents

MOST_TOKENS = 100_000  # of documents for one probe
LAST_TOKENS, LONGER_DOCUMENTS = 4, 300


class Probe(NamedTuple):
    r2: float
    true: np.ndarray  # (about N / 2, S) beliefs, in the documents that the probe was not fitted on
    found: np.ndarray  # what it makes of their states


def probe(states: Sequence[np.ndarray], beliefs: Sequence[np.ndarray]) -> Probe:
    """Each has an array for each document. Every other document fits the map, and the rest score it.

    A document's last token is left out: nothing follows it, so a model has no more use for the belief.
    """
    states, beliefs = [x[:-1] for x in states], [x[:-1] for x in beliefs]
    inputs = [np.pad(np.concatenate(states[n::2]), [(0, 0), (0, 1)], constant_values=1) for n in (0, 1)]
    fitted, true = (np.concatenate(beliefs[n::2]) for n in (0, 1))
    if not (len(true) and all(np.isfinite(x).all() for x in inputs) and (variance := true.var(axis=0).sum())):
        return Probe(math.nan, true, np.full_like(true, math.nan))
    # Directions that vary less than float32 can tell are rounding errors.
    found = inputs[1] @ np.linalg.lstsq(inputs[0].astype(float), fitted, rcond=1e-6)[0]
    return Probe(float(1 - np.square(found - true).sum(axis=1).mean() / variance), true, found)


def texts_to_probe(split: Documents, texts: Sequence[str]) -> list[str]:
    tokens = np.cumsum([len(split.encode(text)) for text in texts])
    return list(texts[: max(2, int(tokens.searchsorted(MOST_TOKENS)))])


def can_be_read(model: Any) -> bool:
    return hasattr(model, "state_after") or check.is_decodable(model)


@torch.no_grad()
def prefix_states(
    model: Any, split: Documents, texts: Sequence[str], layer: int | None = None, context: int = 0
) -> list[np.ndarray]:
    """(tokens, C) for each text: the state after each of its prefixes, which has read nothing but that prefix."""
    tokenizer, documents = split.tokenizer, list(map(split.encode, texts))
    mark = [tokenizer.fim_id] if tokenizer.fim_id and is_fim(model) else []  # after an empty goal
    opening = [tokenizer.eos_id, *mark, *document_opening(tokenizer)]
    window = Window(context or model.encoder_context(), long_stride(model.config))
    if check.is_decodable(model):
        passages = [Passage(window, opening + ids, len(ids)) for ids in documents]
        states = read_passages(model, False, passages, layer)
    else:
        seen = [tuple(window.of(opening + ids[: n + 1])) for ids in documents for n in range(len(ids))]
        prefixes = list(dict.fromkeys(seen))
        state_of = dict(zip(prefixes, model.state_after(list(map(list, prefixes))), strict=True))
        states = torch.stack([state_of[prefix] for prefix in seen]).split(list(map(len, documents)))
    return [x.float().cpu().numpy() for x in states]


def belief_scores(model: Any, split: Documents, indices: np.ndarray) -> dict[str, float]:
    """belief_r2 on the whole split, and best_loss on these rows of it."""
    scores, texts = {}, texts_to_probe(split, split.texts)
    with check.no_side_effects(model):
        if can_be_read(model.eval()):
            scores["belief_r2"] = probe(prefix_states(model, split, texts), split.beliefs(texts)).r2
    if split.file.has_next_tokens:
        scores["best_loss"] = best_loss(split, [split.texts[n % len(split.texts)] for n in indices])
    return scores


def best_loss(split: Documents, texts: list[str]) -> float:
    """Of the true distribution. The task states none for a document's first token or its end, so those are counted."""
    drawn = [split.encode(example.prompt) for example in split.task.survey]
    firsts, lengths = Counter(ids[0] for ids in drawn), Counter(map(len, drawn))
    chances: list[float] = []
    for ids, following in zip(map(split.encode, texts), split.next_tokens(texts), strict=True):
        chances += [max(1, count) / len(drawn) for count in (firsts[ids[0]], lengths[len(ids)])]
        chances += following[range(len(ids) - 1), ids[1:]].tolist()
    return float(-np.log(chances).mean())


# ---- For `nanobst probe`: each layer, beside three controls


def probe_layers(model: Any, split: Documents, layers: Sequence[int]) -> tuple[list[dict[str, Any]], Probe]:
    """The scores of these layers, or of all, and then of the controls; and the last layer's probe."""
    depth = checked_layer(model, -1)
    layers = [checked_layer(model, layer) for layer in layers] or range(depth + 1)
    layers = layers if check.is_decodable(model) else [depth]  # `state_after` gives only the last
    untrained = build_model(model.config).to(next(model.parameters()).device).eval()
    sources: list[tuple[str, Any]] = [(f"layer {n}", partial(_states, model, split, n)) for n in layers]
    sources.append(("the untrained model", partial(_states, untrained, split, None)))
    if split.file.has_next_tokens:
        sources.append(("the true next-token distribution", split.next_tokens))
    sources.append((f"the last {LAST_TOKENS} tokens", partial(_last_tokens, split)))

    texts = texts_to_probe(split, split.texts)
    beliefs = split.beliefs(texts)
    probes = [probe(states_of(texts), beliefs) for _, states_of in sources]
    rows = [{"state": name, "r2": own.r2} for (name, _), own in zip(sources, probes, strict=True)]
    if split.file.has_longer_documents:  # only their tokens past the end of any usual document count
        rng, usual = random.Random(derive_seed("longer")), max(map(len, beliefs))
        longer = [split.file.document(rng, "longer_document").prompt for _ in range(LONGER_DOCUMENTS)]
        texts = texts_to_probe(split, longer)
        beliefs = [x[usual:] for x in split.beliefs(texts)]
        for row, (_, states_of) in zip(rows, sources, strict=True):
            row["longer_r2"] = probe([x[usual:] for x in states_of(texts)], beliefs).r2
    return rows, probes[len(layers) - 1]


def _states(model: Any, split: Documents, layer: int | None, texts: list[str]) -> list[np.ndarray]:
    """Rotary positions go on past the context, and so a longer document is read whole."""
    has_table = any(name.endswith("position_embedding.weight") for name, _ in model.named_parameters())
    is_whole = not has_table and texts[0] not in split.texts
    return prefix_states(model, split, texts, layer, context=sys.maxsize * is_whole)


def _last_tokens(split: Documents, texts: list[str]) -> list[np.ndarray]:
    """(tokens, LAST_TOKENS * V) for each: those tokens, one-hot."""
    documents = list(map(split.encode, texts))
    used = np.unique(np.concatenate(documents))
    padded = [np.pad(np.equal.outer(ids, used), [(LAST_TOKENS - 1, 0), (0, 0)]) for ids in documents]
    return [
        np.hstack([rows[n : len(rows) - LAST_TOKENS + n + 1] for n in range(LAST_TOKENS)]) for rows in padded
    ]
