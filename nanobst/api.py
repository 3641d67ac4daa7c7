"""The Python API: train or load a model, then generate, score, and read its belief states."""

import functools
import os
import reprlib
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from nanobst import check
from nanobst.checkpoint.format import Checkpoint
from nanobst.config import Precision
from nanobst.errors import UserError, warn
from nanobst.hardware import can_compile, pick_device, pick_dtype
from nanobst.interop.opening import open_model
from nanobst.keys import keys_of
from nanobst.language_model import LanguageModel
from nanobst.models import is_shipped, model_for_decoding, own_keys, with_model
from nanobst.nn.layers import OutputLayer
from nanobst.overrides import nearest
from nanobst.randomness import derive_seed
from nanobst.sampling import generation
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import Filled, Sample
from nanobst.sampling.joining import is_weighed
from nanobst.sampling.kv_cache import fits_cache
from nanobst.sampling.windows import Passage, long_stride, read_passages
from nanobst.sampling.writing_task import WritingTask, decodes_itself, likelihoods, takes_length
from nanobst.tokenizer.base import Tokenizer, shared_start
from nanobst.tokenizer.chat import as_calls, as_tools, chat_prompt, for_chats, lost_from_prompt
from nanobst.tokenizer.kinds import load_tokenizer
from nanobst.user_files import name_of

Texts = str | Iterable[str]
Source = str | os.PathLike[str] | Checkpoint
Code = str | os.PathLike[str] | type  # a model or an architecture: its name, its file or its class
MISSED = "even the best draw of a fill-in misses its goal; raise join_tries, or allow other lengths"


class BeliefStates(NamedTuple):
    tokens: list[int]
    forward: Tensor  # (N, C): row i has read the text up to and including token i
    backward: Tensor | None  # (N, C): row j has read it from token j on; None for a GPT


