"""Copy and sort: the two tasks that rearrange items without repeats."""

import numpy as np

from jax_rasp.rasp import gt, induct_kqv, kqv, named
from jax_rasp.sequences import Seq
from jax_rasp.tasks.task import EOS, MARKERS, NULL, Rows, Task, distinct_items, frame
from stats.errors import InputError


def copy_program(x: Seq) -> Seq:
    """Write whatever followed the current token when it first appeared."""
    return named("induct", induct_kqv(x, x, x, 1, default=NULL))


def sort_program(x: Seq) -> Seq:
    """Write the smallest token that is greater than the current one."""
    return named("sort", kqv(x, x, x, gt, default=EOS, reduction="min"))


def _without_repeats(inputs: list[int]) -> list[int]:
    repeated = [item for position, item in enumerate(inputs) if item in inputs[:position]]
    if repeated:
        raise InputError(f"This task takes no repeats, but {repeated[0]} appears more than once.")
    return list(inputs)


def _sample_copy(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    inputs = distinct_items(rng, count, (length - MARKERS) // 2, items)
    return frame(inputs, inputs)


def _sample_sort(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    inputs = distinct_items(rng, count, (length - MARKERS) // 2, items)
    return frame(inputs, np.sort(inputs))


def _lengths(items: int) -> range:
    return range(MARKERS + 2, MARKERS + 2 * items + 1, 2)


COPY = Task("copy", copy_program, _without_repeats, _sample_copy, _lengths, example=(8, 3, 5, 2))
SORT = Task(
    "sort",
    sort_program,
    lambda inputs: sorted(_without_repeats(inputs)),
    _sample_sort,
    _lengths,
    example=(8, 3, 5, 2),
)
