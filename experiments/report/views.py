"""Sections as data: each names the tables that it needs, and is shown if a run has them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import pandas as pd
from matplotlib.figure import Figure

from experiments.report.page import NamedFigure, Opening, Section, Tables
from experiments.run_folder.files import where


class View(NamedTuple):
    needs: Sequence[str]
    """The tables that `table` and `figure` are called with."""
    title: str
    text: str
    table: Callable[..., pd.DataFrame] | None = None
    figure: Callable[..., Figure] | None = None
    """Its file is named after the function."""
    optional: Sequence[str] = ()
    """Further arguments, which are None where the run lacks them."""
    each: str = ""
    """A column, for a section on each of its values."""
    in_paper: str = ""
    folded: bool = False

    def fits(self, tables: Tables) -> bool:
        return all(name in tables for name in self.needs)

    def arguments(self, tables: Tables) -> list[pd.DataFrame | None]:
        return [tables.get(name) for name in (*self.needs, *self.optional)]

    def drawn(self, tables: Tables, suffix: str) -> NamedFigure | None:
        if self.figure is None:
            return None
        return self.figure.__name__ + suffix, partial(self.figure, *self.arguments(tables))


def only(tables: Tables, column: str, value: str) -> Tables:
    """One model's or task's share of the tables that a folder gathers."""
    shares = {
        name: where(rows, **{column: value}) for name, rows in tables.items() if column in rows
    }
    return {name: rows for name, rows in shares.items() if len(rows)}


def by_model(tables: Tables) -> dict[str, Tables]:
    """A sweep gathers several runs of `ask`, which it tells apart by `model`."""
    return {model: only(tables, "model", model) for model in tables["examples"]["model"].unique()}


def sections_of(
    views: Iterable[View], tables: Tables, suffix: str = "", *, cite: bool = False
) -> Iterator[Section]:
    """`suffix` ends each title and figure's name. With `cite`, texts point to the paper."""
    for view in views:
        if not view.fits(tables):
            continue
        shares = [(tables, suffix, suffix)]
        if view.each:
            values = tables[view.needs[0]][view.each].unique()
            shares = [
                (only(tables, view.each, value), f": {value}", f"_{value}") for value in values
            ]
        text = view.text
        if cite and view.in_paper:
            text += f" Compare the paper's {view.in_paper}."
        for share, in_title, in_name in shares:
            table = view.table(*view.arguments(share)) if view.table else None
            if table is None or len(table):
                figure = view.drawn(share, in_name)
                yield Section(view.title + in_title, text, table, figure, view.folded)
                text = ""  # once is enough


def opening_with(
    answer: Sequence[str],
    facts: Mapping[str, str],
    leads: Iterable[View],
    tables: Tables,
    suffix: str = "",
) -> Opening:
    """With the figure of the first of the `leads` that the run has the tables for."""
    for view in leads:
        if view.fits(tables):
            return Opening(answer, facts, view.drawn(tables, suffix), view.text)
    return Opening(answer, facts)
