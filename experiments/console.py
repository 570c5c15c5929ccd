"""Progress and notes on stderr; a command's result on stdout."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from rich import progress as bars
from rich.console import Console


@dataclass(frozen=True)
class Outcome:
    """What a command has to say when it ends."""

    tables: dict[str, pd.DataFrame]
    paths: dict[str, Path] = field(default_factory=dict)
    status: int = 0
    """The exit status: 1 when some of the work failed."""
    answer: Sequence[str] = ()
    """The sentences that the report opens with."""
    printed: dict[str, pd.DataFrame] | None = None
    """What the terminal shows, where that is less than the `tables` that --json gives."""


_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)
_bar: ContextVar[bars.Progress | None] = ContextVar("bar", default=None)


def _stderr() -> Console:
    if bar := _bar.get():  # it prints above the bar
        return bar.console
    return Console(stderr=True, markup=False, highlight=False, emoji=False, quiet=_is_quiet.get())


@contextmanager
def quietly() -> Iterator[None]:
    """No notes or bars, for a study that is only one of very many."""
    previous = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(previous)


def note(message: str) -> None:
    _stderr().print(message, soft_wrap=True)


def announce(stage: str) -> None:
    """Beside the bar of `whole_study` if that is shown, and otherwise on a line of its own."""
    if bar := _bar.get():
        bar.update(bar.task_ids[0], description=stage)
    else:
        note(stage)


@contextmanager
def whole_study(total: float) -> Iterator[Callable[[float], None]]:
    """On a terminal, one bar for many stages. Yields `advance(cost)`."""
    with ExitStack() as undo:
        bar = bars.Progress(
            bars.BarColumn(bar_width=20),
            bars.TimeRemainingColumn(compact=True),
            bars.TextColumn("left  {task.description}", markup=False),
            console=_stderr(),
            refresh_per_second=2,
            speed_estimate_period=math.inf,
            transient=True,
        )
        advance = partial(bar.advance, bar.add_task("", total=total))
        advance(0)  # the speed is measured from here
        if bar.console.is_terminal:
            undo.callback(_bar.reset, _bar.set(undo.enter_context(bar)))
        yield advance


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(count=1, status="")`."""
    with bars.Progress(
        bars.TextColumn("  {task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.MofNCompleteColumn(),
        bars.TimeRemainingColumn(elapsed_when_finished=True),
        bars.TextColumn("{task.fields[status]}", markup=False),
        console=_stderr(),
        refresh_per_second=2,
    ) as bar:
        task = bar.add_task(label, total=total, completed=done, status="")
        yield lambda count=1, status="": bar.update(task, advance=count, status=status)


def as_text(table: pd.DataFrame) -> pd.DataFrame:
    """Every cell as it is shown, on the console and in the report."""

    def cell(value: object) -> str:
        if pd.isna(value):
            return "–"
        if isinstance(value, bool | np.bool_):
            return "yes" if value else "no"
        return f"{value:z.3f}" if isinstance(value, float) else str(value)

    return table.astype(object).map(cell)


def with_interval(table: pd.DataFrame, value: str = "value") -> list[str]:
    """A column as "estimate [low, high]", or the estimate alone where it has no interval."""
    cells = as_text(table[[value, "low", "high"]]).to_numpy()
    return [
        estimate if low == "–" else f"{estimate} [{low}, {high}]" for estimate, low, high in cells
    ]


def show(outcome: Outcome, *, as_json: bool) -> None:
    if as_json:
        tables = {
            title: json.loads(table.to_json(orient="records"))
            for title, table in outcome.tables.items()
        }
        paths = {name: str(path) for name, path in outcome.paths.items()}
        print(json.dumps({"tables": tables, **paths, "answer": list(outcome.answer)}))
        return
    printed = outcome.tables if outcome.printed is None else outcome.printed
    for title, table in printed.items():
        rows = [list(map(str, table.columns)), *as_text(table).to_numpy().tolist()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        print(title, *lines, "", sep="\n")
    if outcome.answer:
        print(*outcome.answer, "", sep="\n")
    for name, path in outcome.paths.items():
        print(f"{name.capitalize()}: {path}")
