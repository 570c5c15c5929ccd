"""Read a user's stimulus table. docs/own-stimuli.md lists what is accepted."""

from dataclasses import dataclass
from os import PathLike

from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.stimuli.table import Table, TableSource, label_cell, open_table, reading, text_cell
from stats.errors import InputError

REQUIRED = ("concept", "instance", "form", "text")
MAX_ROWS = 100_000


@dataclass(frozen=True)
class StimulusFile:
    stimuli: list[Stimulus]
    rows: list[int]
    """Each stimulus's row, as a spreadsheet numbers it. In JSON, records count from 1."""
    without_text: list[int]
    """Rows with labels but no text. They are missing cells of the design."""

    def repeated_cells(self) -> list[tuple[int, int]]:
        """Pairs of rows with the same concept, instance and form."""
        first: dict[tuple[str, str, str], int] = {}
        repeated = []
        for stimulus, row in zip(self.stimuli, self.rows, strict=True):
            if first.setdefault(stimulus.cell, row) != row:
                repeated.append((first[stimulus.cell], row))
        return repeated


def _collect(table: Table) -> StimulusFile:
    found = StimulusFile([], [], [])
    for row, record in table.records:
        values = {name: label_cell(record, name, row) for name in (*REQUIRED[:3], "domain")}
        values["text"] = text_cell(record, "text", row)
        if empty := [name for name in REQUIRED[:3] if not values[name]]:
            raise InputError(f"row {row}, column {empty[0]} is empty. Fill it, or delete the row.")
        if not values["text"].strip():
            found.without_text.append(row)
            continue
        found.stimuli.append(Stimulus(**values))
        found.rows.append(row)
        if len(found.rows) > MAX_ROWS:
            raise InputError(f"it has more than {MAX_ROWS:,} stimuli, the limit.")
    if not found.stimuli:
        raise InputError("it has a header but no texts.")
    return found


def read_stimulus_file(source: TableSource, *, unique: bool = True) -> StimulusFile:
    with reading(source):
        found = _collect(open_table(source, REQUIRED, ["domain"]))
        if unique and (repeated := found.repeated_cells()):
            raise InputError(
                "rows {} and {} have the same concept, instance and form. ".format(*repeated[0])
                + "Delete one, or give it another instance."
            )
    return found


def read_stimuli(path: str | PathLike[str]) -> list[Stimulus]:
    """The rows of a CSV, TSV, JSON, JSON Lines or xlsx file, each with `.concept`, `.instance`,
    `.form`, `.text` and `.domain`. Rows without a text are left out."""
    return read_stimulus_file(path).stimuli
