"""What depends on what in a program, and on which new rows two programs would differ. Both are
found by giving a row one cell or one value of another."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import pandas as pd

from experiments.ask.program.running import Traced, shown
from experiments.ask.program.verdicts import ANSWER, COLUMN, VARIABLE
from experiments.tables.columns import Row
from experiments.tables.rivals import are_one
from experiments.tables.splits.links import codes_of
from stats.errors import InputError

_SAMPLES = 200


class Edge(NamedTuple):
    source_kind: str
    source: str
    target_kind: str
    target: str


def _moved(traced: Traced, base: int, row: Row, held: Mapping[str, Any]) -> list[tuple[str, str]]:
    """What the program computes differently than for the base, while each variable is held."""
    moved = []

    def hold(name: str, computed: Any) -> Any:
        if str(computed) != traced.labels[name][base]:
            moved.append((VARIABLE, name))
        return held[name]

    with suppress(InputError):  # such a row need not make sense
        answer = traced.program.run(row, {name: partial(hold, name) for name in held}).answer
        moved += [(ANSWER, ANSWER)] * (answer != traced.answers[base])
    return moved


def _edges(traced: Traced, base: int, other: int) -> Iterator[Edge]:
    row, values = traced.rows[base], traced.runs[base].named.values
    for header in row:
        changed = row.with_cell_of(traced.rows[other], header)
        yield from (Edge(COLUMN, header, *at) for at in _moved(traced, base, changed, values))
    for name, value in traced.runs[other].named.values.items():
        moved = _moved(traced, base, row, values | {name: value})
        yield from (Edge(VARIABLE, name, *at) for at in moved)


def direct_edges(traced: Traced) -> list[Edge]:
    return sorted({edge for both in traced.samples(_SAMPLES) for edge in _edges(traced, *both)})


def downstream(edges: list[Edge], name: str) -> set[str]:
    """A variable, and those that are computed from it."""
    found, inner = {name}, [at for at in edges if at.source_kind == at.target_kind == VARIABLE]
    while more := {edge.target for edge in inner if edge.source in found} - found:
        found |= more
    return found


def columns_behind(edges: list[Edge], name: str) -> set[str]:
    """Those that a variable is computed from, directly or through others."""
    reads = (at for at in edges if (at.source_kind, at.target_kind) == (COLUMN, VARIABLE))
    return {edge.source for edge in reads if name in downstream(edges, edge.target)}


def _telling_row(ours: Traced, theirs: Traced) -> str | None:
    for (base, other), header in product(ours.samples(_SAMPLES), ours.rows[0]):
        row = ours.rows[base].with_cell_of(ours.rows[other], header)
        with suppress(InputError):
            first, second = (traced.program.run(row).answer for traced in (ours, theirs))
            if first.isdisjoint(second):
                return (
                    f"add rows like row {row.name} but with {header} = {row[header]!r:.60}, where "
                    f"one gives {shown(first)!r:.60} and the other {shown(second)!r:.60}"
                )
    return None


def rows_to_add(ours: Traced, theirs: Traced) -> str:
    """For two programs that the table does not tell apart."""
    if advice := _telling_row(ours, theirs):
        return advice
    for own, other in product(ours.labels, theirs.labels):
        first, second = (codes_of(pd.Series(at)) for at in (ours.labels[own], theirs.labels[other]))
        if own not in theirs.labels and are_one(first, second):
            return f"add rows that agree in one of {own} and {other} and differ in the other"
    return "add rows with another question, whose answer depends on a variable that only one has"
