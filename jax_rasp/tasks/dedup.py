"""Dedup: keep the first occurrence of each item."""

import numpy as np

from jax_rasp.rasp import cumsum, equals, firsts, index_select, indices, kqv, mask, named
from jax_rasp.sequences import Seq
from jax_rasp.tasks.task import EOS, MARKERS, NULL, Rows, Task, distinct_items, frame


def dedup_program(x: Seq) -> Seq:
    """Rank tokens by first appearance (BOS is 1), and write the one ranked after this one."""
    first_seen = firsts(x, x)
    is_new = first_seen == indices(x)
    rank = named("dedup_rank", cumsum(is_new))
    target = named("dedup_target_rank", index_select(rank, first_seen) + 1)
    return kqv(mask(rank, is_new, NULL), target, x, equals, default=EOS)


def _sample_group(rng: np.random.Generator, count: int, size: int, kept: int, items: int) -> Rows:
    """Inputs of `size` items, exactly `kept` of them different."""
    slots = np.hstack(
        [np.tile(np.arange(kept), (count, 1)), rng.integers(kept, size=(count, size - kept))]
    )
    slots = rng.permuted(slots, axis=1)
    inputs = np.take_along_axis(distinct_items(rng, count, kept, items), slots, axis=1)
    first_seen = (slots[:, None, :] == np.arange(kept)[:, None]).argmax(axis=-1)
    return frame(inputs, np.take_along_axis(inputs, np.sort(first_seen), axis=1))


def _sample(rng: np.random.Generator, count: int, length: int, items: int) -> Rows:
    """The output's size is uniform over what the length allows; the input takes the rest."""
    kept_by_row = rng.integers(min((length - MARKERS) // 2, items), size=count) + 1
    rows = np.empty((count, length), dtype=np.int32)
    for kept, group_size in zip(*np.unique(kept_by_row, return_counts=True), strict=True):
        size = length - MARKERS - kept
        rows[kept_by_row == kept] = _sample_group(rng, group_size, size, kept, items)
    return rows


DEDUP = Task(
    "dedup",
    dedup_program,
    lambda inputs: list(dict.fromkeys(inputs)),
    _sample,
    lambda items: range(MARKERS + 2, 2**31),  # repeats allow any length
    example=(4, 9, 4, 2, 9),
)
