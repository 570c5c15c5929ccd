"""The cells of a table file, as text: delimited text, JSON, JSON Lines or an Excel workbook."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import TextIO

from llm_bridge.stimuli.cells import MAX_BYTES, TITLE_ROWS, Cells, IsHeader, Rows
from llm_bridge.stimuli.decoding import find_encoding
from llm_bridge.stimuli.delimited import delimited_rows, find_header, first_delimited_rows
from llm_bridge.stimuli.json_rows import json_rows
from llm_bridge.stimuli.workbooks import workbook_rows
from stats.errors import InputError, require_choice

_DELIMITED = (".csv", ".tsv", ".tab", ".txt")
_JSON = (".json", ".jsonl", ".ndjson")
_EXCEL = ".xlsx"


class TableFile:
    """Checks the file's size and encoding when it is made. Errors leave the path out."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self._path, self._kind = path, path.suffix.lower()
        require_choice("kind of file", self._kind, sorted([*_DELIMITED, *_JSON, _EXCEL]))
        if not path.is_file():
            raise InputError("there is no such file.")
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"it is larger than {MAX_BYTES // 2**20} MB, the limit.")
        self.delimiter: str | None = None
        """Of delimited text, once its header is found."""
        self.notes: list[str] = []
        if self._kind != _EXCEL:
            advice = "give its --encoding, such as cp1252, or save it as UTF-8"
            self._encoding, note = find_encoding(path, encoding, advice)
            self.notes = [note] if note else []
        elif encoding is not None:
            raise InputError("a workbook has no encoding to choose. Leave out --encoding.")

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        with self._path.open(encoding=self._encoding) as file:
            if file.read(1) != "\ufeff":
                file.seek(0)
            yield file

    def rows(self, is_header: IsHeader) -> Rows | None:
        """The header and each later row, or None without a header."""
        if self._kind == _EXCEL:
            return workbook_rows(self._path.read_bytes(), is_header)
        if self._kind in _JSON:
            return json_rows(self._opened, is_header)
        if header := find_header(self._opened, is_header):
            self.delimiter = header.delimiter
        return header and delimited_rows(self._opened, header)

    def first_rows(self) -> list[Cells]:
        """Those among which a header was looked for, as far as they can be read."""
        if self._kind in _DELIMITED:
            return first_delimited_rows(self._opened)
        with suppress(InputError):
            rows = self.rows(lambda cells: sum(map(bool, cells)) >= 2) or iter(())
            return [cells for _, cells in islice(rows, TITLE_ROWS if self._kind == _EXCEL else 1)]
        return []
