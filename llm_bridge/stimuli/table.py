"""A user's table, from a file or from memory, as rows of named cells."""

import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from llm_bridge.stimuli.cells import Cells, Rows, Unreadable, read_cells
from llm_bridge.stimuli.stimulus import Stimulus
from stats.errors import InputError

MAX_TEXT = 50_000
MAX_LABEL = 200

TableSource: TypeAlias = (
    str | PathLike[str] | pd.DataFrame | Sequence[Stimulus] | Sequence[Mapping[str, Any]]
)
Record = dict[str, str | Unreadable]


@dataclass(frozen=True)
class Table:
    names: list[str]
    """Of the columns, trimmed and in lower case."""
    records: Iterator[tuple[int, Record]]
    """Each with its row: as a spreadsheet numbers it, in JSON from 1, and in memory from 0."""


def path_of(source: TableSource) -> Path | None:
    return Path(source) if isinstance(source, str | PathLike) else None


@contextmanager
def reading(source: TableSource) -> Iterator[None]:
    """An error inside names the table."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Cannot read {path_of(source) or 'the table'}: {error}") from error


def column_name(header: str | Unreadable) -> str:
    return header.strip().casefold() if isinstance(header, str) else ""


def _names(cells: Cells) -> list[str]:
    return [column_name(cell) for cell in cells]


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(filter(None, names)):.200}"


def _cell_in_memory(value: Any) -> str | Unreadable:
    if not pd.api.types.is_scalar(value):
        return Unreadable("holds a list or an object, where text belongs")
    return "" if pd.isna(value) else str(value)


def _rows_in_memory(source: Any) -> Rows:
    """Rows count from 0, as Python does."""
    if not isinstance(source, pd.DataFrame):
        is_list = isinstance(source, Sequence)
        if not is_list or not all(isinstance(row, Stimulus | Mapping) for row in source):
            raise InputError(
                "give a file's path, a DataFrame, or a list of rows with named fields."
            )
        rows = [vars(row) if isinstance(row, Stimulus) else dict(row) for row in source]
        source = pd.DataFrame(rows, dtype=object)
    yield -1, [str(name) for name in source.columns]
    for number, values in enumerate(source.itertuples(index=False, name=None)):
        yield number, [_cell_in_memory(value) for value in values]


def _rows_in_file(path: Path, required: Sequence[str]) -> Rows:
    # Two names are enough, so that the message can name the columns that are missing.
    rows = read_cells(path, lambda cells: len(set(required) & set(_names(cells))) >= 2)
    if rows is not None:
        return rows
    problem = f"no header row names the columns {', '.join(required)}."
    try:
        first = read_cells(path, lambda cells: sum(map(bool, _names(cells))) >= 2)
        seen = f" Its first row has: {_listed(_names(next(first)[1]))}." if first else ""
    except InputError:  # it is no table at all
        seen = ""
    raise InputError(problem + seen)


def _records(
    rows: Rows, names: list[str], used: Collection[str], ragged: bool
) -> Iterator[tuple[int, Record]]:
    places = {name: names.index(name) for name in names if name}
    for row, cells in rows:
        spelled = _names(cells)
        if not any(spelled) or all(spelled[places[name] :][:1] == [name] for name in used):
            continue  # empty, or the header again where files were joined
        if not ragged and any(spelled[len(names) :]):
            raise InputError(
                f"row {row} has {len(cells)} cells, but the header has {len(names)}. "
                "Put a text that holds the separator in quotes."
            )
        record = {name: cells[at] if at < len(cells) else "" for name, at in places.items()}
        if any(str(record[name]).strip() for name in used):
            yield row, record


def open_table(source: TableSource, required: Sequence[str], optional: Sequence[str]) -> Table:
    """Rows that are empty in all of these columns are left out. Use it inside `reading`."""
    path = path_of(source)
    rows = _rows_in_file(path, required) if path else _rows_in_memory(source)
    names = _names(next(rows)[1])
    if missing := [name for name in required if name not in names]:
        raise InputError(
            f"it has no column {' or '.join(missing)}. Its columns are: {_listed(names)}."
        )
    used = [name for name in (*required, *optional) if name in names]
    if twice := [name for name in used if names.count(name) > 1]:
        raise InputError(f"two columns are named {twice[0]}. Rename one.")
    # In a workbook, a note beside the table cannot be a piece of a split text.
    ragged = path is not None and path.suffix.lower() == ".xlsx"
    return Table(names, _records(rows, names, used, ragged))


def text_cell(record: Record, column: str, row: int, limit: int = MAX_TEXT) -> str:
    """A cell as it was written, but for its line ends."""
    place, cell = f"row {row}, column {column}", record.get(column, "")
    if isinstance(cell, Unreadable):
        raise InputError(f"{place} {cell.why}.")
    if re.search("[\0\ud800-\udfff]", cell):
        raise InputError(f"{place} holds a null or a broken character. Remove it.")
    text = cell.replace("\r\n", "\n").replace("\r", "\n")
    if len(text) > limit:
        raise InputError(f"{place} has {len(text):,} characters, and the limit is {limit:,}.")
    return text


def label_cell(record: Record, column: str, row: int) -> str:
    """Labels that look the same should be the same."""
    return " ".join(unicodedata.normalize("NFC", text_cell(record, column, row, MAX_LABEL)).split())
