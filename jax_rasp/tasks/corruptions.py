"""Sequences with one wrong token. Programs that agree on the task part ways on these."""

import numpy as np

from jax_rasp.language.program import Program
from jax_rasp.tasks.pairs import SequencePairs, writable
from jax_rasp.tasks.regions import in_regions, one_of_each_row
from jax_rasp.tasks.task import Rows, lengths_of
from jax_rasp.tasks.tracing import trace_rows


def corrupt(
    program: Program, rows: Rows, region: str, items: int, count: int, rng: np.random.Generator
) -> tuple[Rows, SequencePairs] | None:
    """Up to `count` sequences, each with a token of `region` replaced by another that occurs there.

    Each is paired with itself, and `kept` marks the outputs from the wrong token on.
    """
    pool = rows[in_regions(rows, [region])]
    if not len(pool):
        return None
    drawn = rows[rng.integers(len(rows), size=count)]
    others = rng.choice(pool, size=drawn.shape)
    wrong = one_of_each_row(in_regions(drawn, [region]) & (others != drawn), rng)
    corrupted = np.where(wrong, others, drawn)
    expected = trace_rows(program, corrupted).output
    counted = writable(corrupted, expected, items) & (wrong.cumsum(axis=1) > 0)
    numbers = np.flatnonzero(counted.any(axis=1))
    if not len(numbers):
        return None
    whole = (np.arange(rows.shape[1]) < lengths_of(corrupted)[:, None] - 1)[numbers]
    return corrupted, SequencePairs(
        base=numbers,
        source=numbers,
        wrong_source=numbers,
        reach=whole,
        swapped=whole,
        expected=expected[numbers],
        changed=np.zeros_like(whole),
        kept=counted[numbers],
    )
