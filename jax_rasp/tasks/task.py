"""What a task is, and the format of its sequences: `BOS input EOS BOS output EOS`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jax_rasp.program import Program

# The markers are negative so that items can be any number from 0. Sorting needs this order.
EOS = -2
BOS = -1
NULL = -99  # a program's "nothing here": no token, position or rank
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
    """`sample(rng, count, length, items)` draws `count` whole sequences of one length."""
    lengths: Callable[[int], range]
    """`lengths(items)` gives every length that `sample` can draw."""
    example: tuple[int, ...]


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
