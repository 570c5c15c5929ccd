"""Copy, sort, count and dedup: each task's program, its answer in Python, and its sampler."""

import numpy as np

from jax_rasp.language.core import equals, full, gt, indices, kqv
from jax_rasp.language.library import cumsum, firsts, index_select, induct_kqv, mask, where
from jax_rasp.language.program import BOS, EOS, NULL, named
from jax_rasp.sequences import Seq
from jax_rasp.tasks.task import MARKERS, Rows, Task, distinct_items, frame
from stats.errors import InputError

_COUNT_PROMPT_AND_MARKERS = MARKERS + 2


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


def _distinct_lengths(items: int) -> range:
    return range(MARKERS + 2, MARKERS + 2 * items + 1, 2)


COPY = Task(
    "copy", copy_program, _without_repeats, _sample_copy, _distinct_lengths, example=(8, 3, 5, 2)
)
SORT = Task(
    "sort",
    sort_program,
    lambda inputs: sorted(_without_repeats(inputs)),
    _sample_sort,
    _distinct_lengths,
    example=(8, 3, 5, 2),
)


def count_program(x: Seq) -> Seq:
    """Begin at the start, add one, stop at the end. Reads the first BOS, so no packing."""
    opening = firsts(x, full(x, BOS))
    start = named("count_start_num", index_select(x, opening + 1, default=NULL))
    end = named("count_end_num", index_select(x, opening + 2, default=NULL))
    is_end = named("count_is_end", x == end)
    return where(x == BOS, start, where(is_end, full(x, EOS), x + 1))


def _count(inputs: list[int]) -> list[int]:
    if len(inputs) != 2 or inputs[0] > inputs[1]:
        raise InputError("Count takes a start and an end that is no smaller, such as: 3 7.")
    return list(range(inputs[0], inputs[1] + 1))


def _sample_count(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    size = length - _COUNT_PROMPT_AND_MARKERS
    outputs = rng.integers(items - size + 1, size=(count, 1)) + np.arange(size)
    return frame(outputs[:, [0, -1]], outputs)


def _count_lengths(items: int) -> range:
    return range(_COUNT_PROMPT_AND_MARKERS + 1, _COUNT_PROMPT_AND_MARKERS + items + 1)


COUNT = Task("count", count_program, _count, _sample_count, _count_lengths, example=(3, 7))


def dedup_program(x: Seq) -> Seq:
    """Rank tokens by first appearance (BOS is 1), and write the one ranked after this one."""
    first_seen = firsts(x, x)
    is_new = first_seen == indices(x)
    rank = named("dedup_rank", cumsum(is_new))
    target = named("dedup_target_rank", index_select(rank, first_seen) + 1)
    return kqv(mask(rank, is_new, NULL), target, x, equals, default=EOS)


def _sample_repeats(rng: np.random.Generator, count: int, size: int, kept: int, items: int) -> Rows:
    """Inputs of `size` items, exactly `kept` of them different."""
    slots = np.hstack(
        [np.tile(np.arange(kept), (count, 1)), rng.integers(kept, size=(count, size - kept))]
    )
    slots = rng.permuted(slots, axis=1)
    inputs = np.take_along_axis(distinct_items(rng, count, kept, items), slots, axis=1)
    first_seen = (slots[:, None, :] == np.arange(kept)[:, None]).argmax(axis=-1)
    return frame(inputs, np.take_along_axis(inputs, np.sort(first_seen), axis=1))


def _sample_dedup(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    """The output's size is uniform over what the length allows; the input takes the rest."""
    kept_by_row = rng.integers(min((length - MARKERS) // 2, items), size=count) + 1
    rows = np.empty((count, length), dtype=np.int32)
    for kept, group_size in zip(*np.unique(kept_by_row, return_counts=True), strict=True):
        size = length - MARKERS - kept
        rows[kept_by_row == kept] = _sample_repeats(rng, group_size, size, kept, items)
    return rows


DEDUP = Task(
    "dedup",
    dedup_program,
    lambda inputs: list(dict.fromkeys(inputs)),
    _sample_dedup,
    lambda items: range(MARKERS + 2, 2**31),  # repeats allow any length
    example=(4, 9, 4, 2, 9),
)
