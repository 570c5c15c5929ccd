"""The regions of a sequence, and those in which a program reads each of its intermediates."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from jax_rasp.language.program import Program
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.task import BOS, EOS, Rows
from jax_rasp.tasks.tracing import trace_rows
from stats.errors import InputError

INPUT, FIRST_OUTPUT, LATER_OUTPUT = "input", "first output", "later output"
REGIONS = ("first BOS", INPUT, "end of input", FIRST_OUTPUT, LATER_OUTPUT)
OUTPUT = (FIRST_OUTPUT, LATER_OUTPUT)
_TRIED_ROWS = 96

Regions = tuple[str, ...]
Mask = Bool[np.ndarray, "batch seq"]


def region_numbers(rows: Rows) -> Int[np.ndarray, "batch seq"]:
    """Each position's index in `REGIONS`. From the last EOS on, it is past their end.

    >>> region_numbers(np.array([[BOS, 3, 4, EOS, BOS, 3, 4, EOS]])).tolist()
    [[0, 1, 1, 2, 3, 4, 4, 5]]
    """
    is_bos = rows == BOS
    return 2 * is_bos.cumsum(axis=1) + (rows == EOS).cumsum(axis=1) - 1 - is_bos


def in_regions(rows: Rows, regions: Sequence[str]) -> Mask:
    return np.isin(region_numbers(rows), [REGIONS.index(region) for region in regions])


def marks_in(rows: Rows, regions: Sequence[str]) -> Mask:
    """As `in_regions`, but a sequence with no such position gets its first output position."""
    marked = in_regions(rows, regions)
    return marked | (in_regions(rows, [FIRST_OUTPUT]) & ~marked.any(axis=1, keepdims=True))


def place_name(regions: Regions) -> str:
    """
    >>> place_name((INPUT, *OUTPUT))
    'input + output'
    """
    return " + ".join(regions).replace(" + ".join(OUTPUT), "output")


def one_of_each_row(marked: Mask, rng: np.random.Generator) -> Mask:
    draws = rng.random(marked.shape) * marked
    return marked & (draws == draws.max(axis=1, keepdims=True))


def regions_read(program: Program, rows: Rows, rng: np.random.Generator) -> dict[str, Regions]:
    """For each intermediate, the regions in which shuffling its values changes some output."""
    rows = rng.permutation(rows)[:_TRIED_ROWS]
    intact = trace_rows(program, rows)

    def is_read(name: str, region: str) -> bool:
        marked, values = in_regions(rows, [region]), intact.intermediates[name].copy()
        values[marked] = rng.permutation(values[marked])
        if (values == intact.intermediates[name]).all():
            return False
        try:
            output = trace_rows(program, rows, {name: (marked, values)}).output
        except InputError:  # it failed on a value that it read
            return True
        return bool((output != intact.output)[is_scored(rows)].any())

    return {
        name: tuple(region for region in REGIONS if is_read(name, region))
        for name in intact.intermediates
    }
