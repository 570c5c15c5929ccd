"""Read a table that someone has edited or saved again, and check it against what was written."""

import csv
import io
import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from experiments.run_folder.files import is_number, read_table
from stats.errors import InputError

Columns = Mapping[str, str]
"""Each column's kind: whole, number, flag or text. A `?` follows if some cells are empty."""

MEND = "Undo the edit, or run the command that made it again."

_KINDS = {"integer": "whole", "floating": "number", "boolean": "flag"}
_WANTED = {"whole": "a whole number", "number": "a number", "flag": "True or False"}
_WHOLE = re.compile(r"[+-]?[0-9]{1,18}(\.00?)?")  # not 1.000, which may be a thousand
_Row = tuple[int, list[str]]
"""A line's number, and its cells."""


class _DamageError(Exception):
    """What is wrong with the file, as the rest of a sentence."""


def columns_of(table: pd.DataFrame) -> dict[str, str]:
    """Of a table as `read_table` gives it."""
    columns = {}
    for name, values in table.items():
        kind = _KINDS.get(pd.api.types.infer_dtype(values), "text")
        has_gaps = (values.isna() | values.eq("")).any()
        columns[name] = f"{kind}?" if has_gaps else kind
    return columns


def _rows(content: bytes, lines: int) -> list[_Row]:
    """The header and the rows, without the empty ones that a spreadsheet adds."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise _DamageError("it is not UTF-8, which a spreadsheet calls CSV UTF-8") from error
    if "\0" in text:
        raise _DamageError("it holds zero bytes, so it is not UTF-8 text")
    reader = csv.reader(io.StringIO(text, newline=""), strict=True)
    try:
        rows = [(reader.line_num, cells) for cells in reader if "".join(cells).strip()]
    except csv.Error as error:
        raise _DamageError(f"line {reader.line_num} is not valid CSV ({error})") from error
    # Counted as they were when written, so that empty lines do not make up for lost rows.
    found = sum(1 + "".join(cells).count("\n") for _, cells in rows)
    if found < lines:
        raise _DamageError(f"it is cut short, with {found:,} of its {lines:,} lines")
    # Some spreadsheets leave the last line open. Unlike us, they end the others with \r.
    if not text.endswith("\n") and "\r" not in text.partition("\n")[0]:
        raise _DamageError("its last line has no line break, so it may be cut short")
    return rows


def _check_header(header: list[str], columns: Columns) -> None:
    for separator, called in ((";", "semicolons"), ("\t", "tabs"), ("|", "bars")):
        if separator in header[0]:
            raise _DamageError(f"its columns are separated by {called}, not commas")
    missing = [name for name in columns if name not in header]
    if len(missing) == len(columns) > 1:
        raise _DamageError(f"its first line is not the header {','.join(columns)}")
    if missing:
        raise _DamageError(f"it has no column {missing[0]!r}")
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise _DamageError(f"it has two columns {twice[0]!r}")


def _checked_cell(cell: str, kind: str, name: str, line: int) -> str:
    """The cell, spelled so that its column is read as the same type as before."""
    value, base = cell.strip(), kind.removesuffix("?")
    if not value:
        if kind == base:
            raise _DamageError(f"line {line} has nothing in the column {name!r}")
        return cell if base == "text" else ""
    if base == "text":
        return cell
    if base == "whole" and _WHOLE.fullmatch(value):
        return value.partition(".")[0]
    if base == "number" and is_number(value):
        return value
    if base == "flag" and value.lower() in ("true", "false"):
        return value.title()
    raise _DamageError(
        f"line {line} has {value[:40]!r} in the column {name!r}, which needs {_WANTED[base]}"
    )


def _checked_text(content: bytes, columns: Columns, lines: int) -> str:
    (_, header), *rows = _rows(content, max(lines, 1))
    _check_header(header, columns)
    for line, cells in rows:
        if "".join(cells[len(header) :]).strip():
            raise _DamageError(f"line {line} has more cells than the header")
        cells += [""] * (len(header) - len(cells))
    checked = []
    for place, name in enumerate(header):
        if name or any(cells[place] for _, cells in rows):
            kind = columns.get(name, "text?")
            checked.append([name, *(_checked_cell(row[place], kind, name, at) for at, row in rows)])
    text = io.StringIO()
    csv.writer(text).writerows(zip(*checked, strict=True))
    return text.getvalue()


def read_edited_table(path: Path, columns: Columns, lines: int) -> pd.DataFrame:
    """It was written with these columns and this many lines. It may have
    gained columns and rows, and other values of the same kind."""
    try:
        text = _checked_text(path.read_bytes(), columns, lines)
    except _DamageError as error:
        raise InputError(f"{path} is damaged: {error}. {MEND}") from error
    # A spreadsheet saves 1.0 as 1.
    numbers = [name for name, kind in columns.items() if kind.startswith("number")]
    return read_table(path, text).astype(dict.fromkeys(numbers, float))
