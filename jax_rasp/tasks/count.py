"""Count: write every number from a start to an end."""

import numpy as np

from jax_rasp.rasp import firsts, full, index_select, named, where
from jax_rasp.sequences import Seq
from jax_rasp.tasks.task import BOS, EOS, MARKERS, NULL, Rows, Task, frame
from stats.errors import InputError

_PROMPT_AND_MARKERS = MARKERS + 2


def count_program(x: Seq) -> Seq:
    """Begin at the start, add one, stop at the end. Reads the first BOS, so no packing."""
    opening = firsts(x, full(x, BOS))
    start = named("count_start_num", index_select(x, opening + 1, default=NULL))
    end = named("count_end_num", index_select(x, opening + 2, default=NULL))
    is_end = named("count_is_end", x == end)
    return where(x == BOS, start, where(is_end, full(x, EOS), x + 1))


def _answer(inputs: list[int]) -> list[int]:
    if len(inputs) != 2 or inputs[0] > inputs[1]:
        raise InputError("Count takes a start and an end that is no smaller, such as: 3 7.")
    return list(range(inputs[0], inputs[1] + 1))


def _sample(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    size = length - _PROMPT_AND_MARKERS
    outputs = rng.integers(items - size + 1, size=(count, 1)) + np.arange(size)
    return frame(outputs[:, [0, -1]], outputs)


def _lengths(items: int) -> range:
    return range(_PROMPT_AND_MARKERS + 1, _PROMPT_AND_MARKERS + items + 1)


COUNT = Task("count", count_program, _answer, _sample, _lengths, example=(3, 7))
