"""Read a user's stimulus table. docs/own-stimuli.md lists what is accepted."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from llm_bridge.stimuli.cells import Cells, Rows, Unreadable, read_cells
from llm_bridge.stimuli.stimulus import Stimulus
from stats.errors import InputError

REQUIRED = ("concept", "instance", "form", "text")
MAX_ROWS = 100_000
MAX_TEXT = 50_000
MAX_LABEL = 200

TableSource: TypeAlias = (
    str | PathLike[str] | pd.DataFrame | Sequence[Stimulus] | Sequence[Mapping[str, Any]]
)


@dataclass(frozen=True)
class StimulusFile:
    stimuli: list[Stimulus]
    rows: list[int]
    """Each stimulus's row, as a spreadsheet numbers it. In JSON, records count from 1."""
    without_text: list[int]
    """Rows with labels but no text. They are missing cells of the design."""

    def repeated_cells(self) -> list[tuple[int, int]]:
        """Pairs of rows with the same concept, instance and form."""
        first: dict[tuple[str, str, str], int] = {}
        repeated = []
        for stimulus, row in zip(self.stimuli, self.rows, strict=True):
            if first.setdefault(stimulus.cell, row) != row:
                repeated.append((first[stimulus.cell], row))
        return repeated


def _names(cells: Cells) -> list[str]:
    return [cell.strip().casefold() if isinstance(cell, str) else "" for cell in cells]


def _is_header(cells: Cells) -> bool:
    # Half is enough, so that the message can name the columns that are missing.
    return len(set(REQUIRED) & set(_names(cells))) >= 2


def _columns(names: list[str]) -> dict[str, int]:
    if missing := [name for name in REQUIRED if name not in names]:
        raise InputError(
            f"it has no column {' or '.join(missing)}. Its columns are: "
            f"{', '.join(filter(None, names)):.200}."
        )
    used = [name for name in (*REQUIRED, "domain") if name in names]
    if twice := [name for name in used if names.count(name) > 1]:
        raise InputError(f"two columns are named {twice[0]}. Rename one.")
    return {name: names.index(name) for name in used}


def _value(cell: str | Unreadable, column: str, row: int) -> str:
    place = f"row {row}, column {column}"
    if isinstance(cell, Unreadable):
        raise InputError(f"{place} {cell.why}.")
    if re.search("[\0\ud800-\udfff]", cell):
        raise InputError(f"{place} holds a null or a broken character. Remove it.")
    text = cell.replace("\r\n", "\n").replace("\r", "\n")
    limit = MAX_TEXT if column == "text" else MAX_LABEL
    if len(text) > limit:
        raise InputError(f"{place} has {len(text):,} characters, and the limit is {limit:,}.")
    # A text goes to the model as it is. Labels that look the same should be the same.
    return text if column == "text" else " ".join(unicodedata.normalize("NFC", text).split())


def _collect(rows: Rows | None, ragged: bool) -> StimulusFile:
    if rows is None:
        raise InputError(f"no header row names the columns {', '.join(REQUIRED)}.")
    names = _names(next(rows)[1])
    columns, found = _columns(names), StimulusFile([], [], [])
    for row, cells in rows:
        spelled = _names(cells)
        if not any(spelled) or all(spelled[at : at + 1] == [name] for name, at in columns.items()):
            continue  # empty, or the header again where files were joined
        if not ragged and any(spelled[len(names) :]):
            raise InputError(
                f"row {row} has {len(cells)} cells, but the header has {len(names)}. "
                "Put a text that holds the separator in quotes."
            )
        values = {
            name: _value(cells[at] if at < len(cells) else "", name, row)
            for name, at in columns.items()
        }
        if not any(values.values()):
            continue
        if empty := [name for name in REQUIRED[:3] if not values[name]]:
            raise InputError(f"row {row}, column {empty[0]} is empty. Fill it, or delete the row.")
        if not values["text"].strip():
            found.without_text.append(row)
            continue
        found.stimuli.append(Stimulus(**values))
        found.rows.append(row)
        if len(found.rows) > MAX_ROWS:
            raise InputError(f"it has more than {MAX_ROWS:,} stimuli, the limit.")
    if not found.stimuli:
        raise InputError("it has a header but no texts.")
    return found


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


def read_stimulus_file(source: TableSource, *, unique: bool = True) -> StimulusFile:
    path = Path(source) if isinstance(source, str | PathLike) else None
    try:
        rows = read_cells(path, _is_header) if path else _rows_in_memory(source)
        # In a workbook, a note beside the table cannot be a piece of a split text.
        found = _collect(rows, ragged=path is not None and path.suffix.lower() == ".xlsx")
        if unique and (repeated := found.repeated_cells()):
            raise InputError(
                "rows {} and {} have the same concept, instance and form. ".format(*repeated[0])
                + "Delete one, or give it another instance."
            )
    except InputError as error:
        raise InputError(f"Cannot read {path or 'the table'}: {error}") from error
    return found


def read_stimuli(path: str | PathLike[str]) -> list[Stimulus]:
    """The rows of a CSV, TSV, JSON, JSON Lines or xlsx file, each with `.concept`, `.instance`,
    `.form`, `.text` and `.domain`. Rows without a text are left out."""
    return read_stimulus_file(path).stimuli
