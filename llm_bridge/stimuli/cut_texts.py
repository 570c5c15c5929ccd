"""Rows of a delimited file that a separator without quotes has cut, or a stray quote has joined."""

import re
from collections import Counter
from collections.abc import Collection, Sequence

from llm_bridge.stimuli.cells import Cells
from stats.errors import InputError

_ADVICE = "Put a text that holds the separator in quotes."
_LONGEST_VALUE = 50
_FEWEST_PROMPTS = 3  # if so many texts, and most, hold rows, those are worked examples


class CutTexts:
    """A cut moves the later cells one column on. Where the last column may be empty, the row still
    fits the header, and only the other rows can tell. So `finish` comes after all of them."""

    def __init__(
        self, names: Sequence[str], text: str, answers: Collection[str], delimiter: str
    ) -> None:
        """The cells of the `answers` columns may rightly start with a space."""
        self._names, self._text, self._answers = names, names.index(text), answers
        self._delimiter = delimiter
        self._last = max(at for at, name in enumerate(names) if name)
        self._last_may_be_empty = self._last == self._text
        self._widths: Counter[int] = Counter()
        self._first_of_width: dict[int, int] = {}
        self._values: list[Counter[str]] = [Counter() for _ in names]
        self._after_texts: list[tuple[int, str, str]] = []
        self._multiline: list[tuple[int, list[str]]] = []

    def check(self, row: int, read: Cells) -> None:
        cells, width, after = list(map(str, read)), len(self._names), self._text + 1
        if "".join(cells[width:]).strip():
            raise self._too_wide(row, len(cells))
        self._widths[len(cells)] += 1
        self._first_of_width.setdefault(len(cells), row)
        self._last_may_be_empty |= not "".join(cells[self._last : self._last + 1]).strip()
        if any("\n" in cell.strip() for cell in cells):
            self._multiline.append((row, cells))
        for values, cell in zip(self._values, cells, strict=False):
            if len(cell) <= _LONGEST_VALUE:
                values[cell.strip().casefold()] += 1
        if after < min(len(cells), width) and cells[after].strip():
            self._after_texts.append((row, cells[self._text][-1:], cells[after]))

    def _too_wide(self, row: int, cells: int) -> InputError:
        return InputError(
            f"row {row} has {cells} cells, but the header has {len(self._names)}. {_ADVICE}"
        )

    def _is_rest_of_text(self, ending: str, cell: str, *, has_short_rows: bool) -> bool:
        """Whether the cell after a text looks like the rest of a sentence, or of a number."""
        column, values = self._names[self._text + 1], self._values[self._text + 1]
        if not column:
            return True
        if values[cell.strip().casefold()] > 1 or (column in self._answers and not has_short_rows):
            return False
        is_thousands = has_short_rows and ending.isdigit() and re.match(r"\d{3}\b", cell)
        return bool(is_thousands) or (cell[0] == " " and cell[-1] != " ")

    def _holds_rows(self, cells: list[str]) -> bool:
        """Whether each line of a row with line breaks would be a row by itself."""
        lines = [line.split(self._delimiter) for line in self._delimiter.join(cells).split("\n")]
        widths = set(map(len, lines))
        # A text seldom has tabs, so there a line may also leave out its empty cells.
        fewest = 2 if self._delimiter == "\t" else len(cells)
        if min(widths) < fewest or max(widths) > len(self._names):
            return False
        if len(lines) > 2 and min(widths) > 2 and len(widths) == 1:
            return True
        # In few columns, a text's own commas can look the same. A known label tells them apart.
        inside = [
            (at, cell) for line in lines[:-1] for at, cell in enumerate(line) if at > self._text
        ]
        inside += [(at, cell) for line in lines[1:] for at, cell in enumerate(line[: self._text])]
        return any(cell and cell.casefold() in self._values[at] for at, cell in inside)

    def finish(self) -> None:
        rows = self._widths.total()
        joined = [row for row, cells in self._multiline if self._holds_rows(cells)]
        if joined and len(joined) < max(_FEWEST_PROMPTS, rows / 2):
            raise InputError(
                f"row {joined[0]} opens a quote that takes in the rows after it. Put a cell that "
                "holds quotes in quotes, and double those inside it."
            )
        widest, is_ragged = max(self._widths, default=0), len(self._widths) > 1
        is_short = min(self._widths, default=0) <= self._last
        cut = [
            (row, cell)
            for row, ending, cell in self._after_texts
            if self._is_rest_of_text(ending, cell, has_short_rows=is_short)
        ]
        if widest > len(self._names) and (cut or (is_ragged and self._last_may_be_empty)):
            raise self._too_wide(self._first_of_width[widest], widest)
        # If it is so in most rows, the column is padded, or merely has no name.
        if self._last_may_be_empty and 0 < len(cut) <= rows / 2:
            row, cell = cut[0]
            raise InputError(f"row {row} has {cell[:40]!r} in the column after its text. {_ADVICE}")
