"""The keys that say which model to open and how it writes. This file imports no torch, so that --help comes at once."""

from dataclasses import dataclass, fields
from typing import Any

from nanobst.config import Precision, SamplingMode
from nanobst.errors import UserError
from nanobst.keys import check_fields, key


@dataclass(frozen=True)
class Decoding:
    sampling_mode: SamplingMode = key("AR", "all but AR and beam need a BST", heading="How to write")
    max_new_tokens: int | None = key(
        None, "most tokens in a sample; None = 500, or 32 toward a plain GPT's goal", least=0
    )
    min_new_tokens: int = key(0, "EOS is not allowed before this many tokens", least=0)
    stop: str = key("", "end a sample as soon as it has written this text")
    temperature: float = key(0.8, "below 1 is more predictable; 0 = greedy", least=0)
    top_k: int | None = key(200, "draw from the k likeliest tokens; 0 or None = all", least=0)
    top_p: float = key(1.0, "then from the fewest whose probabilities add up to this", least=0)
    seed: int = key(1337, "with a sample's prompt and number, decides its draws", least=0, below=2**63)
    rollout_count: int = key(200, "texts that a search tries", least=1)
    rollout_batch_size: int = key(100, "rollouts, samples or prompts written at once", least=1)
    window_stride: int = key(
        0,
        "tokens dropped at a time past the context; 0 = 1, or a quarter of the context in a search",
        least=0,
    )
    draft_tokens: int = key(
        0, "NextLat or MTP: draft up to this many tokens for each pass to check; 0 = off", least=0, below=257
    )
    length: tuple[int, ...] = key(
        (), "write exactly N tokens, or MIN,MAX; this takes the place of max_new_tokens", least=0, below=2**24
    )
    length_penalty: float = key(
        1.0,
        "beam ranks fill-ins by log-probability / length ** this; 0 = the most probable",
        least=0,
        below=9,
    )
    open_goal: bool = key(False, "the goal is only the next few words, and not the end of the text")
    join_tries: int | None = key(
        None, "AR weighs this many draws by the goal; None = 8, or 32 for a plain GPT", least=1, below=4097
    )

    def __post_init__(self) -> None:
        check_fields(self)
        if not 0 < self.top_p <= 1:
            raise UserError(f"top_p={self.top_p} is a probability; use a value above 0 and up to 1")
        if len(self.length) > 2 or list(self.length) != sorted(self.length):
            raise UserError(
                f"length={list(self.length)} is not valid; give N, or MIN,MAX with the smaller first"
            )
        if self.length and self.min_new_tokens > self.length[-1]:
            raise UserError(f"min_new_tokens is more than the length of {self.length[-1]}; drop one of them")
        if self.draft_tokens and self.sampling_mode != "AR":
            raise UserError(f"draft_tokens speeds up AR, not {self.sampling_mode}; drop one of them")

    @property
    def reverse(self) -> bool:
        return self.sampling_mode.startswith("reverse_")

    @property
    def searches(self) -> bool:
        return not self.sampling_mode.endswith("AR")


@dataclass(frozen=True)
class ModelKeys:
    model: str = key("", "the FILE.py that it was trained with, if that is your own", heading="The model")
    arch: str = key("", "likewise, its architecture's FILE.py")
    file_keys: dict[str, Any] | None = key(
        None, "holds the keys that your files declare; set each by its name"
    )
    n_head: int = key(0, "attention heads of a microsoft/BST checkpoint that has lost its config", least=0)
    tokenizer: str = key(
        "", "for another project's checkpoint that has none: gpt2, a tokenizer.json, a hub name"
    )
    device: str = key("auto", "auto (CUDA, else MPS, else CPU), cpu, mps, cuda or cuda:N")
    dtype: Precision = key("auto", "precision of the model; auto is float32 on a CPU")

    def loading(self) -> dict[str, Any]:
        """As arguments for `nanobst.load`."""
        keys = {spec.name: getattr(self, spec.name) for spec in fields(ModelKeys)}
        return (keys.pop("file_keys") or {}) | keys
