"""The definitions, written slowly: one document and one pair at a time, with no masks and no tricks."""

import torch
import torch.nn.functional as F


def forward_state(model, row, i):
    """Encode the document of token i, up to i, on its own."""
    start = max((k for k in range(i + 1) if row[k] == model.config.eos_id), default=0)
    return model.encode(torch.tensor([row[start : i + 1]]))[0, -1]


def backward_state(model, row, j):
    end = min((k for k in range(j, len(row)) if row[k] == model.config.eos_id), default=len(row) - 1)
    return model.encode(torch.tensor([row[j : end + 1][::-1]]), reverse=True)[0, -1]


def all_pairs(row, scored, config):
    """(i, j, next target, previous target). None stands for an empty side and for an unknown target."""
    eos, last, pairs = config.eos_id, len(row) - 1, []
    scored = [flag and i >= config.context_length for i, flag in enumerate(scored)]
    for i in range(last):
        for j in range(i + 1, last + 1):
            if eos in row[i + 1 : j] or not all(scored[i:j]):
                continue
            too_far = 0 < config.bst_pair_maximum_gap <= j - i
            if j - i >= config.bst_pair_minimum_gap and not too_far:
                stops = j - i == 1 and config.bst_single_gap_prediction_mode == "eos"
                pairs.append((i, j, *((eos, eos) if stops else (row[i + 1], row[j - 1]))))
            if row[j] != eos and (j == last or not scored[j]):  # cut on the right
                pairs.append((i, None, row[i + 1], None))
            if i == 0 and row[0] != eos:  # cut on the left
                pairs.append((None, j, None, row[j - 1]))
    return pairs


def bst_loss(model, batch):
    empty, means = [model.config.eos_id], []
    for row, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True):
        f = {i: forward_state(model, row, i) for i in range(len(row) - 1)} | {
            None: forward_state(model, empty, 0)
        }
        b = {j: backward_state(model, row, j) for j in range(1, len(row))} | {
            None: backward_state(model, empty, 0)
        }
        losses = [
            F.cross_entropy(model.predict(f[i], b[j], reverse), torch.tensor(target))
            for i, j, *targets in all_pairs(row, scored, model.config)
            for reverse, target in zip((False, True), targets, strict=True)
            if target is not None
        ]
        means += [torch.stack(losses).mean()] if losses else []
    return torch.stack(means).mean()


def next_token_loss(model, batch):
    losses = [
        F.cross_entropy(model.predict(forward_state(model, row, i)), torch.tensor(row[i + 1]))
        for row, scored in zip(batch.tokens.tolist(), batch.scored.tolist(), strict=True)
        for i in range(model.config.context_length, len(scored))
        if scored[i]
    ]
    return torch.stack(losses).mean()
