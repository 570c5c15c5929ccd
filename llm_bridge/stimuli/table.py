"""A user's table, from a file or from memory, as rows of named cells."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from os import PathLike
from pathlib import Path
from statistics import mode
from typing import Any, TypeAlias

import pandas as pd

from llm_bridge.stimuli.cells import Cells, Nested, RowName, Rows, Unreadable
from llm_bridge.stimuli.cut_texts import CutTexts
from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.stimuli.table_file import TableFile
from llm_bridge.stimuli.tidy import KEEPS, Tidying, plain_characters
from stats.errors import InputError, require_choice

MAX_TEXT = 50_000
MAX_LABEL = 200

_MOST_LISTED = 40
_RENAME = "--column NAME=HEADER reads a column under another header."

TableSource: TypeAlias = (
    str | PathLike[str] | pd.DataFrame | Sequence[Stimulus] | Sequence[Mapping[str, Any]]
)
Record = dict[str, str | Unreadable]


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
    return plain_characters(header).strip().casefold() if isinstance(header, str) else ""


def comma_list(given: str | Sequence[str] | None) -> list[str]:
    """Names from a list, a comma list, or a list of comma lists."""
    texts = [given] if isinstance(given, str) else given or []
    names = [column_name(name) for text in texts for name in str(text).split(",")]
    return list(dict.fromkeys(filter(None, names)))


def kept_kinds(keep: str | Sequence[str] | None) -> list[str]:
    kinds = comma_list(keep)
    for kind in kinds:
        require_choice("choice for --keep", kind, KEEPS)
    return kinds


def given_headers(columns: Mapping[str, str] | None, known: Sequence[str]) -> dict[str, str]:
    """The headers that a user gave for some of the `known` columns, spelled as a table's are."""
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping):
        raise InputError(f"columns is a dictionary from names to headers, not {columns!r}.")
    given = {column_name(str(name)): column_name(str(header)) for name, header in columns.items()}
    for name, header in given.items():
        require_choice("name for --column", name, known)
        if not header:
            raise InputError(f"--column {name}= lacks its header. Write {name}=HEADER.")
    return given


def all_headers(
    required: Sequence[str], optional: Sequence[str], given: Mapping[str, str]
) -> dict[str, str]:
    """The header of each column. An optional one that was given another meaning loses its own."""
    usual = [*required, *(name for name in optional if name not in given.values())]
    return {name: name for name in usual} | dict(given)


def _names(cells: Cells) -> list[str]:
    return [column_name(cell) for cell in cells]


def _listed(names: Sequence[str]) -> str:
    named = [name if len(name) <= 80 else f"{name:.80}…" for name in names if name]
    more = len(named) - _MOST_LISTED
    return ", ".join(named[:_MOST_LISTED]) + (f", and {more:,} more" if more > 0 else "")


def _cell_in_memory(value: Any) -> str | Unreadable:
    if not pd.api.types.is_scalar(value):
        return Nested(value=value)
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
    # As a Python float, 0.1 in float32 has seventeen digits.
    source = source.apply(lambda x: x.astype(str).where(x.notna()) if x.dtype == "float32" else x)
    yield -1, [str(name) for name in source.columns]
    for number, values in enumerate(source.itertuples(index=False, name=None)):
        yield number, [_cell_in_memory(value) for value in values]


def _rows_in_file(file: TableFile, required: Sequence[str], others: Sequence[str]) -> Rows:
    # Two names are enough, so that the message can name the columns that are missing.
    enough = min(2, len(required))
    rows = file.rows(lambda cells: len({*required, *others} & set(_names(cells))) >= enough)
    if rows is not None:
        return rows
    problem = f"no header row names the columns {', '.join(required)}."
    top = [_names(cells) for cells in file.first_rows()]
    if partly := [names for names in top if not set(required).isdisjoint(names)]:
        raise InputError(f"{problem} Its header has: {_listed(partly[0])}. {_RENAME}")
    # A title has far fewer cells than the rows below it.
    widths = [sum(map(bool, names)) for names in top]
    if max(widths, default=0) < 2:
        raise InputError(f"{problem} Add such a header above the rows.")
    first = next(
        names for names, width in zip(top, widths, strict=True) if width >= max(2, mode(widths) - 1)
    )
    raise InputError(
        f"{problem} Its first row has: {_listed(first)}. If that is no header, add a header row "
        f"above it. Otherwise, {_RENAME}"
    )


