"""The Python API: train or load a model, then generate, score, and read its belief states."""

import functools
import os
import typing
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, nn

from nanobst import check
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Precision
from nanobst.errors import UserError, warn
from nanobst.hardware import can_compile, pick_device, pick_dtype
from nanobst.interop.opening import open_model
from nanobst.keys import keys_of
from nanobst.models import is_shipped, model_for_decoding, own_keys, with_model
from nanobst.nn.layers import OutputLayer
from nanobst.sampling import generation, templates
from nanobst.sampling.arguments import (
    Texts,
    as_decoding,
    as_messages,
    as_text,
    check_count,
    for_each,
    is_list,
)
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import Sample
from nanobst.sampling.kv_cache import fits_cache
from nanobst.sampling.likelihood import likelihoods
from nanobst.sampling.templates import Filled
from nanobst.sampling.windows import Network, Passage, checked_layer, long_stride, read_passages
from nanobst.sampling.writing_task import (
    WritingTask,
    check_request,
    decodes_itself,
    reads_both_ways,
    takes_length,
)
from nanobst.tokenizer.base import shared_start
from nanobst.tokenizer.chat import chat_prompt, for_chats, lost_from_prompt
from nanobst.tokenizer.kinds import Tokenizer, load_tokenizer
from nanobst.tokenizer.tool_calls import as_tools
from nanobst.user_files import name_of

Source = str | os.PathLike[str] | Checkpoint
Code = str | os.PathLike[str] | type  # a model or an architecture: its name, its file or its class


class BeliefStates(NamedTuple):
    tokens: list[int]
    forward: Tensor  # (N, C): row i has read the text up to and including token i
    backward: Tensor | None  # (N, C): row j has read it from token j on; None for a GPT


