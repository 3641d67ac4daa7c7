"""Texts from a hidden Markov model, whose belief states are known exactly. See config/beliefs_cpu.py.

T[k][i, j] is the chance of writing token k and moving from state i to state j. The belief is the distribution over
the states given the text so far. Mess3 and RRXOR are those of Shai et al. (2024, arXiv 2405.15943).
Shapes: V tokens, S states.
"""

import json
import random
import string
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from nanobst.errors import UserError
from nanobst.keys import key

LETTERS = string.digits + string.ascii_letters
HELD_OUT_ROWS = 2000
TEMPERATURE = 1.0


@dataclass(frozen=True)
class Keys:
    hmm_process: Literal["mess3", "rrxor", "sparse"] = key("mess3", "the hidden process")
    hmm_matrices: Any = key(None, "your own in its place, as nested lists T[token][state][next state]")
    hmm_length: int = key(15, "tokens in a document", least=3, below=2**14)
    hmm_hidden: int = key(0, "tokens that a gap hides; 0 = no test on gaps", least=0, below=1000)
    hmm_states: int = key(12, "sparse: its states", least=2, most=256)
    hmm_tokens: int = key(3, "sparse: its tokens", least=2, most=len(LETTERS))
    hmm_seed: int = key(0, "sparse: the seed of its moves", least=0)

    @cached_property
    def process(self) -> "Process":
        if self.hmm_matrices is not None:
            return Process(checked(self.hmm_matrices))
        return Process({"mess3": mess3, "rrxor": rrxor, "sparse": sparse}[self.hmm_process](self))


def mess3(keys: Keys) -> np.ndarray:
    """It mostly stays in its state, and mostly writes the new state's label."""
    moves, labels = np.where(np.eye(3), 0.9, 0.05), np.where(np.eye(3), 0.85, 0.075)
    return moves[None] * labels[:, None]


def rrxor(keys: Keys) -> np.ndarray:
    """Two fair bits and their XOR. State 0 begins, 1 and 2 remember the first bit, and 3 and 4 the XOR."""
    T = np.zeros((2, 5, 5))
    for bit in 0, 1:
        T[bit, 0, 1 + bit] = T[bit, 1, 3 + bit] = T[bit, 2, 4 - bit] = 0.5
        T[bit, 3 + bit, 0] = 1
    return T


def sparse(keys: Keys) -> np.ndarray:
    """Each state has two equally likely moves, to the next state and to a random one, and each writes a token."""
    rng, S = random.Random(keys.hmm_seed), keys.hmm_states
    T = np.zeros((keys.hmm_tokens, S, S))
    for state in range(S):
        for to in (state + 1) % S, rng.randrange(S):
            T[rng.randrange(len(T)), state, to] += 0.5
    return T


def checked(matrices: Any) -> np.ndarray:
    try:
        T = np.array(json.loads(matrices) if isinstance(matrices, str) else matrices, float)
    except (TypeError, ValueError):
        T = np.empty(0)
    if T.ndim != 3 or not 0 < T.shape[1] == T.shape[2] or len(T) > len(LETTERS):
        raise UserError(f"hmm_matrices must list a square matrix for each of up to {len(LETTERS)} tokens")
    if not (T.min() >= 0 and np.allclose(totals := T.sum(axis=(0, 2)), 1, atol=1e-3)):
        raise UserError("hmm_matrices holds chances; make each state's add up to 1 over all the matrices")
    return T / totals[:, None]


class Process:
    def __init__(self, T: np.ndarray) -> None:
        self.T, self.tokens, S = T, LETTERS[: len(T)], T.shape[1]
        # The stationary distribution solves b @ A = b and sum(b) = 1.
        equations = np.vstack([T.sum(axis=0).T - np.eye(S), np.ones(S)])
        self.stationary = np.linalg.lstsq(equations, np.eye(S + 1)[-1])[0].round(14).clip(min=0)
        # For each state, its moves as (token, next state), and their cumulative chances.
        self.moves = [(np.argwhere(own).tolist(), own[own > 0].cumsum().tolist()) for own in T.swapaxes(0, 1)]

    def write(self, rng: random.Random, length: int) -> str:
        [state], text = rng.choices(range(len(self.moves)), self.stationary.tolist()), ""
        for _ in range(length):
            moves, chances = self.moves[state]
            [(token, state)] = rng.choices(moves, cum_weights=chances)
            text += self.tokens[token]
        return text

    def matrices(self, text: str) -> list[np.ndarray]:
        return [self.T[self.tokens.index(token)] for token in text]


def TOKENS(keys: Keys) -> str:
    return keys.process.tokens


def document(rng: random.Random, keys: Keys) -> str:
    return keys.process.write(rng, keys.hmm_length)


def longer_document(rng: random.Random, keys: Keys) -> str:
    return keys.process.write(rng, 3 * keys.hmm_length)


def beliefs(text: str, keys: Keys) -> np.ndarray:
    """(tokens, S), by Bayes' rule."""
    rows = [keys.process.stationary]
    for matrix in keys.process.matrices(text):
        joint = rows[-1] @ matrix
        rows.append(joint / joint.sum())
    return np.array(rows[1:])


def next_tokens(text: str, keys: Keys) -> np.ndarray:
    """(tokens, V)."""
    return beliefs(text, keys) @ keys.process.T.sum(axis=2).T


def TESTS_GAPS(keys: Keys) -> bool:
    return keys.hmm_hidden > 0


def gap(rng: random.Random, keys: Keys) -> tuple[str, str, str]:
    if keys.hmm_hidden > keys.hmm_length - 2:
        raise UserError(f"hmm_hidden={keys.hmm_hidden} leaves no start or no goal; lower it")
    text, first = document(rng, keys), rng.randrange(1, keys.hmm_length - keys.hmm_hidden)
    return text[:first], text[first : first + keys.hmm_hidden], text[first + keys.hmm_hidden :]


def probability(start: str, middle: str, goal: str, keys: Keys) -> float:
    """Of this middle among all of its length."""
    process = keys.process
    before, after = beliefs(start, keys)[-1], np.ones(len(process.moves))
    for matrix in reversed(process.matrices(goal)):  # the goal's chance from each state, up to a factor
        after = matrix @ after / after.sum()
    this, every = after, after
    for matrix in reversed(process.matrices(middle)):
        this, every = matrix @ this, process.T.sum(axis=0) @ every
    return float(before @ this / (before @ every))


def check(start: str, middle: str, goal: str, keys: Keys) -> bool:
    """The process can write it."""
    return set(middle) <= set(keys.process.tokens) and probability(start, middle, goal, keys) > 0
