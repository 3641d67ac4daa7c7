"""A few short samples to print at each validation."""

from typing import Any

from nanobst._text import escaped
from nanobst.batch import Batch
from nanobst.data.splits import Split
from nanobst.errors import UserError
from nanobst.evaluation.answers import predict
from nanobst.evaluation.referee import spread_rows
from nanobst.language_model import LanguageModel
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate
from nanobst.sampling.writing_task import WritingTask, first_document, last_document, reads_both_ways
from nanobst.tokenizer.kinds import Tokenizer

ROWS, CONTEXT_TOKENS, NEW_TOKENS, ROLLOUTS = 3, 16, 64, 16


def preview_split(
    model: LanguageModel, tokenizer: Tokenizer, split: Split, mode: Any, seed: int
) -> list[str]:
    """A line for each of a few rows spread over the split. What the model wrote is shown in brackets."""
    indices = spread_rows(split, ROWS + 1)[:ROWS]
    try:
        answers = [
            f"{prompt}[{generated}]{''.join(goal[:1])} " + ("right" if right else f"wrong, not {expected}")
            for prompt, expected, generated, right, *goal in predict(model, tokenizer, split, indices)
        ]
        return list(map(escaped, answers)) or preview(model, tokenizer, split.rows(indices), mode, seed)
    except UserError as error:  # a diverged model must not end its run here
        return [f"no samples: {error}"]


def preview(model: LanguageModel, tokenizer: Tokenizer, batch: Batch, mode: Any, seed: int) -> list[str]:
    """Running text, from prompts and goals cut out of these rows. Touches no global random state."""
    lines = []
    for row, tokens in enumerate(batch.tokens[:ROWS].tolist()):
        if scored := (batch.scored[row].nonzero()[:, 0] + 1).tolist():
            lines.append(_write(model, tokenizer, tokens[: scored[-1] + 1], scored[0], mode, seed, row))
    return lines


def _write(
    model: LanguageModel, tokenizer: Tokenizer, tokens: list[int], first: int, mode: Any, seed: int, row: int
) -> str:
    """`first` is the first token that the loss covers."""
    config, eos = model.config, model.config.eos_id
    size = max(1, min(CONTEXT_TOKENS, config.block_size // 4))
    decoding = Decoding(
        sampling_mode=mode,
        max_new_tokens=max(1, min(NEW_TOKENS, config.block_size - 2 * size)),
        rollout_count=ROLLOUTS,
        join_tries=1,
        seed=(seed + row) % 2**63,
    )
    goal: list[int] = []
    if tokenizer.fim_id is not None and tokenizer.fim_id in tokens:  # the row holds EOS goal <|fim|> rest
        mark = tokens.index(tokenizer.fim_id)
        goal, prompt = last_document(tokens[:mark], eos), first_document(tokens[mark + 1 :], eos)[:size]
    else:
        first = max(first, config.context_length + 1)
        prompt = tokens[:first] if first > 1 else tokens[:1] + first_document(tokens[1:], eos)[:size]
        if reads_both_ways(model) and (mode != "AR" or row > 0):  # the first sample shows plain generation
            rest = first_document(tokens[len(prompt) :], eos)
            goal = rest[len(rest) - min(size, len(rest) // 2) :]
    task = WritingTask(model, tokenizer, prompt, goal, decoding)
    [sample] = generate([task])
    return f"{_shown(tokenizer, prompt)}[{escaped(sample.generated)}]{_shown(tokenizer, goal)}"


def _shown(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return escaped(tokenizer.decode(token for token in tokens if token != tokenizer.eos_id))