class Model:
    """A model with its tokenizer. `network` is the torch module. Lists of texts are read as padded batches."""

    def __init__(self, network: Network, tokenizer: Tokenizer) -> None:
        self.network, self.tokenizer, self.config = network, tokenizer, network.config
        self._said: set[str] = set()

    def generate(self, start: Any = "", goal: Texts = "", num_samples: int = 1, **keys: Any) -> list[Sample]:
        """Write between `start` and `goal`: `num_samples` samples for each prompt in turn.

        `keys` are sample.py's: temperature, sampling_mode, chat and so on. With chat=True, a prompt is a
        question, a list of messages, or a dict of `messages` and its own `tools`.
        """
        return [event for event in self.stream(start, goal, num_samples, **keys) if isinstance(event, Sample)]

    def stream(
        self,
        start: Any = "",
        goal: Texts = "",
        num_samples: int = 1,
        progress: bool = False,
        *,
        chat: bool = False,
        system: str = "",
        tools: Any = None,
        **keys: Any,
    ) -> Iterator[str | Sample]:
        """As `generate`, but each Sample comes after the pieces of its text, as they are written."""
        if (own := self._with_own_keys(keys)) is not self:
            yield from own.stream(
                start, goal, num_samples, progress, chat=chat, system=system, tools=tools, **keys
            )
            return
        check_count(num_samples)
        if (system or tools) and not chat:
            raise UserError(
                f"{'a system prompt' if system else 'a list of tools'} belongs to a chat; set chat too"
            )
        first = start[0] if isinstance(start, list | tuple) and start else None
        if chat and isinstance(first, Mapping) and "messages" not in first:
            start = [start]  # one conversation, not many prompts
        decoding = as_decoding(keys)
        ask = functools.partial(self._chat_task, system=system, tools=tools) if chat else self._text_task
        asked = for_each(functools.partial(ask, decoding=decoding), start=start, goal=goal)
        if any(task.too_long for task, _, _ in asked):
            self._warn_of_window(asked[0][0])
        for task, event in _events(asked, num_samples, progress):
            yield event
            if isinstance(event, Sample) and task.overflows(len(event.tokens)):
                self._warn_of_window(task)

    def fill(self, template: str, num_samples: int = 1, **keys: Any) -> list[Filled]:
        """Write the gaps of a text such as "Tom ___ the ball. ___ The end.". `keys` hold for each gap."""
        if (own := self._with_own_keys(keys)) is not self:
            return own.fill(template, num_samples, **keys)
        check_count(num_samples)
        pieces, decoding = templates.split_template(as_text("template", template)), as_decoding(keys)
        if decoding.searches and num_samples > 1:
            self._warn_once("template", "a search fills a template in one way only, so there is one sample")
            num_samples = 1

        def task(start: str, goal: str, decoding: Decoding) -> WritingTask:
            if (made := self._text_task(start, goal, decoding)[0]).too_long:
                self._warn_of_window(made)
            return made

        return [templates.fill(pieces, self.tokenizer, task, decoding, n) for n in range(num_samples)]

    @overload
    def score(self, text: str, start: str = "", goal: str = "", reverse: bool = False) -> Tensor: ...
    @overload
    def score(self, text: Texts, start: Texts = "", goal: Texts = "", reverse: bool = False) -> Any: ...
    @torch.no_grad()
    def score(self, text: Texts, start: Texts = "", goal: Texts = "", reverse: bool = False) -> Any:
        """The log-probability of each token of `text`, in reading order, were it written between the two.

        A token that spans the end of `start` counts as the text's. Any list gives a list of tensors.
        """
        decoding = self._reading("reverse_AR" if reverse else "AR")

        def encoded(text: Any, start: Any, goal: Any) -> tuple[WritingTask, list[int]]:
            prompt, tokens = self._joined(as_text("start", start), as_text("text", text))
            task = self._task(self.tokenizer, self.tokenizer.with_prefix(prompt), goal, decoding)
            if task.too_long or task.overflows(len(tokens)):
                self._warn_of_window(task)
            return task, task.in_reading_order(tokens)

        pairs = for_each(encoded, text=text, start=start, goal=goal)
        found = likelihoods([task for task, _ in pairs], [tokens for _, tokens in pairs])
        scores = [each.log_probs.flip(0) if reverse else each.log_probs for each in found]
        return scores if any(map(is_list, (text, start, goal))) else scores[0]

    @overload
    def belief_states(self, text: str, layer: int | None = None) -> BeliefStates: ...
    @overload
    def belief_states(self, text: Texts, layer: int | None = None) -> Any: ...
    @torch.no_grad()
    def belief_states(self, text: Texts, layer: int | None = None) -> Any:
        """Each encoder's state at each token of `text`, taken as a whole document. A list gives a list.

        `layer` 0 is the embeddings and n the output of block n. The default is the last, which the head reads.
        """
        check.require_decodable(self.network)
        checked_layer(self.network, -1 if layer is None else layer)
        texts = for_each(lambda text: self.tokenizer.encode(as_text("text", text)), text=text)
        task = WritingTask(
            self.network, self.tokenizer, self.tokenizer.prompt_prefix, [], self._reading("AR")
        )
        if any(task.overflows(len(tokens)) for tokens in texts):
            self._warn_of_window(task)

        def opened(tokens: list[int]) -> list[int]:
            return tokens if tokens[: len(task.opening)] == task.opening else task.opening + tokens

        passages = [Passage(task.window, opened(tokens), len(tokens)) for tokens in texts]
        forward = [x.float().cpu() for x in read_passages(self.network, False, passages, layer)]
        backward: list[Tensor | None] = [None] * len(texts)
        if reads_both_ways(self.network):
            passages = [Passage(task.far_window, task.closing + each[::-1], len(each)) for each in texts]
            backward = [x.float().cpu().flip(0) for x in read_passages(self.network, True, passages, layer)]
        states = list(map(BeliefStates, texts, forward, backward))
        return states if is_list(text) else states[0]

    def _with_own_keys(self, keys: dict[str, Any]) -> "Model":
        """Take the keys that the model's files declare out of `keys`. The same weights then run with those values."""
        unknown = keys.keys() - keys_of(Decoding).keys()
        if not (own := {name: keys.pop(name) for name in unknown and unknown & own_keys(self.config)}):
            return self
        network: Any = self.network
        config = with_model(self.config, "", "", own)
        weight = min(network.parameters(), key=Tensor.element_size)
        twin = Model(
            model_for_decoding(config, network.state_dict(), weight.device, weight.dtype), self.tokenizer
        )
        twin._said = self._said
        return twin

    def _reading(self, mode: Any) -> Decoding:
        return Decoding(sampling_mode=mode, window_stride=long_stride(self.config))

    def _joined(self, start: str, text: str) -> tuple[list[int], list[int]]:
        """The ids of the two texts encoded as one, cut in two."""
        encode = self.tokenizer.encode
        if not self.tokenizer.spells_text:
            return encode(start), encode(text)
        whole, bos = encode(start + text), self.tokenizer.bos_ids  # a BOS that is spelled out is not scored
        cut = shared_start(whole, encode(start) if start else bos)
        return whole[:cut], whole[cut:]

    def _text_task(self, start: Any, goal: Any, decoding: Decoding) -> "_Asked":
        kept = as_text("start", start)
        if self.tokenizer.conventions.writes_own_space:  # training gave it to the answer
            kept = kept.rstrip(" ")
        task = self._task(self.tokenizer, self.tokenizer.encode_prompt(kept), goal, decoding)
        task.spaces_given = len(start) - len(kept)
        return task, start, goal

    def _chat_task(self, start: Any, goal: Any, decoding: Decoding, system: str, tools: Any) -> "_Asked":
        if isinstance(start, Mapping) and "messages" in start:
            start, tools = start["messages"], start.get("tools") or tools
        messages, tokenizer = as_messages(start), self._chat_tokenizer
        if as_text("system", system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        tools = as_tools(tools or []) or None
        if tools or any(message["role"] == "tool" for message in messages):
            for lost in sorted(lost_from_prompt(tokenizer, messages, tools)):
                raise UserError(
                    f"this model's chat template has no place for {lost}; put that in a message's text instead"
                )
        task = self._task(tokenizer, chat_prompt(tokenizer, messages, tools), goal, decoding)
        return task, messages[-1]["content"], goal

    @functools.cached_property
    def _chat_tokenizer(self) -> Tokenizer:
        if not self.tokenizer.conventions.chat_template:
            warn(
                "this model has no chat template, so it was probably never trained on chats; using a plain one"
            )
        return for_chats(self.tokenizer)

    def _task(self, tokenizer: Tokenizer, prompt: list[int], goal: Any, decoding: Decoding) -> WritingTask:
        check_request(self.network, decoding.sampling_mode, bool(as_text("goal", goal)))
        if len(prompt) <= self.config.context_length > 0:
            self._warn_once(
                "prompt",
                f"this model learned to write only after {self.config.context_length + 1} tokens "
                "of prompt, and this prompt is shorter",
            )
        goal_ids = tokenizer.encode_continued(goal) if goal else []
        task = WritingTask(self.network, tokenizer, prompt, goal_ids, decoding)
        if (
            decoding.length
            and task.fills_in
            and not (takes_length(self.network) or decodes_itself(self.network))
        ):
            self._warn_once(
                "length",
                "this model cannot be told a length, so its text is cut there and may not join the goal; "
                "train a BST with bst_told_gaps, as config/fill_in_cpu.py does",
            )
        return task

    def _warn_of_window(self, task: WritingTask) -> None:
        is_slow = task.window.stride == 1 and not decodes_itself(self.network)
        hint = "; a larger window_stride is faster" if is_slow else ""
        rightward, leftward = self.network.encoder_context(), self.network.encoder_context(reverse=True)
        span = f" ({leftward} for a goal or for writing leftward)" if leftward < rightward else ""
        self._warn_once(
            "window",
            f"the text is longer than the context of {rightward} tokens{span}, "
            f"so the model sees only the nearest window{hint}",
        )

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warn(message)


_Asked = tuple[WritingTask, str, str]  # with the texts of its prompt and its goal


def _events(asked: list[_Asked], count: int, progress: bool) -> Iterator[tuple[WritingTask, str | Sample]]:
    """One prompt's text comes as it is written. Several prompts are written together, and come whole."""
    if len(asked) == 1:
        [(task, start, goal)] = asked
        yield from ((task, event) for event in generation.stream(task, count, start, goal, progress))
        return
    with generation.progress_bar(len(asked) * count, " samples", progress) as bar:
        written = generation.generate_many([task for task, _, _ in asked], count, bar.update)
        for (task, start, goal), samples in zip(asked, written, strict=True):
            bar.clear()  # or the caller's output would run into it
            for sample in samples:
                yield task, sample.generated
                yield task, replace(sample, prompt=start, goal=goal)


def load(
    source: Source = "out",
    device: str = "auto",
    dtype: str = "auto",
    compile: bool = False,
    n_head: int = 0,
    tokenizer: str = "",
    model: Code = "",
    arch: Code = "",
    **keys: Any,
) -> Model:
    """A run folder, a checkpoint (ours, nanoGPT's or microsoft/BST's), gpt2*, or hf:NAME_OR_FOLDER.

    `n_head` and `tokenizer` stand in for what another project's checkpoint does not hold. `model` and `arch`
    are files or classes of your own, which are run only if you name them here, and `keys` are those they declare.
    """
    where = pick_device(str(device))
    precision = pick_precision(dtype, where)
    checkpoint = open_source(source, n_head, tokenizer)
    config = with_model(checkpoint.config, name_of(model), name_of(arch), keys)
    network: Any = model_for_decoding(config, checkpoint.model, where, precision).requires_grad_(False)
    if where.type == "cpu" and precision == torch.float32 and is_shipped(config):
        for layer in network.modules():
            if type(layer) in (nn.Linear, OutputLayer):  # stored by columns, it multiplies a vector faster
                layer.weight.data = layer.weight.data.T.contiguous().T
    if check.is_decodable(network) and not decodes_itself(network):
        fits_cache(network)
    if compile and can_compile(where):  # attention stays outside: its shapes change at every token
        for block in network.blocks():
            if isinstance(getattr(block, "mlp", None), nn.Module):
                block.mlp.compile(dynamic=True)
    return Model(network, checkpoint.tokenizer)


def open_source(source: Source, n_head: int = 0, tokenizer: str = "") -> Checkpoint:
    if isinstance(source, Checkpoint):
        return source
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"a model is loaded from a path or a name, not a {type(source).__name__}; give one")
    return open_model(os.fspath(source), n_head, load_tokenizer(tokenizer) if tokenizer else None)


def pick_precision(name: str, device: torch.device) -> torch.dtype:
    name = str(name).removeprefix("torch.")
    if name not in typing.get_args(Precision):
        raise UserError(f"dtype={name} is not valid; it takes one of {', '.join(typing.get_args(Precision))}")
    return torch.float32 if name == "auto" and device.type == "cpu" else pick_dtype(name, device)
