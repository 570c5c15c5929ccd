"""Rows of a delimited file in which a separator without quotes may have cut a cell in two."""

from collections.abc import Collection, Sequence

from llm_bridge.stimuli.cells import Cells
from stats.errors import InputError

_ADVICE = "Put a text that holds the separator in quotes."


class CutTexts:
    """A cut moves the later cells one column on. Where the last column is empty or left out, the
    row still fits the header, and only small signs remain."""

    def __init__(self, names: Sequence[str], text: str, verbatim: Collection[str]) -> None:
        """The cells of the `verbatim` columns may rightly start with a space."""
        self._names, self._after_text, self._verbatim = names, names.index(text) + 1, verbatim
        self._suspects: list[tuple[int, str]] = []

    def _rest_of_text(self, cells: list[str]) -> str | None:
        """The cell after the text, if it looks like the rest of a sentence."""
        if self._after_text >= min(len(cells), len(self._names)):
            return None
        cell, column = cells[self._after_text], self._names[self._after_text]
        is_spaced = cell[:1] == " " and cell[-1] != " " and column not in self._verbatim
        return cell if cell.strip() and (is_spaced or not column) else None

    def check(self, row: int, read: Cells) -> None:
        """Refuses a row that is surely cut, and keeps one that may be for the note."""
        cells, width = list(map(str, read)), len(self._names)
        rest = self._rest_of_text(cells)
        if len(cells) > width:
            sign = f"has {len(cells)} cells, but the header has {width}"
            if rest or "".join(cells[width:]).strip():
                raise InputError(f"row {row} {sign}. {_ADVICE}")
            self._suspects.append((row, sign))
        elif rest:
            self._suspects.append((row, f"has {rest[:40]!r} in the column after its text"))

    def notes(self) -> list[str]:
        if not self._suspects:
            return []
        row, sign = self._suspects[0]
        count = f" In all, {len(self._suspects):,} rows may be." if len(self._suspects) > 1 else ""
        return [f"row {row} {sign}, so it may be cut.{count} {_ADVICE}"]
