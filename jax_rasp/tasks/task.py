"""What a task is, and the format of its sequences: `BOS input EOS BOS output EOS`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int
from numpy.typing import ArrayLike

from jax_rasp.language.program import BOS, EOS, Program

MARKERS = 4  # in each sequence

Rows = Int[np.ndarray, "batch seq"]


@dataclass(frozen=True)
class Task:
    """An algorithmic task over the items `0 .. items - 1`. A length counts the markers too."""

    name: str
    program: Program
    answer: Callable[[list[int]], list[int]]
    """The right output in plain Python. Raises InputError on an input outside the task."""
    sample: Callable[[np.random.Generator, int, int, int], Rows]
    """`sample(rng, count, length, items)` draws up to `count` whole sequences of one length."""
    lengths: Callable[[int], Sequence[int]]
    """`lengths(items)` gives every length that `sample` can draw, in rising order."""
    example: tuple[int, ...]
    sample_mixed: Callable[[np.random.Generator, int, int], Rows] | None = None
    """`sample_mixed(rng, count, longest)` draws up to `count` training sequences, padded with EOS.
    Without it, training draws a length uniformly and calls `sample`."""
    survey: Sequence[Sequence[Sequence[int]]] = ()
    """Of a user's task: the same few sequences of each size, from the smallest up."""


def prompt(inputs: Sequence[int]) -> list[int]:
    return [BOS, *inputs, EOS, BOS]


def frame(inputs: Rows, outputs: Rows) -> Rows:
    bos, eos = (np.full((len(inputs), 1), marker) for marker in (BOS, EOS))
    return np.hstack([bos, inputs, eos, bos, outputs, eos], dtype=np.int32)


def distinct_items(rng: np.random.Generator, count: int, size: int, items: int) -> Rows:
    """`count` rows of `size` different items, in random order."""
    rows = np.tile(np.arange(items, dtype=np.int32), (count, 1))
    every_row = np.arange(count)
    for column in range(size):  # the first `size` steps of a Fisher-Yates shuffle
        other = rng.integers(column, items, size=count)
        rows[:, column], rows[every_row, other] = rows[every_row, other], rows[:, column].copy()
    return rows[:, :size]


def lengths_of(rows: Rows) -> Int[np.ndarray, " batch"]:
    """The length of each sequence in rows that are padded with EOS."""
    return ((rows == EOS).cumsum(axis=1) < 2).sum(axis=1) + 1


def padded(sequences: Iterable[ArrayLike], length: int) -> Rows:
    """Sequences of up to `length` tokens as rows, padded with EOS."""
    given = list(sequences)
    rows = np.full((len(given), length), EOS, dtype=np.int32)
    for row, tokens in zip(rows, given, strict=True):
        row[: np.size(tokens)] = tokens
    return rows
