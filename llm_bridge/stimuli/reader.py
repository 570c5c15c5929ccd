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
    Table,
    TableSource,
    given_headers,
    path_of,
    reading,
    text_cell,
)
from llm_bridge.stimuli.tidy import Tidying, kept_kinds
from stats.errors import InputError

REQUIRED = ("concept", "instance", "form", "text")
MAX_ROWS = 100_000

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
    headers = {name: name for name in REQUIRED}
    # A column with another meaning loses its usual one.
    headers |= {name: name for name in ("domain", "answer") if name not in given.values()}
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
            table.add_notes([f"{layout} --column NAME=HEADER chooses other columns."])
    return headers | dict(given)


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


def _cells(table: Table, headers: Mapping[str, str], required: Sequence[str]) -> pd.DataFrame:
    """As they were written, under their headers. A text needs no answer, so one that cannot be
    read is left empty."""
    limits = {header: MAX_LABEL for name, header in headers.items() if name in _LABELS}
    limits[headers["text"]] = MAX_TEXT
    answers, rows, faults = [headers[name] for name in headers if name == "answer"], {}, []
    records = table.records(required, [*limits, *answers], text=headers["text"], answers=answers)
    for row, record in records:
        rows[row] = {header: text_cell(record, header, row, at) for header, at in limits.items()}
        for answer in set(answers) - set(limits):
            try:
                rows[row][answer] = text_cell(record, answer, row, MAX_LABEL)
            except InputError as error:
                rows[row][answer] = ""
                faults.append(error)
        if len(rows) > MAX_ROWS:
            raise InputError(f"it has more than {MAX_ROWS:,} stimuli, the limit.")
    if not rows:
        raise InputError("it has a header but no texts.")
    if faults:
        table.add_notes([f"left out {len(faults):,} of its answers, the first because {faults[0]}"])
    return pd.DataFrame(list(rows.values()), list(rows), dtype=object)


def _collect(
    table: Table, given: Mapping[str, str], keep: frozenset[str], in_memory: bool
) -> StimulusFile:
    headers = _headers(table, given)
    required = [header for name, header in headers.items() if name in REQUIRED or name in given]
    written = _cells(table, headers, required)
    tidying = Tidying(written, keep)
    answer = [headers["answer"]] if "answer" in headers else []
    labels = [headers[name] for name in _LABELS if name in headers]
    tidying.tidy_labels([header for header in labels if header not in (headers["text"], *answer)])
    tidying.tidy_texts(headers["text"], answer, [], in_memory=in_memory)
    table.add_notes(tidying.notes)
    cells = pd.DataFrame({name: written[header] for name, header in headers.items()})
    for name in ("concept", "instance", "form"):
        if name in cells and (empty := cells[name] == "").any():
            place = f"row {empty.idxmax()}, column {headers[name]}"
            raise InputError(f"{place} is empty. Fill it, or delete the row.")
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
    given = given_headers(columns, (*REQUIRED, "domain", "answer"))
    expected = [given.get(name, name) for name in REQUIRED]
    alternatives = list(_AUTHORS_HEADERS.values())
    kept = kept_kinds(keep)
    with reading(source):
        table = Table(source, expected, alternatives=alternatives, encoding=encoding)
        found = _collect(table, given, kept, path_of(source) is None)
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
