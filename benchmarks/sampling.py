"""Sampling speed, on random weights in float32. Every contender writes the same number of tokens."""

import heapq
import itertools
import random
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from benchmarks.timing import Figure, Setup, race
from nanobst.api import Model, load
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import require
from nanobst.interop.export_hf import write_hf
from nanobst.language_model import LanguageModel
from nanobst.models import build_model
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate
from nanobst.sampling.search import BRANCHING
from nanobst.sampling.writing_task import WritingTask
from nanobst.tokenizer.kinds import Tokenizer, ids_tokenizer

GPT2 = Config(arch="gpt2", bias=True, gelu="tanh", vocab_size=50257, eos_id=50256, document_mask=False)
PLANNER = Config(use_bst=True, n_layer=4, n_head=4, n_embd=256, block_size=256, vocab_size=1000, eos_id=0)
ANSWERER = Config(n_layer=4, n_head=4, n_embd=128, block_size=256, vocab_size=1000, eos_id=0)
PROMPT, GOAL = list(range(100, 132)), list(range(200, 216))


def cached_generation(setup: Setup, config: Config = GPT2, length: int = 256) -> dict[str, Figure]:
    """Greedy decoding against re-encoding the text for each token, and against transformers' cache."""
    transformers = require("transformers", "dev")
    model, tokenizer = _random_model(config, setup)
    write_hf(setup.scratch / "sampling", Checkpoint(config, tokenizer, model.state_dict()))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        setup.scratch / "sampling", dtype=torch.float32
    )
    theirs, prompt = theirs.to(setup.device), torch.tensor([PROMPT], device=setup.device)
    written = {}

    def ours(length: int = length) -> None:
        decoding = Decoding(temperature=0, max_new_tokens=length, min_new_tokens=length)
        written["ours"] = generate(WritingTask(model, tokenizer, PROMPT, [], decoding))[0].tokens

    @torch.inference_mode()
    def re_encoding() -> None:
        text = list(PROMPT)
        for _ in range(length):  # as in nanoGPT, only the last position goes through the output layer
            text.append(int(_without_eos(model, model.predict(_states(model, text)[-1])).argmax()))
        written["re-encoding"] = text[len(PROMPT) :]

    @torch.inference_mode()
    def with_transformers(length: int = length) -> None:
        keys = dict(max_new_tokens=length, min_new_tokens=length, do_sample=False, pad_token_id=config.eos_id)
        text = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), **keys)
        written["transformers"] = text[0, len(PROMPT) :].tolist()

    def versus(name: str, other: Callable[[], None], rounds: int) -> Figure:
        figure = race(other, ours, rounds, warmup=0)
        same = written[name] == written["ours"]
        return _noted(figure, prompt_tokens=len(PROMPT), new_tokens=length, same_tokens=same)

    for warm_up in (ours, with_transformers):
        warm_up(min(length, 8))
    return {
        "sample_vs_transformers": versus("transformers", with_transformers, rounds=3),
        "kv_cache_speedup": versus("re-encoding", re_encoding, rounds=1),
    }


def batched_prompts(
    setup: Setup, config: Config = ANSWERER, count: int = 500, length: int = 16
) -> dict[str, Figure]:
    """Greedy answers to short prompts of mixed lengths: as one list, against one call for each."""
    model, draws = Model(*_random_model(config, setup)), random.Random(0)
    ids = [draws.choices(range(1, config.vocab_size), k=draws.randint(4, 16)) for _ in range(count)]
    prompts, written = [model.tokenizer.decode(each) for each in ids], {}
    keys: dict[str, Any] = dict(temperature=0, max_new_tokens=length, min_new_tokens=length)

    def batched() -> None:
        written["batched"] = model.generate(prompts, **keys)

    def one_at_a_time() -> None:
        written["alone"] = [model.generate(prompt, **keys)[0] for prompt in prompts]

    batched()
    figure = race(one_at_a_time, batched, rounds=1, warmup=0)
    same = sum(a.tokens == b.tokens for a, b in zip(written["batched"], written["alone"], strict=True))
    return {"batched_prompts_speedup": _noted(figure, prompts=count, new_tokens=length, same_answers=same)}


def planning(
    setup: Setup, config: Config = PLANNER, rollouts: int = 200, length: int = 64
) -> dict[str, Figure]:
    """goal_cond_plan at its default batch size, against the same search one uncached token at a time."""
    model, tokenizer = _random_model(config, setup)
    decoding = Decoding(
        "goal_cond_plan", max_new_tokens=length, min_new_tokens=length, rollout_count=rollouts
    )

    def ours() -> None:
        generate(WritingTask(model, tokenizer, PROMPT, GOAL, decoding))

    ours()
    _plan_plainly(model, 1, length)
    figure = race(lambda: _plan_plainly(model, rollouts, length), ours, 1, 0)
    sizes = dict(prompt_tokens=len(PROMPT), goal_tokens=len(GOAL), rollouts=rollouts, new_tokens=length)
    return {"plan_speedup": _noted(figure, **sizes)}


@torch.inference_mode()
def _plan_plainly(model: LanguageModel, rollouts: int, length: int) -> list[int]:
    """The baseline. It is spared what it need not repeat: the goal is encoded once and scored in one pass."""
    beyond = torch.cat([_states(model, [model.config.eos_id], True), _states(model, GOAL[::-1], True)]).flip(
        0
    )
    order, tried = itertools.count(), []
    queue: list[tuple[float, int, list[int]]] = [(0.0, next(order), [])]
    for _ in range(rollouts):
        cost, _, middle = heapq.heappop(queue)
        while len(middle) < length:
            log_probs = model.predict(_states(model, PROMPT + middle)[-1], beyond[0]).log_softmax(-1)
            values, tokens = (t.tolist() for t in _without_eos(model, log_probs).topk(BRANCHING))
            for value, token in zip(values[1:], tokens[1:], strict=True):
                heapq.heappush(queue, (cost - value, next(order), [*middle, token]))
            cost, middle = cost - values[0], [*middle, tokens[0]]
        before = _states(model, PROMPT + middle + GOAL[:-1])[-len(GOAL) :]
        log_probs = model.predict(before, beyond[1:]).log_softmax(-1)
        tried.append((log_probs[range(len(GOAL)), GOAL].mean().item(), middle))
    return max(tried)[1]


def _random_model(config: Config, setup: Setup) -> tuple[LanguageModel, Tokenizer]:
    """Loaded as sample.py loads it. The baselines of our own making run on the same module."""
    tokenizer = ids_tokenizer(config.vocab_size, config.eos_id)
    checkpoint = Checkpoint(config, tokenizer, build_model(config).state_dict())
    return cast(LanguageModel, load(checkpoint, str(setup.device), "float32").network), tokenizer


def _states(model: LanguageModel, text: list[int], reverse: bool = False) -> Tensor:
    return model.encode(torch.tensor([text], device=model.lm_head.weight.device), reverse)[0]


def _without_eos(model: LanguageModel, scores: Tensor) -> Tensor:
    scores[model.config.eos_id] = -torch.inf
    return scores


def _noted(figure: Figure, **details: object) -> Figure:
    return replace(figure, details=figure.details | details)
