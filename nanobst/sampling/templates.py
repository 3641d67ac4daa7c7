"""Fill the gaps of a text such as "Tom ___ the ball. ___ The end.", from left to right."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from nanobst.errors import UserError
from nanobst.randomness import derive_seed
from nanobst.sampling.decoding import Decoding
from nanobst.sampling.generation import generate
from nanobst.sampling.writing_task import WritingTask
from nanobst.tokenizer.kinds import Tokenizer

GAP = re.compile(r"_{3,}")
MOST_GAPS = 1000


@dataclass(frozen=True)
class Filled:
    pieces: list[str]  # the template's own text: before, between and after the gaps
    gaps: list[str]  # what the model wrote in each

    @property
    def text(self) -> str:
        return "".join(piece + gap for piece, gap in zip(self.pieces, [*self.gaps, ""], strict=True))


def split_template(template: str) -> list[str]:
    pieces = GAP.split(template)
    if len(pieces) == 1:
        raise UserError(
            "this template has no gap; mark each with three underscores, as in 'Tom ___ the ball.'"
        )
    if len(pieces) > MOST_GAPS + 1:
        raise UserError(
            f"this template has {len(pieces) - 1:,} gaps, over the limit of {MOST_GAPS:,}; split it"
        )
    if not all(piece.strip() for piece in pieces[1:-1]):
        raise UserError("two gaps of this template have no words between them; make them one")
    return pieces


def fill(
    pieces: list[str],
    tokenizer: Tokenizer,
    make_task: Callable[[str, str, Decoding], WritingTask],
    decoding: Decoding,
    number: int,
) -> Filled:
    """Each gap is written after all the text so far, and toward the next piece alone."""
    # Where a token brings its own space, as " ball" does, the space before a gap is left to the model.
    spaces = " " if _joins_spaces(tokenizer) else ""
    text, gaps = pieces[0], list[str]()
    for place, piece in enumerate(pieces[1:], start=1):
        is_last, start = place == len(pieces) - 1, text.rstrip(spaces)
        seed = derive_seed(decoding.seed, "template", number, place)
        own = replace(decoding, seed=seed, open_goal=decoding.open_goal or not is_last)
        task = make_task(start, piece if is_last else piece.rstrip(spaces), own)
        task.spaces_given += len(text) - len(start)
        gaps.append(generate(task)[0].generated)
        text += gaps[-1] + piece
    return Filled(pieces, gaps)


def _joins_spaces(tokenizer: Tokenizer) -> bool:
    try:
        return len(tokenizer.encode_continued(" a")) == 1
    except UserError:  # a vocabulary without these characters
        return False
