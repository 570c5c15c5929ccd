"""Rows of a delimited file that a separator without quotes has cut, or a stray quote has joined."""

from collections import Counter
from collections.abc import Collection, Sequence

from llm_bridge.stimuli.cells import Cells
from stats.errors import InputError

_ADVICE = "Put a text that holds the separator in quotes."
_LONGEST_VALUE = 50


class CutTexts:
    """A cut moves the later cells one column on. Where the last column may be empty, the row still
    fits the header, and only the other rows can tell. So `finish` comes after all of them."""

    def __init__(self, names: Sequence[str], text: str, answers: Collection[str]) -> None:
        """The cells of the `answers` columns may rightly start with a space."""
        self._names, self._text, self._answers = names, names.index(text), answers
        self._last = max(at for at, name in enumerate(names) if name)
        self._last_may_be_empty = self._last == self._text
        self._widths: Counter[int] = Counter()
        self._first_of_width: dict[int, int] = {}
        self._values: list[set[str]] = [set() for _ in names]
        self._rests: list[tuple[int, str]] = []
        self._multiline: list[tuple[int, str]] = []

    def check(self, row: int, read: Cells) -> None:
        cells, width, after = list(map(str, read)), len(self._names), self._text + 1
        if "".join(cells[width:]).strip():
            raise self._too_wide(row, len(cells))
        self._widths[len(cells)] += 1
        self._first_of_width.setdefault(len(cells), row)
        self._last_may_be_empty |= not "".join(cells[self._last : self._last + 1]).strip()
        self._multiline += [(row, cell) for cell in cells if "\n" in cell.strip()]
        for values, cell in zip(self._values, cells, strict=False):
            if 0 < len(cell) <= _LONGEST_VALUE:
                values.add(cell)
        if after < min(len(cells), width) and cells[after].strip():
            self._rests.append((row, cells[after]))

    def _too_wide(self, row: int, cells: int) -> InputError:
        return InputError(
            f"row {row} has {cells} cells, but the header has {len(self._names)}. {_ADVICE}"
        )

    def _is_rest_of_text(self, cell: str) -> bool:
        """Whether the cell after a text looks like the rest of a sentence."""
        column, usual = self._names[self._text + 1], self._values[self._text + 1]
        is_spaced = cell[0] == " " and cell[-1] != " " and column not in self._answers
        return not column or (is_spaced and cell.strip() not in usual)

    def _holds_rows(self, cell: str) -> bool:
        """Whether a line break in the cell lies between the last and first cells of two rows."""
        for delimiter in ",;\t|":
            lines = [line.split(delimiter) for line in cell.strip().split("\n")]
            if sum(map(len, lines)) - len(lines) >= self._last * (len(lines) - 1) and (
                any(len(line) > 1 and line[-1] in self._values[self._last] for line in lines[:-1])
                or any(len(line) > 1 and line[0] in self._values[0] for line in lines[1:])
            ):
                return True
        return False

    def finish(self) -> None:
        for row, cell in self._multiline:
            if self._holds_rows(cell):
                raise InputError(
                    f"row {row} opens a quote that takes in the rows after it. Put a cell that "
                    "holds quotes in quotes, and double those inside it."
                )
        cut = [(row, cell) for row, cell in self._rests if self._is_rest_of_text(cell)]
        widest, is_ragged = max(self._widths, default=0), len(self._widths) > 1
        if widest > len(self._names) and (cut or (is_ragged and self._last_may_be_empty)):
            raise self._too_wide(self._first_of_width[widest], widest)
        # If it is so in every row, the column is padded, or merely has no name.
        if self._last_may_be_empty and 0 < len(cut) < self._widths.total():
            row, cell = cut[0]
            raise InputError(f"row {row} has {cell[:40]!r} in the column after its text. {_ADVICE}")