class Model:
    """A model with its tokenizer. `network` is the torch module. Lists of texts are read as padded batches."""

    def __init__(self, network: LanguageModel, tokenizer: Tokenizer) -> None:
        if hasattr(network, "reshard"):
            raise UserError("a sharded model cannot sample, as each rank would write alone; set parallel=ddp")
        self.network, self.tokenizer, self.config = network, tokenizer, network.config
        self._is_trainable = any(p.requires_grad for p in network.parameters())
        self._said: set[str] = set()
        with _disable_current_modes():  # or a step that samples would be charged the FLOPs of these checks
            if check.is_decodable(network) and not decodes_itself(network):
                fits_cache(network)

    def generate(
        self, start: Any = "", goal: Texts = "", num_samples: int = 1, progress: bool = False, **keys: Any
    ) -> list[Sample]:
        """Write between `start` and `goal`: `num_samples` samples for each prompt in turn.

        `keys` are sample.py's: temperature, sampling_mode, chat and so on. With chat=True, a prompt is a
        question, a list of messages, or a dict of `messages` and its own `tools`.
        """
        events = self._events(self._tasks(start, goal, num_samples, **keys), num_samples, False, progress)
        with self._apart_from_training(), torch.inference_mode(not self._is_trainable):
            return [event for event in events if isinstance(event, Sample)]

    def stream(
        self, start: Any = "", goal: Texts = "", num_samples: int = 1, progress: bool = False, **keys: Any
    ) -> Iterator[str | Sample]:
        """As `generate`, but each Sample comes after the pieces of its text, as they are written."""
        tasks = self._tasks(start, goal, num_samples, **keys)
        if not self._is_trainable:
            return torch.inference_mode()(self._events)(tasks, num_samples, True, progress)
        with self._apart_from_training():  # which cannot last while the caller runs
            return iter(list(self._events(tasks, num_samples, True, progress)))

    def fill(
        self, template: str, num_samples: int = 1, token_healing: bool = True, **keys: Any
    ) -> list[Filled]:
        """Write the gaps of a text such as "Tom ___ the ball. ___ The end.". `keys` hold for each gap."""
        model, decoding = self._with_keys(keys, num_samples)
        if decoding.searches and num_samples > 1:
            self._warn_once("a search fills a template in one way only, so there is one sample")
        pieces, heals = generation.template_pieces(_as_text("template", template)), self._heals(token_healing)
        with self._apart_from_training(), torch.inference_mode(not self._is_trainable):
            numbers = range(1 if decoding.searches else num_samples)
            filled = [model._filled(pieces, decoding, number, heals) for number in numbers]
        if any(False in each.reaches_goals for each in filled):
            self._warn_once(MISSED)
        return filled

    @overload
    def score(self, text: str, start: str = "", goal: str = "", reverse: bool = False) -> Tensor: ...
    @overload
    def score(self, text: Texts, start: Texts = "", goal: Texts = "", reverse: bool = False) -> Any: ...
    def score(self, text: Texts, start: Texts = "", goal: Texts = "", reverse: bool = False) -> Any:
        """The log-probability of each token of `text`, in reading order, were it written between the two.

        A token that spans the end of `start` counts as the text's. Any list gives a list of tensors.
        """
        decoding = Decoding("reverse_AR" if reverse else "AR", window_stride=long_stride(self.config))

        def encoded(text: Any, start: Any, goal: Any) -> tuple[WritingTask, list[int]]:
            prompt, tokens = self._joined(_as_text("start", start), _as_text("text", text))
            task = self._task(self.tokenizer, self.tokenizer.with_prefix(prompt), goal, decoding)
            self._warn_if_cut(task, len(tokens))
            return task, task.in_reading_order(tokens)

        pairs = _for_each(encoded, text=text, start=start, goal=goal)
        with self._apart_from_training(), torch.no_grad():
            found = likelihoods([task for task, _ in pairs], [tokens for _, tokens in pairs])
        scores = [each.log_probs.flip(0) if reverse else each.log_probs for each in found]
        return scores if any(map(_is_list, (text, start, goal))) else scores[0]

    @overload
    def belief_states(self, text: str, layer: int | None = None) -> BeliefStates: ...
    @overload
    def belief_states(self, text: Texts, layer: int | None = None) -> Any: ...
    def belief_states(self, text: Texts, layer: int | None = None) -> Any:
        """Each encoder's state at each token of `text`, taken as a whole document. A list gives a list.

        `layer` 0 is the embeddings and n the output of block n. The default is the last, which the head reads.
        A backward encoder with fewer blocks gives its nearest layer.
        """
        check.require_decodable(self.network)
        texts = _for_each(lambda text: self.tokenizer.encode(_as_text("text", text)), text=text)
        reading = Decoding(window_stride=long_stride(self.config))
        task = WritingTask(self.network, self.tokenizer, self.tokenizer.prompt_prefix, [], reading)
        self._warn_if_cut(task, max(map(len, texts), default=0))

        def opened(tokens: list[int]) -> list[int]:
            return tokens if tokens[: len(task.opening)] == task.opening else task.opening + tokens

        with self._apart_from_training(), torch.no_grad():
            passages = [Passage(task.window, opened(tokens), len(tokens)) for tokens in texts]
            forward = [x.float().cpu() for x in read_passages(self.network, False, passages, layer)]
            backward: list[Tensor | None] = [None] * len(texts)
            if task.far:
                passages = [Passage(task.far_window, task.closing + each[::-1], len(each)) for each in texts]
                depth = len(getattr(self.network.encoders()[1], "blocks", ()))
                own = None if layer is None else max(-depth - 1, min(layer, depth))
                leftward = read_passages(self.network, True, passages, own)
                backward = [x.float().cpu().flip(0) for x in leftward]
        states = list(map(BeliefStates, texts, forward, backward))
        return states if _is_list(text) else states[0]

    @contextmanager
    def _apart_from_training(self) -> Iterator[None]:
        """A network that trains may be sampled in the middle of a step. It then runs in eval mode, with no trace."""
        if not self._is_trainable:
            yield
            return
        with check.no_side_effects(self.network):
            self.network.eval()
            yield
        torch.clear_autocast_cache()  # its copies of the weights were made without gradients

    def _events(self, tasks: list[WritingTask], count: int, live: bool, progress: bool) -> Iterator[Any]:
        for task, event in generation.stream(tasks, count, live, progress):
            yield event
            if isinstance(event, Sample):
                self._warn_if_cut(task, len(event.tokens))
                if event.reaches_goal is False:
                    self._warn_once(MISSED)

    def _tasks(
        self,
        start: Any,
        goal: Any,
        count: int,
        /,
        chat: bool = False,
        system: str = "",
        tools: Any = None,
        token_healing: bool = True,
        **keys: Any,
    ) -> list[WritingTask]:
        model, decoding = self._with_keys(keys, count)
        if (system or tools) and not chat:
            raise UserError("a system prompt or tools belong to a chat; add --chat, or chat=True in Python")
        first = start[0] if isinstance(start, list | tuple) and start else None
        if chat and isinstance(first, Mapping) and "messages" not in first:
            start = [start]  # one conversation, not many prompts
        ask = functools.partial(model._text_task, decoding=decoding, heals=self._heals(token_healing))
        if chat:  # its template ends the prompt where training did
            ask = functools.partial(model._chat_task, decoding=decoding, system=system, tools=tools)
        return _for_each(ask, start=start, goal=goal)

    def _heals(self, is_wanted: bool) -> bool:
        """A model whose prompts and answers were encoded apart has never seen a token that holds some of both."""
        return is_wanted and not (decodes_itself(self.network) or self.tokenizer.conventions.answers_apart)

    def _with_keys(self, keys: dict[str, Any], num_samples: Any) -> tuple["Model", Decoding]:
        """A key that the model's own files declare gives a twin, which runs the same weights with that value."""
        if not isinstance(num_samples, Integral) or num_samples < 1:
            raise UserError(f"num_samples={num_samples!r} is too small or no whole number; use 1 or more")
        known = keys_of(Decoding)
        decoding = Decoding(**{name: value for name, value in keys.items() if name in known})
        if not (own := {name: value for name, value in keys.items() if name not in known}):
            return self, decoding
        for name in own.keys() - own_keys(self.config):
            near = nearest(name, known, cutoff=0.6)
            fix = f"did you mean {near}?" if near else f"use {', '.join(known)}"
            raise UserError(f"{name} is not a key; {fix}")
        config = with_model(self.config, "", "", own)
        weight = min(self.network.parameters(), key=Tensor.element_size)
        network = model_for_decoding(config, self.network.state_dict(), weight.device, weight.dtype)
        twin = Model(network, self.tokenizer)
        twin._said = self._said
        return twin, decoding

    def _joined(self, start: str, text: str) -> tuple[list[int], list[int]]:
        """The ids of the two texts encoded as one, cut in two."""
        encode = self.tokenizer.encode
        if not self.tokenizer.spells_text:
            return encode(start), encode(text)
        whole, bos = encode(start + text), self.tokenizer.bos_ids  # a BOS that is spelled out is not scored
        cut = shared_start(whole, encode(start) if start else bos)
        return whole[:cut], whole[cut:]

    def _filled(self, pieces: list[str], decoding: Decoding, number: int, heals: bool) -> Filled:
        """Each gap is written after all the text so far, and toward the next piece alone."""
        try:  # where a token brings its own space, as " ball" does, the space before a gap is left to the model
            brings_space = len(self.tokenizer.encode_continued(" a")) == 1
        except UserError:  # a vocabulary without these characters
            brings_space = False
        text, samples = pieces[0], list[Sample]()
        for place, piece in enumerate(pieces[1:], start=1):
            is_last, seed = place == len(pieces) - 1, derive_seed(decoding.seed, "template", number, place)
            own = replace(decoding, seed=seed, open_goal=decoding.open_goal or not is_last)
            goal = piece.rstrip(" ") if brings_space and not is_last else piece
            task = self._text_task(text, goal, own, heals, leaves_spaces=brings_space and not heals)
            samples += generation.generate([task])
            self._warn_if_cut(task, len(samples[-1].tokens))
            text += samples[-1].generated + piece
        return Filled(pieces, [each.generated for each in samples], [each.reaches_goal for each in samples])

    def _text_task(
        self, start: Any, goal: Any, decoding: Decoding, heals: bool, leaves_spaces: bool = False
    ) -> WritingTask:
        kept = _as_text("start", start)
        if leaves_spaces or self.tokenizer.conventions.writes_own_space:
            kept = kept.rstrip(" ")  # training gave the space to the text after it
        task = self._task(self.tokenizer, self.tokenizer.encode_prompt(kept), goal, decoding)
        task.prompt_text, task.spaces_given, task.heals = start, len(start) - len(kept), heals
        return task

    def _chat_task(self, start: Any, goal: Any, decoding: Decoding, system: str, tools: Any) -> WritingTask:
        if isinstance(start, Mapping) and "messages" in start:
            start, tools = start["messages"], start.get("tools") or tools
        messages, tools, tokenizer = _as_messages(start), as_tools(tools or []) or None, self._chat_tokenizer
        if _as_text("system", system) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        has_tools = tools or any(message["role"] == "tool" for message in messages)
        if has_tools and (lost := lost_from_prompt(tokenizer, messages, tools)):
            raise UserError(f"this model's chat template has no place for {min(lost)}; put that in a message")
        task = self._task(tokenizer, chat_prompt(tokenizer, messages, tools), goal, decoding)
        task.prompt_text = messages[-1]["content"]
        return task

    @functools.cached_property
    def _chat_tokenizer(self) -> Tokenizer:
        if not self.tokenizer.conventions.chat_template:
            warn("this model has no chat template, and may never have learned chats; using a plain one")
        return for_chats(self.tokenizer)

    def _task(self, tokenizer: Tokenizer, prompt: list[int], goal: Any, decoding: Decoding) -> WritingTask:
        goal_ids = tokenizer.encode_continued(goal) if _as_text("goal", goal) else []
        task = WritingTask(self.network, tokenizer, prompt, goal_ids, decoding)
        task.goal_text = goal
        self._warn_if_cut(task, 0)
        if len(prompt) <= self.config.context_length > 0:
            self._warn_once(
                f"this model learned to write only after {self.config.context_length + 1} tokens "
                "of prompt, and this prompt is shorter"
            )
        knows_length = takes_length(self.network) or decodes_itself(self.network)
        if decoding.length and task.fills_in and not knows_length and not is_weighed(task):
            self._warn_once(
                "this model cannot be told a length, so its text is cut there and may not join the goal; "
                "use AR with several join_tries"
            )
        return task

    def _warn_if_cut(self, task: WritingTask, written: int) -> None:
        if task.overflows(written):
            rightward, leftward = self.network.encoder_context(), self.network.encoder_context(reverse=True)
            span = f" ({leftward} for a goal or for writing leftward)" if leftward < rightward else ""
            hint = "" if decodes_itself(self.network) else "; a larger window_stride writes faster"
            self._warn_once(
                f"the text is longer than the context of {rightward} tokens{span}, "
                f"so the model sees only the nearest window{hint}"
            )

    def _warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)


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
    loaded = Model(network, checkpoint.tokenizer)
    if compile and can_compile(where):  # attention stays outside: its shapes change at every token
        for block in network.blocks():
            if isinstance(getattr(block, "mlp", None), nn.Module):
                block.mlp.compile(dynamic=True)
    return loaded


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


