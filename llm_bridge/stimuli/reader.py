"""Read a user's stimulus table. docs/own-stimuli.md lists what is accepted."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike

import pandas as pd

from llm_bridge.stimuli.look_alikes import label_notes, text_notes
from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.stimuli.table import (
    MAX_LABEL,
    Record,
    Table,
    TableSource,
    given_headers,
    label_cell,
    reading,
    text_cell,
)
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
    """What the user should check about how the table was read."""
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
    if "domain" not in given.values():  # a column with another meaning loses its usual one
        headers["domain"] = "domain"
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


def _answers(table: Table, header: str, records: Mapping[int, Record]) -> list[str]:
    """One for each record. The study runs without answers, so a fault in them is only noted."""
    try:
        if table.names.count(header) > 1:
            raise InputError(f"two columns are named {header}. Rename one.")
        answers = [text_cell(record, header, row, MAX_LABEL) for row, record in records.items()]
    except InputError as error:
        table.add_notes([f"its answers are left out, because {error}"])
        return [""] * len(records)
    # pandas writes whole numbers so in a column that has an empty cell.
    if pointed := [answer for answer in answers if re.fullmatch(r"\s*-?\d+\.0\s*", answer)]:
        table.add_notes([f"the model must write an answer such as {pointed[0]!r} with its .0."])
    return answers


def _collect(table: Table, given: Mapping[str, str]) -> StimulusFile:
    headers = _headers(table, given)
    # A column with another meaning loses its usual one.
    answer = given.get("answer", None if "answer" in given.values() else "answer")
    required = [header for name, header in headers.items() if name in REQUIRED or name in given]
    labels = {name: header for name, header in headers.items() if name in _LABELS}
    found = StimulusFile([], [], [], [])
    counts: Counter[tuple[str, str]] = Counter()
    kept: dict[int, Record] = {}
    for row, record in table.records(
        required, list(headers.values()), text=headers["text"], verbatim=[answer] if answer else []
    ):
        values = {name: label_cell(record, header, row) for name, header in labels.items()}
        values["text"] = text_cell(record, headers["text"], row)
        if empty := [labels[name] for name in labels if name in REQUIRED and not values[name]]:
            raise InputError(f"row {row}, column {empty[0]} is empty. Fill it, or delete the row.")
        if "instance" not in headers:
            counts[values["concept"], values["form"]] += 1
            values["instance"] = str(counts[values["concept"], values["form"]])
        if not values["text"].strip():
            found.without_text.append(row)
            continue
        found.stimuli.append(Stimulus(**values))
        found.rows.append(row)
        kept[row] = record
        if len(found.rows) > MAX_ROWS:
            raise InputError(f"it has more than {MAX_ROWS:,} stimuli, the limit.")
    if not found.stimuli:
        raise InputError("it has a header but no texts.")
    _require_equal_counts(counts)
    cells = pd.DataFrame(map(vars, found.stimuli), index=found.rows)
    table.add_notes(text_notes(cells["text"]))
    for name, header in labels.items():
        table.add_notes(label_notes(cells[name], header))
    if answer:
        written = zip(found.stimuli, _answers(table, answer, kept), strict=True)
        found.answers.update((row, cell.rstrip()) for row, cell in written if cell.strip())
    found.notes.extend(table.notes)
    return found


def read_stimulus_file(
    source: TableSource,
    *,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    unique: bool = True,
) -> StimulusFile:
    given = given_headers(columns, (*REQUIRED, "domain", "answer"))
    expected = [given.get(name, name) for name in REQUIRED]
    alternatives = list(_AUTHORS_HEADERS.values())
    with reading(source):
        table = Table(source, expected, alternatives=alternatives, encoding=encoding)
        found = _collect(table, given)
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
) -> list[Stimulus]:
    """The rows of a CSV, TSV, JSON, JSON Lines or xlsx file, each with `.concept`, `.instance`,
    `.form`, `.text` and `.domain`. Rows without a text are left out.

    `columns` gives the file's header for any of those names, and `encoding` replaces the guess at
    the file's encoding. What you should check about the reading comes as a warning.
    """
    file = read_stimulus_file(path, columns=columns, encoding=encoding)
    for note in file.notes:
        warnings.warn(note, stacklevel=2)
    return file.stimuli
