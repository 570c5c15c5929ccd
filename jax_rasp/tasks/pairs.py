"""What a program writes on one input when an intermediate takes its values from another."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from jax_rasp.language.program import EOS, Program
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.regions import Regions, in_regions, one_of_each_row
from jax_rasp.tasks.task import Rows, lengths_of
from jax_rasp.tasks.tracing import Traced, trace_rows
from stats.errors import InputError

_CANDIDATES = 8  # for each pair that is wanted
_SHUFFLES = 8

Mask = Bool[np.ndarray, "pair seq"]
Numbers = Int[np.ndarray, " pair"]


class SequencePairs(NamedTuple):
    """Row numbers of sequences, and what the program does on each base."""

    base: Numbers
    source: Numbers
    wrong_source: Numbers
    """A third sequence, which reaches as far as the swap does."""
    reach: Mask
    """Every position from which both the base and the source have a token left to predict."""
    swapped: Mask
    expected: Int[np.ndarray, "pair seq"]
    changed: Mask
    """From the first swapped position on: the outputs where the program writes another token."""
    kept: Mask
    """Those where it writes the same."""


class Pairing(NamedTuple):
    """Which pairs are drawn, and where they are swapped."""

    regions: Regions
    aligned: bool = True
    """The prompts have one length, so that a position is the same output step in both."""
    beyond_source: bool = True
    """A changed token is scored only if the source would not write it there either."""
    single: bool = False
    """Only one position is swapped."""


def _candidates(
    rows: Rows, count: int, rng: np.random.Generator, aligned: bool
) -> tuple[Numbers, Numbers, Numbers]:
    lengths = lengths_of(rows)
    prompts = is_scored(rows).argmax(axis=1) if aligned else np.zeros(len(rows), dtype=np.intp)
    keys = prompts * (rows.shape[1] + 1) + lengths
    order = np.argsort(keys, kind="stable")

    def partners(numbers: Numbers, shortest: Numbers | int) -> Numbers:
        first = prompts[numbers] * (rows.shape[1] + 1)
        bounds = np.searchsorted(keys[order], [first + shortest, first + rows.shape[1] + 1])
        return order[rng.integers(*bounds)]

    base = rng.integers(len(rows), size=count)
    source = partners(base, 0)
    return base, source, partners(base, np.minimum(lengths[base], lengths[source]))


def writable(rows: Rows, expected: Rows, items: int) -> Mask:
    """The output positions where the program's value is a token, which a model could write."""
    return is_scored(rows) & ((expected == EOS) | np.isin(expected, range(items)))


def times_changed(
    program: Program, name: str, rows: Rows, regions: Regions, rng: np.random.Generator
) -> Int[np.ndarray, "batch seq"]:
    """How many of a few shuffles of the values of `name` change the program's output."""
    intact, marked = trace_rows(program, rows), in_regions(rows, regions)
    times = np.zeros(rows.shape, int)
    for _ in range(_SHUFFLES):
        values = intact.intermediates[name].copy()
        values[marked] = rng.permutation(values[marked])
        with suppress(InputError):  # a program may fail on values that never go together
            times += trace_rows(program, rows, {name: (marked, values)}).output != intact.output
    return times


def draw_pairs(
    program: Program,
    name: str,
    rows: Rows,
    intact: Traced,
    items: int,
    count: int,
    rng: np.random.Generator,
    pairing: Pairing,
) -> SequencePairs:
    """Up to `count` distinct pairs whose swap of `name` changes the output. `intact` is the
    program's trace on `rows`.

    Up to half are picked because the wrong source would give another output. Without them, a swap
    that merely destroys the variable could score as well as one that carries it over.
    """
    base, source, wrong = _candidates(rows, _CANDIDATES * count, rng, pairing.aligned)
    lengths, is_read = lengths_of(rows), in_regions(rows, pairing.regions)
    reach = np.arange(rows.shape[1]) < np.minimum(lengths[base], lengths[source])[:, None] - 1
    swapped = reach & is_read[base] & is_read[source]
    if pairing.single:
        swapped = one_of_each_row(swapped, rng)

    def output_after_swap(donor: Numbers) -> Rows:
        replaced = {name: (swapped, intact.intermediates[name][donor])}
        return trace_rows(program, rows[base], replaced).output

    expected = output_after_swap(source)
    rival = output_after_swap(wrong)
    counted = reach & (swapped.cumsum(axis=1) > 0) & writable(rows[base], expected, items)
    kept = counted & (expected == intact.output[base])
    changed = counted & ~kept
    if pairing.beyond_source:
        changed &= expected != intact.output[source]
    distinct = np.sort(np.unique(base * len(rows) + source, return_index=True)[1])
    usable = distinct[changed[distinct].any(axis=1)]
    telling = usable[(changed & (expected != rival))[usable].any(axis=1)][: count // 2]
    picked = np.concatenate([telling, usable[~np.isin(usable, telling)]])[:count]
    parts = (base, source, wrong, reach, swapped, expected, changed, kept)
    return SequencePairs(*(part[picked] for part in parts))
