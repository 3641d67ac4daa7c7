"""Every sampling mode the slow and obvious way: no cache, no batch, each direction written out.

Texts here are always in reading order, and the model's own document masks do what they do in training.
"""

import heapq
import itertools

import pytest
import torch

from nanobst.api import Model
from nanobst.checkpoint.format import Checkpoint, write_weights
from nanobst.config import Config
from nanobst.models import build_model
from nanobst.sampling.writing_task import STEERED_TOKENS
from nanobst.tokenizer.kinds import CharTokenizer

MODES = ["AR", "beam", "goal_cond_plan", "reverse_AR", "reverse_beam", "reverse_goal_cond_plan"]


def toy(chars="abcdefghij", documents=True, eos=True, **keys):
    """A random model whose weights are large enough for context to matter, and its tokenizer."""
    tokenizer = CharTokenizer(chars, eos)
    tokenizer.prompt_prefix = [tokenizer.eos_id] if documents and eos else []
    if keys.get("gpt_mode") == "fim":
        tokenizer = tokenizer.with_fim()
    shape = dict(
        n_layer=2, n_head=4, n_embd=32, block_size=32, init_std=0.25, vocab_size=tokenizer.vocab_size
    )
    return build_model(Config(**shape | {"eos_id": tokenizer.eos_id} | keys)).eval(), tokenizer


def around(tokenizer, **keys):
    """A random Model for this tokenizer."""
    shape = dict(n_layer=1, n_head=2, n_embd=16, block_size=64, init_std=0.3)
    config = Config(**shape | keys, vocab_size=tokenizer.vocab_size, eos_id=tokenizer.eos_id)
    return Model(build_model(config).eval(), tokenizer)


