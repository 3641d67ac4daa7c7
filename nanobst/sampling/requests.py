"""For a model that decodes in its own way: what its `generate_batch` is asked, and what becomes of the answers."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from nanobst.errors import UserError
from nanobst.randomness import derive_seed
from nanobst.sampling.drafts import Draft, check_finite, choose
from nanobst.sampling.writing_task import WritingTask


@dataclass(frozen=True)
class Request:
    """One text to write."""

    prompt: list[int]  # the text's own ids, without a BOS or an EOS, and then those of after_prompt
    goal: list[int]  # what is to follow the new ids; often empty
    opening: list[int]  # what stood before a prompt in training, such as an EOS
    closing: list[int]  # what follows the goal, such as an EOS if it ends the text
    min_new_tokens: int
    max_new_tokens: int
    temperature: float  # 0 is greedy
    top_k: int | None
    top_p: float
    # On the CPU, and this request's own, so that its batch does not change its text.
    generator: torch.Generator
    _task: WritingTask = field(repr=False)

    @property
    def fim_id(self) -> int | None:
        """The id of <|fim|>, with gpt_mode=fim."""
        return self._task.tokenizer.fim_id

    def draw(self, logits: Tensor) -> Tensor:
        """(N, V) logits -> (N,) ids, by this request's settings. The first min_new_tokens are never an EOS."""
        return self.choose(self.log_probs(logits, [n >= self.min_new_tokens for n in range(len(logits))]))

    def log_probs(self, logits: Tensor, may_end: Sequence[bool]) -> Tensor:
        """(N, V), with -inf for ids that no text holds, and for an EOS in the rows that may not end the text."""
        return self._task.allowed(check_finite(logits.float().log_softmax(dim=-1)), may_end)

    def score(self, logits: Tensor, text: list[int]) -> Tensor:
        """The log-probability of these N ids by their (N, V) logits, where no EOS may be written."""
        log_probs = self.log_probs(logits, [False] * len(text)).log_softmax(dim=1)
        return log_probs[range(len(text)), text].sum()

    def choose(self, log_probs: Tensor) -> Tensor:
        """(N, V) -> (N,) ids, by this request's temperature, top_k and top_p."""
        draws = torch.rand(len(log_probs), generator=self.generator).to(log_probs.device)
        return choose(log_probs, draws, self._task.decoding)


def write(drafts: list[Draft]) -> None:
    """Fill the drafts, all at once."""
    model, V = drafts[0].task.model, drafts[0].task.model.config.vocab_size
    written = model.generate_batch([request_for(draft.task, draft.number) for draft in drafts])
    try:
        texts = [list(map(operator.index, tokens)) for tokens in written]
    except TypeError:
        texts = []
    if len(texts) != len(drafts) or not all(0 <= token < V for tokens in texts for token in tokens):
        raise UserError(
            f"generate_batch must return a list of new ids, each below {V}, for each of its {len(drafts)} "
            f"requests, and gave {written!r:.80}; correct it"
        )
    for draft, tokens in zip(drafts, texts, strict=True):
        for token in tokens:
            if not draft.task.ending(draft.tokens):
                draft.tokens.append(token)
        draft.ending = draft.task.ending(draft.tokens) or "eos"  # it need not write that EOS
        draft.score = math.nan  # and it gives no probabilities


def request_for(task: WritingTask, number: int = 0) -> Request:
    decoding, opening = task.decoding, task.tokenizer.prompt_prefix
    if task.prompt[: len(opening)] != opening:
        opening = [token for token in task.prompt[:1] if token == task.eos]
    generator = torch.Generator().manual_seed(derive_seed(decoding.seed, "request", number))
    texts = task.prompt[len(opening) :] + task.added, list(task.goal), list(opening), list(task.closing)
    lengths = min(task.least, task.limit), task.limit
    return Request(*texts, *lengths, decoding.temperature, decoding.top_k, decoding.top_p, generator, task)
