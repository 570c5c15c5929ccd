"""Read a user's stimulus table. docs/own-stimuli.md lists what is accepted."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike

import pandas as pd

from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.stimuli.table import (
    MAX_LABEL,
    MAX_TEXT,
    Record,
    Table,
    TableSource,
    all_headers,
    given_headers,
    kept_kinds,
    reading,
    require_filled,
    text_cell,
)
from stats.errors import InputError

REQUIRED = ("concept", "instance", "form", "text")
MAX_ROWS = 100_000

_OPTIONAL = ("domain", "answer")
_LABELS = ("concept", "instance", "form", "domain")
_AUTHORS_HEADERS = {"concept": "concept_name", "form": "form_name"}  # of the FARS paper's files


@dataclass(frozen=True)
class StimulusFile:
    stimuli: list[Stimulus]
    rows: list[int]
    """Each stimulus's row, as a spreadsheet numbers it. In JSON, records count from 1."""
    without_text: list[int]
    """Rows with labels but no text. They are missing cells of the design."""
    notes: list[str]
    """How the table was read and tidied."""
    answers: dict[Stimulus, str] = field(default_factory=dict)
    """Of the texts that have one."""

    def repeated_cells(self) -> list[tuple[int, int]]:
        """Pairs of rows with the same concept, instance and form."""
        first: dict[tuple[str, str, str], int] = {}
        repeated = []
        for stimulus, row in zip(self.stimuli, self.rows, strict=True):
            if first.setdefault(stimulus.cell, row) != row:
                repeated.append((first[stimulus.cell], row))
        return repeated


def _headers(table: Table, given: Mapping[str, str]) -> dict[str, str]:
    """The header of each column. Where instances are told by their order, they have none."""
    headers = all_headers(REQUIRED, _OPTIONAL, given)
    if set(_AUTHORS_HEADERS.values()) <= set(table.names):
        absent = [name for name in REQUIRED if name not in table.names and name not in given]
        renamed = {name: header for name, header in _AUTHORS_HEADERS.items() if name in absent}
        headers |= renamed
        readings = [f"{header} is the {name}" for name, header in renamed.items()]
        if "instance" in absent:
            del headers["instance"]
            readings.append("a concept's rows in each form are its instances 1, 2, 3 in order")
        if readings:
            layout = f"read in the FARS authors' layout: {'; '.join(readings)}."
            table.remarks.append(f"{layout} --column NAME=HEADER chooses other columns.")
    return headers


def _require_equal_counts(counts: Mapping[tuple[str, str], int]) -> None:
    """After a missing row, order would pair each text with another instance's."""
    first: dict[str, tuple[str, int]] = {}
    for (concept, form), count in counts.items():
        first_form, expected = first.setdefault(concept, (form, count))
        if count != expected:
            raise InputError(
                f"the concept {concept!r} has {expected} rows in {first_form!r} but {count} in "
                f"{form!r}, so their order cannot tell its instances. Add a column instance."
            )


def _cells(table: Table, given: Mapping[str, str], keep: Sequence[str]) -> pd.DataFrame:
    """Under their usual names. A text needs no answer, so one that cannot be read is left empty."""
    headers = _headers(table, given)
    faults: list[InputError] = []
    limits = {header: MAX_LABEL for name, header in headers.items() if name in _LABELS}
    limits[headers["text"]] = MAX_TEXT
    answer = headers.get("answer")

    def cells_of(record: Record, row: int) -> dict[str, str]:
        cells = {header: text_cell(record, header, row, at) for header, at in limits.items()}
        if answer and answer not in cells:
            try:
                cells[answer] = text_cell(record, answer, row, MAX_LABEL)
            except InputError as error:
                cells[answer] = ""
                faults.append(error)
        return cells

    required = [header for name, header in headers.items() if name in (*REQUIRED, *given)]
    cells = table.read(headers, required, cells_of, keep=keep, limit=(MAX_ROWS, "stimuli"))
    if faults:
        table.remarks.append(
            f"left out {len(faults):,} of its answers, the first because {faults[0]}"
        )
    for name in ("concept", "instance", "form"):
        if name in headers:
            require_filled(cells[headers[name]])
    return pd.DataFrame({name: cells[header] for name, header in headers.items()})


def _collect(table: Table, given: Mapping[str, str], keep: Sequence[str]) -> StimulusFile:
    cells = _cells(table, given, keep)
    if "instance" not in cells:
        by_cell = cells.groupby(["concept", "form"], sort=False)
        _require_equal_counts(by_cell.size().to_dict())
        cells["instance"] = (by_cell.cumcount() + 1).astype(str)
    has_text = cells["text"].str.strip() != ""
    without_text, cells = cells.index[~has_text].tolist(), cells[has_text]
    if cells.empty:
        raise InputError("it has a header but no texts.")
    stimuli = [Stimulus(**row) for row in cells.filter([*_LABELS, "text"]).to_dict("records")]
    answers = zip(stimuli, cells.get("answer", []), strict=False)
    filled = {stimulus: answer for stimulus, answer in answers if answer.strip()}
    return StimulusFile(stimuli, cells.index.tolist(), without_text, table.notes, filled)


def read_stimulus_file(
    source: TableSource,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    keep: str | Sequence[str] | None = None,
    unique: bool = True,
) -> StimulusFile:
    given = given_headers(columns, (*REQUIRED, *_OPTIONAL))
    expected = [given.get(name, name) for name in REQUIRED]
    alternatives = list(_AUTHORS_HEADERS.values())
    kept = kept_kinds(keep)
    with reading(source):
        table = Table(source, expected, alternatives=alternatives, encoding=encoding)
        found = _collect(table, given, kept)
        if unique and (repeated := found.repeated_cells()):
            raise InputError(
                "rows {} and {} have the same concept, instance and form. ".format(*repeated[0])
                + "Delete one, or give it another instance."
            )
    return found


def read_stimuli(
    path: str | PathLike[str],
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    keep: str | Sequence[str] | None = None,
) -> list[Stimulus]:
    """The rows of a CSV, TSV, JSON, JSON Lines or xlsx file, each with `.concept`, `.instance`,
    `.form`, `.text` and `.domain`. Rows without a text are left out.

    `columns` gives the file's header for any of those names, `encoding` replaces the detected
    one, and `keep` names what is not to be tidied. What was detected or tidied comes as a warning.
    """
    file = read_stimulus_file(path, columns=columns, encoding=encoding, keep=keep)
    for note in file.notes:
        warnings.warn(note, stacklevel=2)
    return file.stimuli
