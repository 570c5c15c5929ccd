"""A table without labels, whose columns a program reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from experiments.console import note
from experiments.tables.layouts.chats import MESSAGES
from experiments.tables.layouts.choosing import Layouts, expected_headers
from experiments.tables.rows import LabelledTexts, cells_in, named_columns
from llm_bridge.stimuli.cells import RowName, Unreadable
from llm_bridge.stimuli.table import (
    Record,
    Table,
    TableSource,
    all_headers,
    column_name,
    given_headers,
    kept_kinds,
    reading,
)
from stats.errors import InputError

_OPTIONAL = ("pair", "group")


class Row(Mapping[str, str]):
    """A row's cells as text, by their headers in any case."""

    def __init__(self, name: RowName, cells: Record) -> None:
        self.name, self.cells = name, cells

    def __getitem__(self, header: str) -> str:
        if header not in self:
            raise InputError(
                f"the table has no column {header!r}. Its columns are: {', '.join(self):.400}."
            )
        if isinstance(cell := self.cells[column_name(header)], Unreadable):
            raise InputError(f"column {header} {cell.why}.")
        return cell

    def __contains__(self, header: Any) -> bool:
        return column_name(header) in self.cells

    def get(self, header: str, default: Any = None) -> Any:
        return self[header] if header in self else default  # noqa: SIM401 (this is `get`)

    def __iter__(self) -> Iterator[str]:
        return iter(self.cells)

    def __len__(self) -> int:
        return len(self.cells)

    def with_cell_of(self, other: "Row", header: str) -> "Row":
        return Row(self.name, self.cells | {header: other.cells[header]})


class Columns(NamedTuple):
    texts: LabelledTexts
    """Still without a label."""
    rows: Sequence[Row]


def read_columns(
    source: TableSource,
    renamed: Mapping[str, str] | None,
    used: Sequence[str] = (),
    encoding: str | None = None,
    keep: str | Sequence[str] | None = None,
    on_text: Callable[[str, RowName], None] = lambda text, row: None,
) -> Columns:
    """As `read_texts`. Only the text, the pair and the group have a meaning of their own."""
    given, kept = given_headers(renamed, ("text", *_OPTIONAL, MESSAGES)), kept_kinds(keep)
    headers = all_headers(["text"], _OPTIONAL, given)
    headers.pop(MESSAGES, None)
    unreadable: dict[RowName, Record] = {}

    def cells_of(record: Record, row: RowName) -> dict[str, str]:
        cells = cells_in(record, row, headers, used)
        unreadable[row] = {name: cell for name, cell in record.items() if name not in cells}
        on_text(cells[headers["text"]], row)
        return cells

    with reading(source):
        expected = expected_headers(given, labelled=False)
        opened = Table(source, expected, alternatives=[MESSAGES], encoding=encoding)
        layouts = Layouts(opened, headers, given, kept)
        cells = layouts.read(cells_of, list(filter(None, opened.names)))  # the program may read any
        table = layouts.finish(named_columns(cells, headers))
        opened.remarks += layouts.notes
    for message in opened.notes:
        note(message)
    rows = [Row(name, own | unreadable[name]) for name, own in cells.to_dict("index").items()]
    return Columns(LabelledTexts(table, headers, opened.remarks), rows)
