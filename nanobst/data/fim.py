"""Fill in the middle for a GPT: each document becomes `EOS goal <|fim|> rest EOS`, its goal being its end.

A window usually cuts documents, so this works on the piece of each that the window holds. The EOS after
`rest` then means "the goal comes next", which is true at a cut as well as at a real end. Only after an
empty goal does it mean "the document is over", so there it is learnt from real ends alone.
"""

from dataclasses import dataclass

import numpy as np

from nanobst.randomness import derive_seed, row_seeds, uniform


@dataclass(frozen=True)
class Fim:
    eos_id: int
    fim_id: int
    goal_range: tuple[int, ...]
    has_documents: bool  # False for one long text, where any place is as good a start as another

    def apply(self, windows: np.ndarray, seed: int, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(B, T + 1) windows -> rows of the same shape, and which of their (B, T) targets are scored."""
        tokens, scored = np.full_like(windows, self.eos_id), np.zeros(windows.shape, bool)
        is_eos, seeds = windows == self.eos_id, row_seeds(derive_seed(seed, "fim"), numbers)
        draws = uniform(seeds, int(is_eos.sum(axis=1).max(initial=0)) + 2).tolist()
        for row, window in enumerate(windows):
            ends = np.flatnonzero(is_eos[row]).tolist()
            self._rearrange(window, ends, draws[row], tokens[row], scored[row])
        return tokens, np.ascontiguousarray(scored[:, 1:])

    def _rearrange(
        self, window: np.ndarray, ends: list[int], draws: list[float], tokens: np.ndarray, scored: np.ndarray
    ) -> None:
        width = len(window)
        pieces = [(a + 1, b) for a, b in zip([-1, *ends], [*ends, width], strict=True) if b > a + 1]
        # The added tokens push the last few out. Any piece may come last, so none always loses them.
        first = int(draws[0] * len(pieces))
        at = 1  # after an EOS
        for (start, stop), draw in zip(pieces[first:] + pieces[:first], draws[1:], strict=False):
            length = min(stop - start, width - at - 2)
            if length < 1:
                break
            really_ends = start + length == stop < width
            goal, stop = self._goal_length(length, draw), start + length
            tokens[at : at + goal] = window[stop - goal : stop]
            tokens[at + goal] = self.fim_id
            tokens[at + goal + 1 : at + length + 1] = window[start : stop - goal]
            scored[at + goal + 1 : at + length + 1] = True
            if start == 0 and self.has_documents and length - goal > 1:
                scored[at + goal + 1] = False  # no document starts like this
            scored[at + length + 1] = goal > 0 or really_ends
            at += length + 2

    def _goal_length(self, length: int, draw: float) -> int:
        """From goal_range, leaving a token to write. A piece too short for it draws from what fits."""
        least, most = self.goal_range[0], min(self.goal_range[1], length - 1)
        least = least if least <= most else min(1, most)
        return least + int(draw * (most - least + 1))