def saved(path, network, tokenizer):
    """Write the model as a checkpoint, and return the flag that names it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_weights(path, Checkpoint(network.config, tokenizer, network.state_dict()))
    return f"--checkpoint={path}"


class Plain:
    def __init__(self, model, tokenizer, prompt, goal, reverse=False, stride=1, length=(), open_goal=False):
        self.model, self.tokenizer, self.reverse, self.stride = model, tokenizer, reverse, stride
        self.eos, self.size = model.config.eos_id, model.config.block_size
        self.prompt, self.goal = prompt, goal
        self.opening = self.closing = tokenizer.prompt_prefix
        self.closing = [] if open_goal else self.closing
        far = prompt[::-1] if reverse else goal  # from the side that the new text touches
        self.length, self.fills_in = length, bool(far) and far[0] != self.eos
        self.least = length[0] if length else int(self.fills_in)

    @torch.no_grad()
    def state(self, reading, reverse, pinned=()):
        reading = reading or [self.eos]
        while len(pinned) + len(reading) > self.size:
            reading = reading[self.stride :]
        return self.model.encode(torch.tensor([[*pinned, *reading]]), reverse)[0, -1]

    @torch.no_grad()
    def between(self, left, right, previous, gap=0):
        """Log-probabilities of the token after `left` or, if `previous`, of the one before `right`."""
        if self.tokenizer.fim_id is not None:
            logits = self.model.predict(self.state(left, False, [self.eos, *right, self.tokenizer.fim_id]))
        elif self.model.config.use_bst:
            f, b = self.state(self.opening + left, False), self.state(self.closing + right[::-1], True)
            if gap and left and right and (longest := self.model.config.bst_told_gaps):
                f, b = (torch.cat([f, b]) + self.model.gap_embedding.weight[min(gap, longest) - 1]).chunk(2)
            logits = self.model.predict(f, b, previous)
        else:
            logits = self.model.predict(self.state(self.opening + left, False))
        return logits.log_softmax(-1)[: self.tokenizer.plain_size]

    def following(self, middle):
        left = self.length[-1] - len(middle) if self.length else None
        gap = 0 if left is None or (len(middle) >= self.least and left > STEERED_TOKENS) else left + 1
        if self.reverse:
            log_probs = self.between(self.prompt, middle + self.goal, True, gap)
        else:
            log_probs = self.between(self.prompt + middle, self.goal, False, gap)
        is_blank = self.fills_in and not self.length and not self.tokenizer.decode(middle).strip()
        if len(middle) < self.least or is_blank:
            log_probs[self.eos] = -torch.inf
        return log_probs

    def rank(self, log_prob, middle):
        """What a beam search wants most: a fill-in that ended by itself and is probable by the token."""
        if not self.fills_in:
            return True, log_prob
        return self.eos in middle or bool(self.length), log_prob / len(middle)

    def grown(self, middle, token):
        return [token, *middle] if self.reverse else [*middle, token]

    def done(self, middle, limit):
        return len(middle) >= limit or self.eos in middle

    def greedy(self, limit):
        middle, total = [], 0.0
        while not self.done(middle, limit):
            value, token = self.following(middle).max(0)
            middle, total = self.grown(middle, token.item()), total + value.item()
        return middle, total

    def plan_score(self, middle, log_prob):
        middle = [token for token in middle if token != self.eos]
        text, first, last = self.prompt + middle + self.goal, len(self.prompt), len(self.prompt) + len(middle)
        places = range(first) if self.reverse else range(last, len(text))
        places = list(
            itertools.takewhile(lambda t: text[t] != self.eos, places[:: -1 if self.reverse else 1])
        )
        previous = self.reverse
        if not places:
            places, previous = range(first, last), not self.reverse
        terms = [self.between(text[:t], text[t + 1 :], previous)[text[t]].item() for t in places]
        return sum(terms) / len(terms) if terms else log_prob

    def search(self, limit, rollouts, plan, at_once=1):
        """Every (score, middle) tried, best first."""
        order = itertools.count()
        queue, tried = [(0.0, next(order), [])], []
        while queue and len(tried) < rollouts:
            taken = [heapq.heappop(queue) for _ in range(min(at_once, len(queue), rollouts - len(tried)))]
            for cost, _, middle in taken:
                while not self.done(middle, limit):
                    log_probs = self.following(middle)
                    values, tokens = (t.tolist() for t in log_probs.topk(min(5, len(log_probs))))
                    for value, token in zip(values[1:], tokens[1:], strict=True):
                        if value > -torch.inf:
                            heapq.heappush(queue, (cost - value, next(order), self.grown(middle, token)))
                    middle, cost = self.grown(middle, tokens[0]), cost - values[0]
                tried.append((self.plan_score(middle, -cost) if plan else -cost, middle))
        return sorted(tried, key=lambda item: item[0] if plan else self.rank(*item), reverse=True)

    def everything(self, limit, middle=(), log_prob=0.0):
        """(log-probability, middle) of every text that can be written."""
        middle = list(middle)
        if self.done(middle, limit):
            yield log_prob, middle
            return
        for token, value in enumerate(self.following(middle).tolist()):
            if value > -torch.inf:
                yield from self.everything(limit, self.grown(middle, token), log_prob + value)


def assert_as_plain(network, tokenizer, mode, start, goal, limit=6, rollouts=7, at_once=3, stride=1, **keys):
    ids = tokenizer.encode(start), tokenizer.encode(goal)
    plain = Plain(network, tokenizer, *ids, reverse=mode.startswith("reverse"), stride=stride, **keys)
    if mode.endswith("AR"):
        expected = [plain.greedy(limit)[::-1]] * 2
    else:
        expected = plain.search(limit, rollouts, mode.endswith("plan"), at_once)
        expected = expected if mode.endswith("plan") else expected[:2]  # a beam search may end early
    samples = Model(network, tokenizer).generate(
        start, goal, len(expected), sampling_mode=mode, temperature=0, max_new_tokens=limit,
        rollout_count=rollouts, rollout_batch_size=at_once, window_stride=stride, join_tries=1, **keys,
    )  # fmt: skip
    assert [s.score for s in samples] == pytest.approx([score for score, _ in expected], abs=2e-4)
    assert sorted(s.tokens for s in samples) == sorted(tokens for _, tokens in expected)
    return samples
