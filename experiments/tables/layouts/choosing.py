"""Which layouts a table has. One that reads without any keeps its meaning, unless `--column` asks
for a layout or its texts are lists."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import pandas as pd

from experiments.tables.layouts.chats import MESSAGES, Chats, is_chat
from experiments.tables.layouts.layout import Examples, Layout
from experiments.tables.layouts.minimal_pairs import SOURCE, SOURCE_LABEL, MinimalPairs, look_paired
from experiments.tables.layouts.words import Words, has_words
from llm_bridge.stimuli.cells import RowName
from llm_bridge.stimuli.table import Record, Table
from stats.errors import InputError

LAYOUT_NAMES = (MESSAGES, SOURCE, SOURCE_LABEL)
MAX_ROWS = 20_000
_ROWS_TO_LOOK_AT = 20


def expected_headers(given: Mapping[str, str], *, labelled: bool = True) -> list[str]:
    """Those that a file's header is looked for by."""
    if "text" in given and MESSAGES in given:
        raise InputError("--column names both text and messages. A table has one of them.")
    label = [] if SOURCE in given or not labelled else [given.get("label", "label")]
    text = given.get("text", given.get(MESSAGES, "text"))
    return list(dict.fromkeys([text, *label, *given.values()]))


def _most(findings: Iterable[bool]) -> bool:
    """So that a damaged row gets its own message, even if it is the first."""
    found = list(findings)
    return sum(found) >= max(1, len(found) / 2)


def _split(layout: Layout, rows: Examples) -> Examples:
    for row, record in rows:
        yield from layout.examples(record, row)


class Layouts:
    """A table may have several, as a pair of chats does. This changes `headers` to suit them."""

    def __init__(
        self, table: Table, headers: dict[str, str], given: Mapping[str, str], keep: Collection[str]
    ) -> None:
        """`given` is from `--column`."""
        self._table, self._headers, self._keep = table, headers, keep
        self.notes: list[str] = []
        rows, names = table.first_records(_ROWS_TO_LOOK_AT), table.names
        free = {at: at for at in LAYOUT_NAMES if at in names and at not in given.values()}
        found = free | dict(given)
        if MESSAGES in given or (MESSAGES in free and "text" not in {*names, *given}):
            headers["text"] = found[MESSAGES]
        label = headers.get("label", "")  # a program's table has none, and no layout but chats
        texts, labels, sources = (
            [row.get(at, "") for row in rows] for at in (headers["text"], label, SOURCE)
        )
        self._required = [headers["text"], *given.values()]
        self._each: list[Layout] = []
        has_label = label in names
        looks_paired = label and SOURCE in free and _most(map(look_paired, texts, sources))
        if SOURCE in given or (looks_paired and not has_label):
            source, source_label = found[SOURCE], found.get(SOURCE_LABEL)
            self._each.append(MinimalPairs(headers, source, source_label, has_label=has_label))
        elif label:
            self._required.insert(1, label)
            if looks_paired:
                self.notes.append(
                    "source is an ordinary column, since there is a label. --column source=source "
                    "would read it as the other text of a pair."
                )
        if headers["text"] == found.get(MESSAGES) or _most(map(is_chat, texts)):
            self._each.append(Chats(headers, keep))
        elif label and not self._each and _most(map(has_words, texts, labels)):
            self._each.append(Words(headers))

    def _examples(self, record: Record, row: RowName) -> Examples:
        found: Examples = iter([(row, record)])
        for layout in self._each:
            found = _split(layout, found)
        return found

    def read(
        self, cells_of: Callable[[Record, RowName], dict[str, str]], others: Sequence[str]
    ) -> pd.DataFrame:
        """As `Table.read`, with a row for each example."""
        return self._table.read(
            self._headers,
            list(dict.fromkeys(self._required)),
            cells_of,
            others=others,
            keep=self._keep,
            limit=(MAX_ROWS, self._each[-1].unit if self._each else Layout.unit),
            examples_in=self._examples,
        )

    def finish(self, table: pd.DataFrame) -> pd.DataFrame:
        for layout in reversed(self._each):
            table = layout.finish(table)
            self.notes += layout.notes
        return table
