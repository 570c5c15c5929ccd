"""The rows of a file of delimited text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from statistics import median_low
from typing import NamedTuple

from llm_bridge.stimuli.cells import ROWS_TO_SURVEY, TITLE_ROWS, Cells, IsHeader, Opener, Rows
from stats.errors import InputError

_DELIMITERS = "\t,;|"
_LONGEST_LINE, _LONGEST_HEADER = 2**21, 2**16
_FEWEST_BY_DESIGN = 3  # so many quotes that all close again are no accident
_QUOTED = re.compile(r' *"[^"]*(?:""[^"]*)*" *')


def _lines(opened: Opener) -> Iterator[str]:
    with opened() as file:
        for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if len(line) > _LONGEST_LINE:
                raise InputError(
                    f"line {number} has more than {_LONGEST_LINE:,} characters, the limit."
                )
            yield line.removeprefix("\ufeff")  # of a file that was joined on


def _quoting(cell: str) -> str:
    """What a cell of a line that was split at its tabs says about the program that wrote it."""
    if _QUOTED.fullmatch(cell):
        inner = cell.strip()[1:-1]
        return "escaped" if '"' in inner else "needed" if re.search("[,;]", inner) else "needless"
    if cell.replace('""', "").count('"') == 1 and '"' in (cell[0], cell[-1]):
        return "opens" if cell[0] == '"' else "closes"
    return "stray" if '"' in cell.replace('""', "") else "bare" if cell else "empty"


def _has_literal_quotes(lines: Iterator[str]) -> bool:
    """Many programs write tab-separated files without any quoting. In such a file, each line is a
    whole row, and a quote stands where a program that quotes would put none."""
    columns: list[Counter[str]] = [Counter() for _ in next(lines).split("\t")]
    for line in filter(str.strip, islice(lines, ROWS_TO_SURVEY)):
        cells = line.rstrip("\n").split("\t")
        if len(cells) != len(columns):
            return False
        for column, cell in zip(columns, cells, strict=True):
            column[_quoting(cell)] += 1
    found = sum(columns, Counter[str]())
    if found["stray"]:
        return True
    if found["escaped"] or found["opens"] == found["closes"] >= _FEWEST_BY_DESIGN:
        return False
    is_dialogue = any(column["needless"] and column["bare"] for column in columns)
    return bool(found["opens"] or found["closes"] or is_dialogue)


class Header(NamedTuple):
    start: int
    delimiter: str
    line: str


def _split(line: str, delimiter: str) -> Cells:
    rough = csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True)
    return list(next(rough, []))


def find_header(opened: Opener, is_header: IsHeader) -> Header | None:
    """A title may name the columns too, but no row of its width follows it."""
    header: Header | None = None
    names: Cells = []
    for at, line in enumerate(islice(_lines(opened), TITLE_ROWS)):
        if header and any(cells := _split(line, header.delimiter)) and len(cells) >= len(names):
            is_title = ":" in header.line or sum(map(bool, cells)) != sum(map(bool, names))
            if not (is_title and is_header(cells)):
                break
        for delimiter in _DELIMITERS:
            if is_header(cells := _split(line, delimiter)):
                header, names = Header(at, delimiter, line), cells
                break
    return header


def delimited_rows(opened: Opener, header: Header) -> Rows:
    start, delimiter, line = header
    is_literal = delimiter == "\t" and '"' not in line
    is_literal = is_literal and _has_literal_quotes(islice(_lines(opened), start, None))
    reader = csv.reader(
        islice(_lines(opened), start, None),
        strict=True,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in line,  # so that a quote may follow the padding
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


def first_delimited_rows(opened: Opener) -> list[Cells]:
    """Roughly, for a message about a file whose header was not found."""
    top = [line for line in islice(_lines(opened), TITLE_ROWS) if line.strip()] or [""]

    def regularity(delimiter: str) -> int:
        counts = [line.count(delimiter) for line in top]
        usual = median_low(counts)
        return counts.count(usual) if usual else 0

    delimiter = max(_DELIMITERS, key=regularity)
    return [_split(line, delimiter) for line in top]