# ---- Arguments, where one text and a list of texts are both welcome


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    fix = "decode it first" if isinstance(value, bytes) else "give a text, or a list of texts"
    if isinstance(value, int) or hasattr(value, "ndim"):
        fix += " (model.tokenizer.decode turns ids into text)"
    raise UserError(f"{name} must be text, not the {type(value).__name__} {reprlib.repr(value)}; {fix}")


def _as_messages(value: Any) -> list[dict[str, Any]]:
    """A question, or a conversation that waits for the assistant."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    for message in value if isinstance(value, list | tuple) and value else [None]:
        if not (
            isinstance(message, Mapping) and "role" in message and message.keys() & {"content", "tool_calls"}
        ):
            raise UserError(
                f"a chat is a question or a list of dicts with a role and a content, not {reprlib.repr(value)}"
            )
        _as_text("a message's content", message.get("content") or "")
    if value[-1]["role"] == "assistant":
        raise UserError("this chat ends with the assistant's turn, so there is nothing to answer; drop it")
    return [
        {**turn, "content": turn.get("content") or "", "tool_calls": as_calls(turn["tool_calls"])}
        if turn.get("tool_calls")
        else dict(turn)
        for turn in value
    ]


def _is_list(value: Any) -> bool:
    """Whatever can be gone through in order: a tuple, a generator or a table's column will do."""
    unordered = isinstance(value, str | bytes | Mapping | set | frozenset)
    return isinstance(value, Iterable) and not unordered and getattr(value, "ndim", 1) > 0


def _for_each(function: Callable[..., Any], **arguments: Any) -> list[Any]:
    """Call it for each place in the lists, which must be equally long. Other arguments serve every place."""
    lists = {name: list(value) for name, value in arguments.items() if _is_list(value)}
    if not lists:
        return [function(**arguments)]
    if len({len(items) for items in lists.values()}) > 1:
        sizes = " and ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise UserError(f"the lists differ in length: {sizes}; give as many of each, or one text for all")
    results = []
    for items in zip(*lists.values(), strict=True):
        try:
            results.append(function(**arguments | dict(zip(lists, items, strict=True))))
        except UserError as error:
            raise UserError(f"text number {len(results) + 1}: {error}") from None
    return results
