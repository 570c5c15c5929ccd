"""Read and check a table of labelled texts. docs/ask.md describes its columns."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial

import pandas as pd

from experiments.console import note
from experiments.run_folder.files import USER_COLUMN
from experiments.tables.kinds import UNDECIDED, Kind, Labels
from experiments.tables.layouts.answer_sets import SETS, AnswerSets, members_in, require_apart
from experiments.tables.layouts.chats import MESSAGES
from experiments.tables.layouts.choosing import LAYOUT_NAMES, Layouts, expected_headers
from experiments.tables.layouts.words import WORD, WORD_END
from llm_bridge.stimuli.cells import RowName
from llm_bridge.stimuli.table import (
    MAX_LABEL,
    MAX_TEXT,
    Record,
    Table,
    TableSource,
    all_headers,
    column_name,
    given_headers,
    kept_kinds,
    reading,
    require_filled,
    text_cell,
)
from llm_bridge.stimuli.tidy import label_gist, quotes_texts
from stats.errors import InputError, require_choice
from stats.variables import CATEGORIES, MOST_LABELS

REQUIRED = ("text", "label")
OPTIONAL = ("answer", "foil", "pair", "group")
OF_LAYOUTS = (MESSAGES, WORD, WORD_END)
_LABELS = ("label", "pair", "group")


@dataclass(frozen=True)
class LabelledTexts:
    table: pd.DataFrame
    """Indexed by the user's row numbers. It has those of the six known columns that are filled,
    any that its layout adds, and every other one under `table.NAME`."""
    headers: Mapping[str, str]
    """The user's name for each known column."""
    notes: Sequence[str] = ()
    """How the table was read and tidied."""
    kind: Kind = field(default_factory=partial(Kind, CATEGORIES))

    @cached_property
    def labels(self) -> Labels:
        return self.kind.labels(self.table["label"])

    @property
    def variable(self) -> str:
        return self.headers["label"]

    @property
    def has_sets(self) -> bool:
        return not self.headers.keys().isdisjoint(SETS)

    @property
    def is_by_word(self) -> bool:
        return WORD_END in self.table

    @property
    def wording(self) -> pd.Series:
        """What the baseline of the words alone is given. It ignores case, so a word also gets a
        number for its exact spelling."""
        if not self.is_by_word:
            return self.table["text"]
        return self.table[WORD] + " spelling" + pd.factorize(self.table[WORD])[0].astype(str)

    def members(self, cell: str) -> list[str]:
        """Of a cell of `answer` or `foil`."""
        return members_in(cell) if self.has_sets else [cell] if cell else []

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
        return [at for at in self.other_columns if quotes_texts(self.table[at], self.table["text"])]


def cells_in(record: Record, row: RowName, headers: Mapping[str, str], used: Sequence[str]) -> dict:
    """The cells under their headers. One that cannot be read matters only if its column is used."""
    limits = {header: MAX_TEXT for header, cell in record.items() if isinstance(cell, str)}
    limits |= dict.fromkeys([*used, *headers.values()], MAX_TEXT)
    limits |= {headers[name]: MAX_LABEL for name in _LABELS if name in headers}
    names = [name for name in record if name in limits]
    return {header: text_cell(record, header, row, limits[header]) for header in names}


def _require_labels(labels: pd.Series) -> None:
    if labels.nunique() == 1:
        raise InputError(
            f"every row, from row {labels.index[0]} on, has the label {labels.iloc[0]!r}. "
            "Give at least two labels."
        )


def _require_contrasts(texts: LabelledTexts) -> None:
    table = texts.table
    if "foil" in table:
        if "answer" not in table:
            raise InputError("it has foils but no answers. Add a column answer.")
        if texts.has_sets:
            require_apart(table)
        if (same := table["answer"] == table["foil"]).any():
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


def named_columns(cells: pd.DataFrame, headers: Mapping[str, str]) -> pd.DataFrame:
    """The known columns that are filled, under their names, and then the others."""
    known = {
        name: header for name, header in headers.items() if header in cells and name not in SETS
    }
    others = {USER_COLUMN + header: header for header in cells if header not in known.values()}
    filled = {name: at for name, at in known.items() if name in REQUIRED or cells[at].any()}
    for name, header in filled.items():
        if name != "foil":
            require_filled(cells[header])
    return pd.DataFrame({name: cells[at] for name, at in (filled | others).items()}).astype(str)


def read_texts(
    source: TableSource,
    renamed: Mapping[str, str] | None,
    used: Sequence[str] = (),
    encoding: str | None = None,
    keep: str | Sequence[str] | None = None,
    on_text: Callable[[str, RowName], None] = lambda text, row: None,
    kind: Kind = UNDECIDED,
) -> LabelledTexts:
    """`renamed` gives the header of any known column, and `used` other columns that are needed.
    `on_text` sees each text as it is read, and may refuse it."""
    given = given_headers(renamed, (*REQUIRED, *OPTIONAL, *SETS, *LAYOUT_NAMES))
    kept = kept_kinds(keep)
    headers, used = all_headers(REQUIRED, OPTIONAL, given), [column_name(at) for at in used]
    headers = {name: header for name, header in headers.items() if name in REQUIRED + OPTIONAL}
    labels: set[str] = set()

    def cells_of(record: Record, row: RowName) -> dict[str, str]:
        cells = cells_in(sets.take(record, row), row, headers, used)
        if kind.takes_for_a_class(cells[headers["label"]]):
            labels.add(label_gist(cells[headers["label"]], kept))
        if len(labels) > MOST_LABELS:
            raise InputError(
                f"by row {row} it has more than {MOST_LABELS} labels, the limit. A label is a "
                "class that several rows share."
            )
        on_text(cells[headers["text"]], row)
        return cells

    with reading(source):
        opened = Table(
            source, expected_headers(given), alternatives=LAYOUT_NAMES, encoding=encoding
        )
        sets, layouts = AnswerSets(given, opened.names), Layouts(opened, headers, given, kept)
        cells = layouts.read(cells_of, used)
        sets.put(cells, headers, kept)
        table = layouts.finish(named_columns(cells, headers))
        opened.remarks += sets.notes + layouts.notes
        _require_labels(table["label"])
        texts = LabelledTexts(table, headers, opened.remarks, kind.decided_by(table["label"]))
        texts.labels  # noqa: B018 (a mistake in them is an error of reading)
        for message in opened.notes:
            note(message)
        _require_contrasts(texts)
    return texts
