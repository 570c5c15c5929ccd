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

from stats.errors import InputError, require_choice

MAX_BYTES = 128 * 2**20
_TITLE_ROWS = 50


@dataclass(frozen=True)
class Unreadable:
    """A cell whose meaning is unclear. It is an error only in a column that is used."""

    why: str


Cells = list[str | Unreadable]
Rows = Iterator[tuple[int, Cells]]  # with the number that the user's program shows
IsHeader = Callable[[Cells], bool]


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))  # tells UTF-8, -16 and -32 apart
    except UnicodeDecodeError as error:
        # Western text has no long runs of accents, and no UTF-8 pairs. Other encodings do.
        if re.search(rb"[\x80-\xff]{4}|\xc3[\x80-\xbf]|[\x00\x81\x8d\x8f\x90\x9d]", data):
            line = data.count(b"\n", 0, error.start) + 1
            raise InputError(
                f"line {line} is not UTF-8, UTF-16 or Windows-1252. Save the file as UTF-8."
            ) from error
        return data.decode("cp1252")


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


def _delimited(path: Path, is_header: IsHeader) -> Rows | None:
    text = _decode(path.read_bytes())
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


def _json(path: Path, is_header: IsHeader) -> Rows | None:
    records = _json_records(_decode(path.read_bytes()))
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


def _excel(path: Path, is_header: IsHeader) -> Rows | None:
    import openpyxl  # slow to import, and seldom needed

    data = io.BytesIO(path.read_bytes())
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


_READERS = {".xlsx": _excel, ".json": _json, ".jsonl": _json, ".ndjson": _json}
_READERS |= dict.fromkeys((".csv", ".tsv", ".tab", ".txt"), _delimited)


def read_cells(path: Path, is_header: IsHeader) -> Rows | None:
    """The header and each later row, or None without a header. Errors leave the path out."""
    require_choice("kind of file", path.suffix.lower(), sorted(_READERS))
    if not path.is_file():
        raise InputError("there is no such file.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"it is larger than {MAX_BYTES // 2**20} MB, the limit.")
    return _READERS[path.suffix.lower()](path, is_header)
