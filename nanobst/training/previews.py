"""A few short samples to print at each validation."""

from typing import Any

from nanobst._text import escaped
from nanobst.batch import Batch
from nanobst.data.splits import Split
from nanobst.errors import UserError
from nanobst.evaluation.answers import predict
from nanobst.evaluation.scoring import spread_rows
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate
from nanobst.sampling.windows import Network
from nanobst.sampling.writing_task import (
    WritingTask,
    decodes_itself,
    first_document,
    last_document,
    reads_both_ways,
)
from nanobst.tokenizer.kinds import Tokenizer

ROWS, CONTEXT_TOKENS, NEW_TOKENS, ROLLOUTS = 3, 16, 64, 16


def preview_split(model: Network, tokenizer: Tokenizer, split: Split, mode: Any, seed: int) -> list[str]:
    """`preview` of a few rows spread over a split. If it has a check, that says which answers are right."""
    indices = spread_rows(split, ROWS + 1)[:ROWS]
    if split.check is None and not (decodes_itself(model) and split.rows(indices[:1]).graded is not None):
        return preview(model, tokenizer, split.rows(indices), mode, seed)
    try:
        predictions = predict(model, tokenizer, split, indices)
    except UserError as error:  # a diverged model must not end its run here
        return [f"no samples: {error}"]
    return [
        escaped(
            f"{prompt}[{generated}]{''.join(goal[:1])} " + ("right" if right else f"wrong, not {expected}")
        )
        for prompt, expected, generated, right, *goal in predictions
    ]


def preview(model: Network, tokenizer: Tokenizer, batch: Batch, mode: Any, seed: int) -> list[str]:
    """One line per sample, from prompts and goals cut out of these rows. Touches no global random state."""
    lines = []
    for row, tokens in enumerate(batch.tokens[:ROWS].tolist()):
        graded = [] if batch.graded is None else (batch.graded[row].nonzero()[:, 0] + 1).tolist()
        scored = (batch.scored[row].nonzero()[:, 0] + 1).tolist()
        try:
            if graded:
                lines.append(
                    _answer(model, tokenizer, tokens[: graded[0]], tokens[graded[0] : graded[-1] + 1])
                )
            elif scored:
                lines.append(_write(model, tokenizer, tokens[: scored[-1] + 1], scored[0], mode, seed, row))
        except UserError as error:  # a diverged model must not end its run here
            return [f"no samples: {error}"]
    return lines


def _answer(model: Network, tokenizer: Tokenizer, prompt: list[int], truth: list[int]) -> str:
    task = WritingTask(model, tokenizer, prompt, [], Decoding(temperature=0, max_new_tokens=len(truth)))
    [sample] = generate(task)
    verdict = "right" if sample.tokens == truth else f"wrong, not {_shown(tokenizer, truth)}"
    return f"{_shown(tokenizer, prompt)}[{escaped(sample.generated)}] {verdict}"


def _write(
    model: Network, tokenizer: Tokenizer, tokens: list[int], first: int, mode: Any, seed: int, row: int
) -> str:
    """`first` is the first token that the loss covers. What the model wrote is shown in brackets."""
    config, eos = model.config, model.config.eos_id
    size = max(1, min(CONTEXT_TOKENS, config.block_size // 4))
    decoding = Decoding(
        sampling_mode=mode,
        max_new_tokens=max(1, min(NEW_TOKENS, config.block_size - 2 * size)),
        rollout_count=ROLLOUTS,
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
    [sample] = generate(task)
    return f"{_shown(tokenizer, prompt)}[{escaped(sample.generated)}]{_shown(tokenizer, goal)}"


def _shown(tokenizer: Tokenizer, tokens: list[int]) -> str:
    return escaped(tokenizer.decode(token for token in tokens if token != tokenizer.eos_id))
