"""Read and check a table of labelled texts. docs/ask.md describes its columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from experiments.console import note
from experiments.run_folder.files import USER_COLUMN
from llm_bridge.stimuli.look_alikes import label_notes, text_notes
from llm_bridge.stimuli.table import (
    Record,
    Table,
    TableSource,
    column_name,
    given_headers,
    label_cell,
    reading,
    text_cell,
)
from stats.errors import InputError, require_choice

REQUIRED = ("text", "label")
OPTIONAL = ("answer", "foil", "pair", "group")
MAX_ROWS = 20_000
MAX_LABELS = 200

_VERBATIM = ("text", "answer", "foil")


@dataclass(frozen=True)
class LabelledTexts:
    table: pd.DataFrame
    """Indexed by the user's row numbers. It has those of the six known columns that are filled,
    and every other one under `table.NAME`."""
    headers: Mapping[str, str]
    """The user's name for each known column."""

    @property
    def variable(self) -> str:
        return self.headers["label"]

    def column(self, header: str) -> pd.Series:
        """By the user's name for it."""
        names = {found: name for name, found in self.headers.items() if name in self.table}
        names |= {name.removeprefix(USER_COLUMN): name for name in self.other_columns}
        require_choice("column", column_name(header), names)
        return self.table[names[column_name(header)]]

    @property
    def other_columns(self) -> list[str]:
        return [name for name in self.table if name.startswith(USER_COLUMN)]

    @cached_property
    def quoting_columns(self) -> list[str]:
        """The other columns whose every cell is a part of its text, as that of a position is."""

        def quotes(name: str) -> bool:
            cells = self.table[name].str.replace(r"#\d+$", "", regex=True).str.strip()
            pairs = zip(cells, self.table["text"], strict=True)
            return all(cell and cell in text for cell, text in pairs)

        return list(filter(quotes, self.other_columns))


def _headers(given: Mapping[str, str]) -> dict[str, str]:
    # A column that was given another meaning loses its usual one.
    usual = {name: name for name in OPTIONAL if name not in given.values()}
    return {name: name for name in REQUIRED} | usual | dict(given)


def _row(record: Record, row: int, headers: Mapping[str, str], used: Sequence[str]) -> dict:
    values = {
        name: (text_cell if name in _VERBATIM else label_cell)(record, header, row)
        for name, header in headers.items()
    }
    for header, cell in record.items():
        # A cell that cannot be read matters only in a column that is used.
        if header not in headers.values() and (header in used or isinstance(cell, str)):
            values[USER_COLUMN + header] = text_cell(record, header, row)
    return values


def _without_empty_columns(table: pd.DataFrame, headers: Mapping[str, str]) -> pd.DataFrame:
    for name, header in headers.items():
        empty = table[name].str.strip() == ""
        if name in OPTIONAL and empty.all():
            table = table.drop(columns=name)
        elif name == "foil":
            table[name] = table[name].mask(empty, "")
        elif empty.any():
            raise InputError(
                f"row {empty.idxmax()}, column {header} is empty. Fill it, or delete the row."
            )
    return table


def _require_labels(labels: pd.Series) -> None:
    count = labels.nunique()
    if count == 1:
        raise InputError(
            f"every row, from row {labels.index[0]} on, has the label {labels.iloc[0]!r}. "
            "Give at least two labels."
        )
    if count > min(len(labels) / 2, MAX_LABELS):
        rarest = labels.map(labels.value_counts()).idxmin()
        raise InputError(
            f"its {len(labels)} rows have {count} labels, such as {labels[rarest]!r} in row "
            f"{rarest}. A label needs several rows, and there may be up to {MAX_LABELS} labels."
        )


def _require_contrasts(table: pd.DataFrame) -> None:
    if "foil" in table:
        if "answer" not in table:
            raise InputError("it has foils but no answers. Add a column answer.")
        if (same := table["answer"].str.strip() == table["foil"].str.strip()).any():
            raise InputError(
                f"row {same.idxmax()} has the same answer and foil. A foil is what the model "
                "would write under another label."
            )
    if "pair" in table:
        alone = table.groupby("pair")["label"].transform("nunique") == 1
        if alone.any():
            row = alone.idxmax()
            raise InputError(
                f"the pair {table['pair'][row]!r} of row {row} has only one label. "
                "Add a row with another label to it, or delete it."
            )


def read_texts(
    source: TableSource,
    renamed: Mapping[str, str] | None,
    used: Sequence[str] = (),
    encoding: str | None = None,
) -> LabelledTexts:
    """`renamed` gives the header of any known column, and `used` other columns that are needed."""
    given = given_headers(renamed, (*REQUIRED, *OPTIONAL))
    headers, used = _headers(given), [column_name(header) for header in used]
    required = list(dict.fromkeys([headers["text"], headers["label"], *given.values()]))
    verbatim = [header for name, header in headers.items() if name in _VERBATIM]
    with reading(source):
        opened = Table(source, required, encoding=encoding)
        rows = {}
        for row, record in opened.records(
            required, [*headers.values(), *used], text=headers["text"], verbatim=verbatim
        ):
            rows[row] = _row(record, row, headers, used)
            if len(rows) > MAX_ROWS:
                raise InputError(f"it has more than {MAX_ROWS:,} texts, the limit.")
        if not rows:
            raise InputError("it has a header but no texts.")
        table = pd.DataFrame(list(rows.values()), index=list(rows)).fillna("")
        opened.add_notes(text_notes(table["text"]))
        for name in [name for name in headers if name not in _VERBATIM]:
            opened.add_notes(label_notes(table[name], headers[name]))
        for message in opened.notes:  # before the checks, whose errors they may explain
            note(message)
        table = _without_empty_columns(table, headers)
        _require_labels(table["label"])
        _require_contrasts(table)
    return LabelledTexts(table, headers)
