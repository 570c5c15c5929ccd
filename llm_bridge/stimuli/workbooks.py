"""The rows of an Excel workbook, with each cell as Excel shows it."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import islice
from typing import Any

from llm_bridge.stimuli.cells import MAX_BYTES, IsHeader, Rows, Unreadable, from_header
from stats.errors import InputError

_FORMAT = re.compile(
    r"(?P<before>[-($€£¥]*)(?=[#0])(?P<commas>#,)?#*(?P<digits>0*)"
    r"(?:\.(?P<decimals>0*)(?P<optional>#*))?(?P<after>%?\)?)"
)
_LAYOUT = re.compile(r'[_*].|\[[A-Za-z]+\]|["\\ ]')  # padding, colours and escapes
_RETYPE = "Format the column as text and retype it"


def shown_number(value: float, number_format: str) -> str | Unreadable:
    """
    >>> shown_number(0.215, "0%"), shown_number(7, "000"), shown_number(-1234.5, '"$"#,##0.00')
    ('22%', '007', '-$1,234.50')
    >>> shown_number(12, "0.0#"), shown_number(-1200, "#,##0_);[Red](#,##0)")
    ('12.0', '(1,200)')
    """
    number = Decimal(f"{value:.15g}")  # the digits that Excel keeps
    if number_format.casefold() in ("general", "@"):
        return str(value) if isinstance(value, int) else f"{number:f}"
    sections = _LAYOUT.sub("", number_format).split(";")
    negative = sections[1] if len(sections) > 1 else f"-{sections[0]}"
    form = _FORMAT.fullmatch(negative if number < 0 else sections[0])
    if not form:
        return Unreadable(f"is a number in the format {number_format}. {_RETYPE}")
    size = abs(number) * (100 if "%" in form["after"] else 1)
    fewest, optional = len(form["decimals"] or ""), len(form["optional"] or "")
    with localcontext(rounding=ROUND_HALF_UP):
        written = f"{size:{',' if form['commas'] else ''}.{fewest + optional}f}"
    whole, _, decimals = written.partition(".")
    decimals = decimals.rstrip("0").ljust(fewest, "0")
    digits = whole.zfill(len(form["digits"])) + (f".{decimals}" if decimals else "")
    return form["before"] + digits + form["after"]


def _cell(cell: Any, written: Any) -> str | Unreadable:
    value = cell.value
    if cell.data_type == "e" or (value is None and written.data_type == "f"):
        return Unreadable("is a formula without a result. Start it with ' to make it text")
    if isinstance(value, str):  # Excel spells a carriage return this way
        return value.replace("_x000D_", "\r")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return shown_number(value, cell.number_format)
    return "" if value is None else Unreadable(f"is a date. {_RETYPE}")


@contextmanager
def _parsing() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions
            yield
    except InputError:
        raise
    except Exception as error:  # a broken workbook fails in zip, XML or openpyxl itself
        raise InputError("it is damaged, locked, or no xlsx workbook. Save it again.") from error


def _sheets(content: bytes, *, results: bool) -> dict[str, Any]:
    import openpyxl  # slow to import, and seldom needed

    book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=results)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some writers record a wrong size
    return {sheet.title: sheet for sheet in book.worksheets if sheet.sheet_state == "visible"}


def _sheet_rows(content: bytes, sheet: Any) -> Rows:
    """The saved results of formulas take a second parse, which starts at the first formula."""
    results = None
    for number, row in enumerate(sheet.rows, 1):
        if results is None and any(cell.data_type == "f" for cell in row):
            results = islice(_sheets(content, results=True)[sheet.title].rows, number - 1, None)
        yield number, list(map(_cell, row if results is None else next(results), row))


def _guarded(rows: Rows) -> Rows:
    while True:
        with _parsing():
            some = list(islice(rows, 100))
        if not some:
            return
        yield from some


def workbook_rows(content: bytes, is_header: IsHeader) -> Rows | None:
    with _parsing():
        entries = zipfile.ZipFile(io.BytesIO(content)).infolist()
        if sum(entry.file_size for entry in entries) > MAX_BYTES:
            raise InputError(f"it unpacks to more than {MAX_BYTES // 2**20} MB, the limit.")
        found = {
            title: rows
            for title, sheet in _sheets(content, results=False).items()
            if (rows := from_header(_sheet_rows(content, sheet), is_header))
        }
    if len(found) > 1:
        raise InputError(f"the sheets {', '.join(map(repr, found))} all have the header. Keep one.")
    return next(map(_guarded, found.values()), None)
