"""The cells of a table file, as text: delimited text, JSON, JSON Lines or an Excel workbook."""

import csv
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from llm_bridge.stimuli.decoding import decode
from stats.errors import InputError, require_choice

MAX_BYTES = 128 * 2**20
_TITLE_ROWS = 50
_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_EXCEL = ".xlsx"


@dataclass(frozen=True)
class Unreadable:
    """A cell whose meaning is unclear. It is an error only in a column that is used."""

    why: str


Cells = list[str | Unreadable]
Rows = Iterator[tuple[int, Cells]]  # with the number that the user's program shows
IsHeader = Callable[[Cells], bool]


def _from_header(rows: Rows, is_header: IsHeader) -> Rows | None:
    """The rows from the header on, if there is one near the top."""
    for number, cells in islice(rows, _TITLE_ROWS):
        if is_header(cells):
            return chain([(number, cells)], rows)
    return None


def _parsed(text: str, first: int, *, delimiter: str, padded: bool) -> Rows:
    number = first - 1
    before = csv.field_size_limit(MAX_BYTES)
    try:
        lines = islice(io.StringIO(text, newline=None), first - 1, None)
        reader = csv.reader(lines, strict=True, delimiter=delimiter, skipinitialspace=padded)
        for number, cells in enumerate(reader, first):
            yield number, list(cells)
    except csv.Error as error:
        raise InputError(
            f"row {number + 1} has a stray or unclosed quote. Put a cell that holds quotes in "
            "quotes, and double those inside it."
        ) from error
    finally:
        csv.field_size_limit(before)


def _delimited(text: str, is_header: IsHeader) -> Rows | None:
    for number, line in enumerate(islice(io.StringIO(text, newline=None), _TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            if is_header([cell.strip('" \n') for cell in line.split(delimiter)]):
                # Leading spaces belong to a text, unless the header shows them to be padding.
                padded = f"{delimiter} " in line
                return _parsed(text, number, delimiter=delimiter, padded=padded)
    return None


def _json_cell(value: Any) -> str | Unreadable:
    if isinstance(value, list | dict):
        return Unreadable("holds a list or an object, where text belongs")
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


def _json_records(text: str) -> list[Any]:
    """Every value in the text, one after another. Numbers stay as they were written."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)
    non_space = re.compile(r"\S")
    values = []
    end = 0
    try:
        while start := non_space.search(text, end):
            value, end = decoder.raw_decode(text, start.start())
            values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(f"line {error.lineno}, column {error.colno}: {error.msg}.") from error
    except RecursionError as error:
        raise InputError("it is nested too deeply. Give a list of flat objects.") from error
    return values


def _json(text: str, is_header: IsHeader) -> Rows | None:
    records = _json_records(text)
    whole = records[0] if len(records) == 1 else records
    if isinstance(whole, dict):
        parts = list(whole.values())
        if not is_header(list(whole)):  # a wrapper such as {"stimuli": [...]}
            lists = [part for part in parts if isinstance(part, list) and part]
            lists = [part for part in lists if isinstance(part[0], dict)]
            whole = lists[0] if len(lists) == 1 else [whole]
        elif all(isinstance(part, dict) for part in parts):  # pandas' default: by column
            whole = [{name: whole[name].get(key) for name in whole} for key in parts[0]]
        elif all(isinstance(part, list) and len(part) == len(parts[0]) for part in parts):
            whole = [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
        else:
            whole = [whole]
    if not isinstance(whole, list):
        return None
    for number, record in enumerate(whole, 1):
        if not isinstance(record, dict):
            raise InputError(f"row {number} is not an object with named fields.")
    records = [
        {name.strip().casefold(): value for name, value in record.items()} for record in whole
    ]
    names = list(dict.fromkeys(name for record in records for name in record))
    header: Cells = list(names)
    rows = ([_json_cell(record.get(name)) for name in names] for record in records)
    return _from_header(enumerate(chain([header], rows)), is_header)


def _excel_cell(cell: Any, written: Any) -> str | Unreadable:
    value = cell.value
    if cell.data_type == "e" or (value is None and written.data_type == "f"):
        return Unreadable("is a formula without a result. Start it with ' to make it text")
    if isinstance(value, str):  # Excel spells a carriage return this way
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        digits = len(cell.number_format) if set(cell.number_format) == {"0"} else 0
        return str(int(value)).zfill(digits) if value == int(value) else str(value)
    return "" if value is None else Unreadable("is a date. Format the column as text and retype it")


def _sheet_rows(sheet: Any, formulas: Any) -> Rows:
    # Some writers record a wrong size.
    sheet.reset_dimensions()
    formulas.reset_dimensions()
    for number, row in enumerate(zip(sheet.rows, formulas.rows, strict=True), 1):
        yield number, list(map(_excel_cell, *row))


def _excel(content: bytes, is_header: IsHeader) -> Rows | None:
    import openpyxl  # slow to import, and seldom needed

    data = io.BytesIO(content)
    try:
        if sum(entry.file_size for entry in zipfile.ZipFile(data).infolist()) > MAX_BYTES:
            raise InputError(f"it unpacks to more than {MAX_BYTES // 2**20} MB, the limit.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            values = openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets
            formulas = openpyxl.load_workbook(data, read_only=True, data_only=False).worksheets
            sheets = {}
            for sheet, written in zip(values, formulas, strict=True):
                rows = _from_header(_sheet_rows(sheet, written), is_header)
                if rows is not None:
                    sheets[sheet.title] = list(rows)
    except InputError:
        raise
    except Exception as error:  # a broken workbook fails in zip, XML or openpyxl itself
        raise InputError("it is damaged, locked, or no xlsx workbook. Save it again.") from error
    if len(sheets) > 1:
        raise InputError(
            f"the sheets {', '.join(map(repr, sheets))} all have the header. Keep one."
        )
    if not sheets:
        return None
    (only,) = sheets.values()
    return iter(only)


class TableFile:
    """Reads and decodes the file when it is made. Errors leave the path out."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        kind = path.suffix.lower()
        require_choice("kind of file", kind, sorted([*_DELIMITED, *_JSON, _EXCEL]))
        if not path.is_file():
            raise InputError("there is no such file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES // 2**20} MB, the limit.")
        self.is_delimited = kind in _DELIMITED
        self.notes: list[str] = []
        self._content: bytes | str = path.read_bytes()
        if kind != _EXCEL:
            decoded = decode(self._content, encoding, "give its --encoding or save it as UTF-8")
            self._content = decoded.text
            self.notes = [decoded.note] if decoded.note else []
        elif encoding is not None:
            raise InputError("a workbook has no encoding to choose. Leave out --encoding.")

    def rows(self, is_header: IsHeader) -> Rows | None:
        """The header and each later row, or None without a header."""
        if isinstance(self._content, bytes):
            return _excel(self._content, is_header)
        return (_delimited if self.is_delimited else _json)(self._content, is_header)
