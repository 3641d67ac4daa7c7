"""Any of our models as a model of lm-evaluation-harness. A BST is asked as a GPT is, with no goal."""

import functools
from collections import defaultdict
from typing import Any

import torch
from tqdm import tqdm

from nanobst.api import Model
from nanobst.errors import UserError, require, warn
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate
from nanobst.sampling.windows import long_stride
from nanobst.sampling.writing_task import WritingTask, likelihoods
from nanobst.tokenizer.base import Tokenizer, shared_start, well_formed
from nanobst.tokenizer.chat import for_chats, prompt_text
from nanobst.tokenizer.kinds import JsonTokenizer

MAX_NEW_TOKENS, TOP_K = 256, 50  # the defaults of the harness's own model
FOLLOWED = {"until", "max_gen_toks", "min_new_tokens", "do_sample", "temperature", "top_k", "top_p"}
NEUTRAL = {"num_beams=1", "repetition_penalty=1", "repetition_penalty=1.0"}
Cut = tuple[list[int], list[int]]  # the ids of a context, and of the text to score after it


def for_harness(model: Model, chat: bool = False, batch_size: int = 32) -> Any:
    """What to pass as `model` to `lm_eval.simple_evaluate`. `chat` goes with its `apply_chat_template`."""
    # The harness is an extra, so the class is joined to it only here.
    base = require("lm_eval.api.model", "harness").TemplateLM
    return type("NanoBST", (_Adapter, base), {})(model, chat, batch_size)