class Table:
    """Make and read one inside `reading`."""

    def __init__(
        self,
        source: TableSource,
        expected: Sequence[str],
        *,
        alternatives: Sequence[str] = (),
        encoding: str | None = None,
    ) -> None:
        """A file's header is the first row with two of the `expected` names or `alternatives`."""
        self._path = path_of(source)
        self.remarks: list[str] = []
        """How the table was read and tidied."""
        self._delimiter = None
        if self._path:
            file = TableFile(self._path, encoding)
            self._rows = _rows_in_file(file, expected, alternatives)
            self.remarks, self._delimiter = file.notes, file.delimiter
        elif encoding is None:
            self._rows = _rows_in_memory(source)
        else:
            raise InputError("only a file has an encoding. Leave that out.")
        self.names = _names(next(self._rows)[1])
        """Of the columns, trimmed and in lower case."""

    @property
    def notes(self) -> list[str]:
        """The remarks, under the table's name."""
        return [f"{self._path or 'The table'}: {note}" for note in self.remarks]

    def first_records(self, count: int) -> list[Record]:
        """Of the rows that are not empty. They are still read afterwards."""
        filled = (row for row in self._rows if any(str(cell).strip() for cell in row[1]))
        first = list(islice(filled, count))
        self._rows = chain(first, self._rows)
        return [dict(zip(self.names, cells, strict=False)) for _, cells in first]

    def _used(self, required: Sequence[str], optional: Sequence[str]) -> list[str]:
        if missing := [name for name in required if name not in self.names]:
            raise InputError(
                f"it has no column {' or '.join(missing)}. "
                f"Its columns are: {_listed(self.names)}. {_RENAME}"
            )
        used = [name for name in (*required, *optional) if name in self.names]
        if twice := [name for name in used if self.names.count(name) > 1]:
            raise InputError(f"two columns are named {twice[0]}. Rename one.")
        return used

    def _records(
        self, required: Sequence[str], used: Sequence[str], text: str, answers: Collection[str]
    ) -> Iterator[tuple[int, Record]]:
        places = {name: self.names.index(name) for name in self.names if name}
        named = [[name] for name in self.names]
        cuts = CutTexts(self.names, text, answers, self._delimiter or "")
        for row, cells in self._rows:
            spelled = [column_name(cell) for cell in cells if len(str(cell)) <= MAX_LABEL]
            if set(required) <= set(spelled) and _names(cells)[places[text] :][:1] in named:
                if all(_names(cells)[places[name] :][:1] == [name] for name in used):
                    continue  # the header again, where files were joined
                raise InputError(f"row {row} is a second header, with other columns. Keep one.")
            has_lists = any(isinstance(cell, Nested) for cell in cells)
            if len(spelled) == len(cells) and not (any(spelled) or has_lists):
                continue
            if self._delimiter:
                cuts.check(row, cells)
            record = {name: cells[at] if at < len(cells) else "" for name, at in places.items()}
            if any(str(record[name]).strip() for name in used):
                yield row, record
        cuts.finish()

    def read(
        self,
        headers: Mapping[str, str],
        required: Sequence[str],
        cells_of: Callable[[Record, Any], dict[str, str]],
        *,
        others: Sequence[str] = (),
        keep: Collection[str],
        limit: tuple[int, str],
        examples_in: Callable[[Record, int], Iterable[tuple[RowName, Record]]] | None = None,
    ) -> pd.DataFrame:
        """The tidied cells that `cells_of` takes from each row, under their headers.

        `headers` has those of the text, any answer and foil, and the labels. A row that is empty
        in all of them and in `others` is left out. Rows are numbered as a spreadsheet does it, in
        JSON from 1, and in memory from 0. `limit` has the most rows, and what a message calls them.
        `examples_in` splits a row into several, which then take its place.
        """
        text, answers = headers["text"], [headers[at] for at in ("answer", "foil") if at in headers]
        used = self._used(required, [*headers.values(), *others])
        rows: dict[RowName, dict[str, str]] = {}
        for row, record in self._records(required, used, text, answers):
            for name, example in examples_in(record, row) if examples_in else [(row, record)]:
                rows[name] = cells_of(example, name)
            if len(rows) > limit[0]:
                raise InputError("it has more than {:,} {}, the limit.".format(*limit))
        if not rows:
            raise InputError("it has a header but no texts.")
        cells = pd.DataFrame(list(rows.values()), list(rows), dtype=object).fillna("")
        # A column may serve twice, and what the model reads must keep its case.
        labels = [at for at in headers.values() if at in cells and at not in (text, *answers)]
        answers = [at for at in answers if at in cells]
        rest = [at for at in cells if at not in (text, *labels, *answers)]
        tidying = Tidying(cells, keep)
        tidying.tidy_labels(labels)
        tidying.tidy_texts(text, answers, rest, in_memory=self._path is None)
        self.remarks += tidying.notes
        return cells


def require_filled(cells: pd.Series) -> None:
    """`cells` are a column of `Table.read`."""
    if (empty := cells == "").any():
        place = f"row {empty.idxmax()}, column {cells.name}"
        raise InputError(f"{place} is empty. Fill it, or delete the row.")


def text_cell(record: Record, column: str, row: RowName, limit: int = MAX_TEXT) -> str:
    """A cell as it was written, but for its line ends."""
    place, cell = f"row {row}, column {column}", record.get(column, "")
    if isinstance(cell, Unreadable):
        raise InputError(f"{place} {cell.why}.")
    if "\0" in cell or (not cell.isascii() and re.search("[\ud800-\udfff]", cell)):
        raise InputError(f"{place} holds a null or a broken character. Remove it.")
    text = re.sub("\r\n?", "\n", cell) if "\r" in cell else cell
    if len(text) > limit:
        raise InputError(f"{place} has {len(text):,} characters, and the limit is {limit:,}.")
    return text
