"""The rows of a file of delimited text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from statistics import median_low

from llm_bridge.stimuli.cells import ROWS_TO_SURVEY, TITLE_ROWS, Cells, IsHeader, Opener, Rows
from stats.errors import InputError

_DELIMITERS = "\t,;|"
_LONGEST_LINE = 2**21
_QUOTED = re.compile(r' *"[^"]*(?:""[^"]*)*" *')


def _lines(opened: Opener) -> Iterator[str]:
    with opened() as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if len(line) > _LONGEST_LINE:
                raise InputError(
                    f"line {number} has more than {_LONGEST_LINE:,} characters, the limit."
                )
            yield line


def _has_literal_quotes(lines: Iterator[str]) -> bool:
    """Many programs write tab-separated files without any quoting. In such a file, each line is a
    whole row, and a quote stands where a program that quotes would put none."""
    tabs, is_literal = next(lines).count("\t"), False
    for line in islice(lines, ROWS_TO_SURVEY):
        if line.count("\t") != tabs and line.strip():
            return False
        if not is_literal and '"' in line:
            cells = [cell for cell in line.rstrip("\n").split("\t") if '"' in cell]
            is_literal = not all(map(_QUOTED.fullmatch, cells))
    return is_literal


def _parsed(opened: Opener, start: int, delimiter: str, header: str) -> Rows:
    is_literal = delimiter == "\t" and '"' not in header
    is_literal = is_literal and _has_literal_quotes(islice(_lines(opened), start, None))
    reader = csv.reader(
        islice(_lines(opened), start, None),
        strict=True,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in header,  # so that a quote may follow the padding
    )
    number, before = start, csv.field_size_limit(_LONGEST_LINE)
    try:
        for number, cells in enumerate(reader, start + 1):
            yield number, list(cells)
    except csv.Error as error:
        raise InputError(
            f"row {number + 1} has a stray or unclosed quote. Put a cell that holds quotes in "
            "quotes, and double those inside it."
        ) from error
    finally:
        csv.field_size_limit(before)


def _split(line: str, delimiter: str) -> Cells:
    return [cell.strip('" \n') for cell in line.split(delimiter)]


def delimited_rows(opened: Opener, is_header: IsHeader) -> Rows | None:
    top, header = list(islice(_lines(opened), TITLE_ROWS)), None
    for at, line in enumerate(top):
        delimiter = next((sign for sign in _DELIMITERS if is_header(_split(line, sign))), None)
        if delimiter:  # a title may name the columns too, but no row follows it
            header = at, delimiter
        elif header and header[1] in line and any(_split(line, header[1])):
            break
    return None if header is None else _parsed(opened, *header, top[header[0]])


def first_delimited_rows(opened: Opener) -> list[Cells]:
    """Roughly, for a message about a file whose header was not found."""
    top = [line for line in islice(_lines(opened), TITLE_ROWS) if line.strip()] or [""]

    def regularity(delimiter: str) -> int:
        counts = [line.count(delimiter) for line in top]
        usual = median_low(counts)
        return counts.count(usual) if usual else 0

    delimiter = max(_DELIMITERS, key=regularity)
    return [_split(line, delimiter) for line in top]