class _Adapter:
    """The methods that TemplateLM leaves open."""

    def __init__(self, model: Model, chat: bool, batch_size: int) -> None:
        super().__init__()
        self.network, self.chat, self.batch_size = model.network, chat, batch_size
        self.own_tokenizer = for_chats(model.tokenizer) if chat else model.tokenizer
        self.max_length = model.config.context_size
        self.special_ids = _special_ids(self.own_tokenizer)
        self.warn_once = functools.cache(warn)

    @property
    def eot_token_id(self) -> int:
        return max(self.network.config.eos_id, 0)

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context follows. Some models name a BOS that they put before no other text."""
        tokenizer = self.own_tokenizer
        bos = tokenizer.special_tokens.get("bos_token")
        ids = tokenizer.prompt_prefix or (tokenizer.encode_located(bos)[0] if bos else [])
        return next(iter(ids), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self.own_tokenizer.identity()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.own_tokenizer.conventions.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        try:
            return prompt_text(self.own_tokenizer, chat_history, begun=not add_generation_prompt)
        except UserError:
            others = [message for message in chat_history if message["role"] != "system"]
            text = prompt_text(self.own_tokenizer, others, begun=not add_generation_prompt)
            self.warn_once("the chat template takes no system turn, so a task's description is left out")
            return text

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        tokenizer = self.own_tokenizer
        if self.chat:  # a template spells its own special tokens, and how a document begins
            ids, prefix = tokenizer.encode_located(well_formed(string))[0], tokenizer.bos_ids
        else:
            ids, prefix = tokenizer.encode(string), tokenizer.prompt_prefix
        return ids if add_special_tokens is False or ids[: len(prefix)] == prefix else prefix + ids

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        """The harness's own model refuses a choice that its cut leaves no token, or that outgrows the context.

        Choices can be compared only if they are cut alike, so all of that question's are then cut as in `score`.
        """
        cuts = [self._harness_cut(*request.args) for request in requests]
        questions = [_question(request) or number for number, request in enumerate(requests)]
        refused = {
            question
            for question, (context, text) in zip(questions, cuts, strict=True)
            if not (context and 0 < len(text) <= self.max_length)
        }
        if refused:
            warn(
                f"the harness's own model could not score {len(refused):,} of these questions, where one token spans "
                "the join or a choice outgrows the context; they are scored as by model.score"
            )
        encoded = [
            (request.args, *(self._score_cut(*request.args) if question in refused else cut))
            for request, question, cut in zip(requests, questions, cuts, strict=True)
        ]
        return self._loglikelihood_tokens(encoded, disable_tqdm)

    def _harness_cut(self, context: str, text: str) -> Cut:
        if context:
            return self._encode_pair(context, text)  # type: ignore[attr-defined]
        prefix, ids = [self.prefix_token_id], self.tok_encode(text, add_special_tokens=False)
        return prefix, ids[1:] if ids[:1] == prefix else ids

    def _score_cut(self, context: str, text: str) -> Cut:
        """A token that spans the join is the text's."""
        whole = self.tok_encode(context + text)
        cut = shared_start(whole, self.tok_encode(context))
        return whole[:cut], whole[cut:]

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        reading = Decoding(window_stride=long_stride(self.network.config))
        tasks = [
            self._task(context, self.max_length + 1 - len(text), reading) for _, context, text in requests
        ]
        with tqdm(total=len(tasks), desc="scoring", disable=disable_tqdm or None, leave=False) as bar:
            found = likelihoods(tasks, [text for _, _, text in requests], bar.update)
        return [(each.log_probs.sum().item(), bool(each.is_greedy.all())) for each in found]

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """In the harness's own windows, so that a perplexity means what it does for other models."""
        utils, windows = require("lm_eval.utils", "harness"), []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0], add_special_tokens=False)
            for window in utils.get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                context, text = utils.make_disjoint_window(window)
                windows.append((number, context, text))
        totals, scores = [0.0] * len(requests), self._loglikelihood_tokens(windows, disable_tqdm)
        for (number, _, _), (total, _) in zip(windows, scores, strict=True):
            totals[number] += total
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        utils, texts = require("lm_eval.models.utils", "harness"), [""] * len(requests)
        alike: dict[Decoding, dict[int, WritingTask]] = defaultdict(dict)
        for number, (context, asked) in enumerate(request.args for request in requests):
            keys = utils.normalize_gen_kwargs(asked, MAX_NEW_TOKENS)
            keys = {name: value for name, value in keys.items() if value is not None}
            others = {f"{name}={keys[name]}" for name in keys.keys() - FOLLOWED} - NEUTRAL
            if others:
                raise UserError(
                    f"a task asks for {', '.join(sorted(others))}, which the sampler lacks; leave that task out, "
                    "or export the model with convert.py --to=hf and run the harness on that"
                )
            decoding = Decoding(
                max_new_tokens=keys["max_gen_toks"],
                min_new_tokens=keys.get("min_new_tokens", 0),
                temperature=keys.get("temperature", 1.0) if keys["do_sample"] else 0,
                top_k=max(keys.get("top_k", TOP_K), 0),
                top_p=keys.get("top_p", 1.0),
                rollout_batch_size=self.batch_size,
                window_stride=long_stride(self.network.config),
            )
            task = self._task(self.tok_encode(context), self.max_length - keys["max_gen_toks"], decoding)
            task.stops = list(filter(None, keys["until"]))
            alike[decoding][number] = task
        for tasks in alike.values():
            samples = generate([*tasks.values()], numbers=[*tasks], progress=not disable_tqdm)
            for (number, task), sample in zip(tasks.items(), samples, strict=True):
                words = [t for t in sample.tokens if t not in self.special_ids and t not in task.end_ids]
                texts[number] = utils.postprocess_generated_text(task.text_of(words), task.stops, None)
        return texts

    def _task(self, context: list[int], room: int, decoding: Decoding) -> WritingTask:
        """A context that is too long loses its start, as in the harness's models. With no room, the window slides."""
        kept = context[-room:] if room > 0 else context
        return WritingTask(self.network, self.own_tokenizer, kept, [], decoding)


def _question(request: Any) -> tuple[str, int, str] | None:
    """What the choices of one question share. None for a request that no task made."""
    is_of_a_task = getattr(request, "doc_id", None) is not None
    return (request.task_name, request.doc_id, request.args[0]) if is_of_a_task else None


def _special_ids(tokenizer: Tokenizer) -> set[int]:
    """Those that transformers leaves out of an answer's text. Other added tokens, such as <think>, stay."""
    added = tokenizer.backend.get_added_tokens_decoder() if isinstance(tokenizer, JsonTokenizer) else {}
    return {token for token, kind in added.items() if kind.special}
