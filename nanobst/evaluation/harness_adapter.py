"""Any of our models as a model of lm-evaluation-harness. A BST is asked as a GPT is, with no goal."""

from collections import defaultdict
from typing import Any

import torch
from tqdm import tqdm

from nanobst.api import Model
from nanobst.errors import require
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate_many
from nanobst.sampling.likelihood import likelihoods
from nanobst.sampling.windows import long_stride
from nanobst.sampling.writing_task import WritingTask
from nanobst.tokenizer.chat import chat_prompt, for_chats

MAX_NEW_TOKENS = 256  # the harness's own default


def for_harness(model: Model, chat: bool = False, batch_size: int = 32) -> Any:
    """What to pass as `model` to `lm_eval.simple_evaluate`. `chat` goes with its `apply_chat_template`."""
    # The harness is an extra, so the class is joined to it only here.
    base = require("lm_eval.api.model", "harness").TemplateLM
    return type("NanoBST", (_Adapter, base), {})(model, chat, batch_size)


class _Adapter:
    """The methods that TemplateLM leaves open. It cuts each context from its continuation itself."""

    def __init__(self, model: Model, chat: bool, batch_size: int) -> None:
        super().__init__()
        self.network, self.batch_size = model.network, batch_size
        self.own_tokenizer = for_chats(model.tokenizer) if chat else model.tokenizer
        self.max_length = model.config.context_size
        self.stride = long_stride(model.config)

    @property
    def eot_token_id(self) -> int:
        return max(self.network.config.eos_id, 0)

    @property
    def prefix_token_id(self) -> int:
        return next(iter(self.own_tokenizer.prompt_prefix), self.eot_token_id)

    @property
    def tokenizer_name(self) -> str:
        return self.own_tokenizer.identity()

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.own_tokenizer.conventions.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        asked, begun = (
            (chat_history, "") if add_generation_prompt else (chat_history[:-1], chat_history[-1]["content"])
        )
        return self.own_tokenizer.spell(chat_prompt(self.own_tokenizer, asked)) + begun

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        ids = self.own_tokenizer.encode(string)
        return ids if add_special_tokens is False else self.own_tokenizer.with_prefix(ids)

    @torch.no_grad()
    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        reading = Decoding(window_stride=self.stride)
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
        totals = [0.0] * len(requests)
        for (number, _, _), (total, _) in zip(
            windows, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[number] += total
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        utils, texts = require("lm_eval.models.utils", "harness"), [""] * len(requests)
        alike: dict[Decoding, dict[int, WritingTask]] = defaultdict(dict)
        for number, (context, asked) in enumerate(request.args for request in requests):
            keys = utils.normalize_gen_kwargs(asked, MAX_NEW_TOKENS)
            decoding = Decoding(
                max_new_tokens=keys["max_gen_toks"],
                temperature=keys.get("temperature", 1.0) if keys["do_sample"] else 0,
                top_k=max(keys.get("top_k") or 0, 0),
                top_p=keys.get("top_p", 1.0),
                rollout_batch_size=self.batch_size,
                window_stride=self.stride,
            )
            room = self.max_length - decoding.max_new_tokens  # with none, the window slides instead
            task = self._task(self.tok_encode(context), room if room > 0 else self.max_length, decoding)
            task.stops = list(filter(None, keys["until"]))
            alike[decoding][number] = task
        with tqdm(total=len(requests), desc="generating", disable=disable_tqdm or None, leave=False) as bar:
            for tasks in alike.values():
                for number, [sample] in zip(
                    tasks, generate_many([*tasks.values()], 1, bar.update), strict=True
                ):
                    texts[number] = utils.postprocess_generated_text(
                        sample.generated, tasks[number].stops, None
                    )
        return texts

    def _task(self, context: list[int], room: int, decoding: Decoding) -> WritingTask:
        """A context that is too long loses its start, as the harness's other models have it."""
        return WritingTask(self.network, self.own_tokenizer, context[-max(room, 1) :], [], decoding)
