"""Sampling speed, in float32. Every contender writes as many tokens, and the details say whether they are the same."""

import heapq
import itertools
import random
from functools import partial
from typing import Any

import torch
from torch import Tensor

import nanobst
from benchmarks.timing import GPT2, Contender, Figure, Figures, Setup, Skipped, race, run_python
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Config
from nanobst.errors import require
from nanobst.interop.export_hf import write_hf
from nanobst.models import build_model
from nanobst.sampling.search import BRANCHING
from nanobst.tokenizer.kinds import IdsTokenizer

SMALL: dict[str, Any] = dict(n_layer=4, n_head=4, block_size=256, vocab_size=1000, eos_id=0)
PROMPT, GOAL = list(range(100, 132)), list(range(200, 216))


def random_model(setup: Setup, **keys: Any) -> tuple[Any, Checkpoint]:
    """Loaded as sample.py loads it. The rivals of our own making run on the same module."""
    config = Config(**keys | setup.keys)
    tokenizer = IdsTokenizer(config.vocab_size, config.eos_id)
    tokenizer.prompt_prefix = []
    checkpoint = Checkpoint(config, tokenizer, build_model(config).state_dict())
    return nanobst.load(checkpoint, str(setup.device), "float32"), checkpoint


def greedy(model: Any, start: Any, length: int, **keys: Any) -> list[list[int]]:
    samples = model.generate(start, temperature=0, max_new_tokens=length, min_new_tokens=length, **keys)
    return [sample.tokens for sample in samples]


def race_writers(theirs: Contender, ours: Contender, rounds: int, warmup: int = 0) -> Figure:
    written: list[object] = []
    figure = race(lambda: written.append(theirs()), lambda: written.append(ours()), rounds, warmup)
    figure.details["same_tokens"] = written[-2] == written[-1]
    return figure


def states(network: Any, text: list[int], reverse: bool = False) -> Tensor:
    return network.encode(torch.tensor([text], device=network.lm_head.weight.device), reverse)[0]


def without_eos(network: Any, scores: Tensor) -> Tensor:
    scores[network.config.eos_id] = -torch.inf
    return scores


def cached_generation(setup: Setup, length: int = 256) -> Figures:
    """GPT-2 against encoding the text again for each token, and against transformers' cache."""
    model, checkpoint = random_model(setup, **GPT2, document_mask=False)
    write_hf(setup.scratch / "hf", checkpoint)
    opener = require("transformers", "dev").AutoModelForCausalLM
    theirs = opener.from_pretrained(setup.scratch / "hf", dtype=torch.float32).to(setup.device)
    network, prompt = model.network, torch.tensor([PROMPT], device=setup.device)

    @torch.inference_mode()
    def encoding_again() -> list[list[int]]:
        text = list(PROMPT)
        for _ in range(length):  # as in nanoGPT, only the last position goes through the output layer
            text.append(int(without_eos(network, network.predict(states(network, text)[-1])).argmax()))
        return [text[len(PROMPT) :]]

    @torch.inference_mode()
    def with_transformers(length: int = length) -> list[list[int]]:
        keys = dict(max_new_tokens=length, min_new_tokens=length, do_sample=False, pad_token_id=0)
        whole = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), **keys)
        return whole[:, len(PROMPT) :].tolist()

    ours = partial(greedy, model, model.tokenizer.decode(PROMPT))
    for warm_up in ours, with_transformers:
        warm_up(8)
    return {
        "sample_vs_transformers": race_writers(with_transformers, partial(ours, length), rounds=3),
        "kv_cache_speedup": race_writers(encoding_again, partial(ours, length), rounds=1),
    }


