"""Best-first search over greedy rollouts: the `beam` and `goal_cond_plan` modes, in either direction."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nanobst.sampling.drafts import BRANCHING, Draft, reader_for, steps
from nanobst.sampling.healing import heal
from nanobst.sampling.kv_cache import CachedReader, Snapshot
from nanobst.sampling.windows import Passage, read_passages
from nanobst.sampling.writing_task import WritingTask, first_document

PAIRS_PER_PASS = 1024  # bounds the logits held while rollouts are scored


class Branch(NamedTuple):
    """A partial text in the queue: the first `depth` tokens of a rollout, then another token."""

    log_prob: float
    parent: Draft
    depth: int
    token: int


def search(task: WritingTask, keep: int, advance: Callable[[int], object]) -> list[Draft]:
    """The `keep` best rollouts, best first. `advance` hears how many more are done."""
    decoding, plans = task.decoding, task.decoding.sampling_mode.endswith("plan")
    penalty = decoding.length_penalty if task.fills_in and not plans and task.least < task.limit else 0

    def rank(draft: Draft) -> tuple[bool, float, int]:
        # By the token, an endless repetition is very probable, so a fill-in that was cut off comes last.
        is_cut_off = bool(penalty) and draft.ending == "length" and not decoding.length
        return is_cut_off, -draft.score / max(1, len(draft.tokens)) ** penalty, draft.number

    rows = min(decoding.rollout_batch_size, max(1, decoding.rollout_count - 1))
    snapshots: dict[Draft, Snapshot] = {}
    drafts, best, done = [Draft(task, 0, is_greedy=True)], list[Draft](), 0
    reader = reader_for(drafts, rows, len(task.far))
    heal(reader, drafts)
    task, rivals = drafts[0].task, drafts[0].healing.rivals.items()
    queue = [Branch(value, drafts[0], 0, token) for token, value in rivals if [token] != drafts[0].tokens]
    while drafts:
        done += len(drafts)
        queue += _roll_out(reader, drafts, advance)
        # A branch with more ahead of it than there are rollouts left would never be taken.
        queue = heapq.nlargest(decoding.rollout_count - done, queue, key=lambda branch: branch.log_prob)
        snapshots = _snapshots(reader, drafts, queue, snapshots)
        if plans:
            _score_plans(task, reader, drafts)
        best = sorted(best + drafts, key=rank)[:keep]
        if not (plans or penalty) and queue and len(best) == keep and queue[0].log_prob <= best[-1].score:
            break  # a text only gets less probable as it grows, so nothing queued can win

        taken, queue, drafts = queue[:rows], queue[rows:], []
        for row, (log_prob, parent, depth, token) in enumerate(taken):
            drafts.append(Draft(task, done + row, [*parent.tokens[:depth], token], log_prob, log_prob))
            reader.restore(row, snapshots[parent])
    return best


def _roll_out(reader: CachedReader, drafts: list[Draft], advance: Callable[[int], object]) -> list[Branch]:
    """Finish the drafts greedily, and return the turns not taken."""
    branches, active = [], len(drafts)
    for unfinished, log_probs in steps(reader, drafts):
        advance(active - len(unfinished))
        active = len(unfinished)
        top = log_probs.topk(min(BRANCHING, log_probs.size(1)))
        for draft, values, tokens in zip(unfinished, top.values.tolist(), top.indices.tolist(), strict=True):
            for value, token in zip(values[1:], tokens[1:], strict=True):
                if value > -torch.inf:
                    branches.append(Branch(draft.log_prob + value, draft, len(draft.tokens), token))
            draft.add(tokens[0], values[0])
    advance(active)
    return branches


def _snapshots(
    reader: CachedReader, drafts: list[Draft], queue: list[Branch], earlier: dict[Draft, Snapshot]
) -> dict[Draft, Snapshot]:
    """The cache of each rollout that has a branch in the queue, as far as its last such branch."""
    depths: dict[Draft, int] = {}
    for branch in queue:
        depths[branch.parent] = max(branch.depth, depths.get(branch.parent, 0))
    kept = {draft: snapshot for draft, snapshot in earlier.items() if draft in depths}
    for row, draft in enumerate(drafts):
        if draft in depths:
            kept[draft] = reader.save(row, len(draft.task.near) + depths[draft])
    return kept


def _score_plans(task: WritingTask, reader: CachedReader, drafts: list[Draft]) -> None:
    """Give each draft the mean log-probability of the goal or, with no goal, of its own tokens."""
    texts = [draft.without_eos for draft in drafts]
    if goal := first_document(task.far[::-1], task.eos):  # in the order in which writing on would meet it
        near = reader.read([task.near + text + goal[:-1] for text in texts], len(goal))
        # Beyond token k of the goal lies the rest of it; beyond the last lies nothing.
        beyond = Passage(task.far_window, task.far[:-1], len(goal))
        far = read_passages(task.model, not task.reverse, [beyond])[0].flip(0)
        targets = torch.tensor([goal], device=task.device).expand(len(texts), -1)
        scores = _between(task, near, far.expand_as(near), targets, other_head=False).mean(dim=1).tolist()
        for draft, score in zip(drafts, scores, strict=True):
            draft.score = score
    elif longest := max(map(len, texts)):
        filler = [int(task.eos == 0)] * longest  # anything but an EOS; it comes last and is not scored
        padded = [(text + filler)[:longest] for text in texts]
        near = reader.read([task.near + text[:-1] for text in padded], longest)
        far = _read_back(task, [(text[::-1] + filler)[:longest] for text in texts])
        far = torch.stack([x.roll(-len(text), 0).flip(0) for x, text in zip(far, texts, strict=True)])
        log_probs = _between(task, near, far, torch.tensor(padded, device=task.device), other_head=True)
        for draft, text, row in zip(drafts, texts, log_probs.cpu(), strict=True):
            if text:  # an empty text keeps the log-probability of its EOS
                draft.score = row[: len(text)].mean().item()


def _read_back(task: WritingTask, texts: list[list[int]]) -> Tensor:
    """(B, T, C) states of the other encoder after 0 to T - 1 tokens of each text."""
    edge, T = task.opening if task.reverse else task.closing, len(texts[0])
    reader = CachedReader(task.model, not task.reverse, task.far_window, len(texts), T)
    return reader.read([edge + text[:-1] for text in texts], T)


def _between(task: WritingTask, near: Tensor, far: Tensor, targets: Tensor, other_head: bool) -> Tensor:
    """(B, T) log-probabilities of `targets`, each from the (B, T, C) states on either side of it."""
    pieces = zip(*(t.flatten(0, 1).split(PAIRS_PER_PASS) for t in (near, far, targets)), strict=True)
    chosen = [task.log_probs(a, b, other_head).gather(1, wanted[:, None]) for a, b, wanted in pieces]
    return torch.cat(chosen).view(targets.shape)