def batched_prompts(setup: Setup, count: int = 500, length: int = 16) -> Figures:
    """Answers to short prompts of mixed lengths: as one list, against one call for each."""
    (model, _), draw = random_model(setup, **SMALL, n_embd=128), random.Random(0)
    ids = [draw.choices(range(1, model.tokenizer.vocab_size), k=draw.randint(4, 16)) for _ in range(count)]
    prompts = list(map(model.tokenizer.decode, ids))
    batched = partial(greedy, model, prompts, length)
    batched()
    figure = race_writers(lambda: [greedy(model, prompt, length)[0] for prompt in prompts], batched, rounds=1)
    return {"batched_prompts_speedup": figure}


def planning(setup: Setup, rollouts: int = 200, length: int = 64, **keys: Any) -> Figures:
    """goal_cond_plan against the same search one uncached token at a time. Batches change its order and its text."""
    model, _ = random_model(setup, **SMALL, n_embd=256, use_bst=True)
    start, goal = map(model.tokenizer.decode, (PROMPT, GOAL))
    keys |= dict(goal=goal, sampling_mode="goal_cond_plan", rollout_count=rollouts)
    ours, theirs = partial(greedy, model, start, length, **keys), partial(plan_plainly, model.network, length)
    ours()
    theirs(1)
    return {"plan_speedup": race_writers(partial(theirs, rollouts), ours, rounds=1)}


@torch.inference_mode()
def plan_plainly(network: Any, length: int, rollouts: int) -> list[list[int]]:
    """The rival. It is spared what it need not repeat: the goal is encoded once and scored in one pass."""
    nothing, goal = states(network, [network.config.eos_id], True), states(network, GOAL[::-1], True)
    beyond = torch.cat([nothing, goal]).flip(0)
    order, tried = itertools.count(), []
    queue: list[tuple[float, int, list[int]]] = [(0.0, next(order), [])]
    for _ in range(rollouts):
        cost, _, middle = heapq.heappop(queue)
        while len(middle) < length:
            log_probs = network.predict(states(network, PROMPT + middle)[-1], beyond[0]).log_softmax(-1)
            values, tokens = (t.tolist() for t in without_eos(network, log_probs).topk(BRANCHING))
            for value, token in zip(values[1:], tokens[1:], strict=True):
                heapq.heappush(queue, (cost - value, next(order), [*middle, token]))
            cost, middle = cost - values[0], [*middle, tokens[0]]
        before = states(network, PROMPT + middle + GOAL[:-1])[-len(GOAL) :]
        log_probs = network.predict(before, beyond[1:]).log_softmax(-1)
        tried.append((log_probs[range(len(GOAL)), GOAL].mean().item(), middle))
    return [max(tried)[1]]


def speculative(setup: Setup, length: int = 96) -> Figures:
    """A tiny NextLat goes on from eight prompts from the end of its text, which is held out, one at a time."""
    if setup.text is None:
        raise Skipped("it needs a text to train on; pass --text=PATH")
    keys = dict(model="nextlat", nextlat_horizon=2, n_embd=96, batch_size=8, dataset=setup.text)
    flags = setup.flags(**keys, max_iters=400, lr_decay_iters=400, eval_interval=0)
    run_python("train.py", "config/text_cpu.py", *flags)
    model = nanobst.load(setup.scratch / "run", str(setup.device))
    tail = setup.text.read_text(errors="replace")[-8000:]
    prompts = [tail[start : start + 24] for start in range(0, len(tail), 1000)]

    def write(drafted: int) -> list[Any]:
        return [greedy(model, prompt, length, draft_tokens=drafted) for prompt in prompts]

    figure = race_writers(partial(write, 0), partial(write, 6), rounds=5, warmup=1)
    exact: dict[str, Any] = dict(temperature=0, min_new_tokens=length, max_new_tokens=length, draft_tokens=6)
    passes = sum(model.generate(prompt, **exact)[0].passes for prompt in prompts)
    figure.details["tokens_per_pass"] = length * len(prompts) / passes
    return {"speculative_speedup": figure}


BENCHMARKS = [cached_generation, batched_prompts, planning, speculative]
