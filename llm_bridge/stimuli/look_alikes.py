"""Texts and labels that are not what they look like. They are kept as written, and named."""

import re
import unicodedata
from collections.abc import Iterator

import pandas as pd


def has_invisible_characters(text: str) -> bool:
    return not re.sub("[\n\t]", "", text).isprintable()


def _has_separate_accents(text: str) -> bool:
    return not unicodedata.is_normalized("NFC", text)


def text_notes(texts: pd.Series) -> Iterator[str]:
    """`texts` is indexed by row. A model reads other tokens in these than in what is seen."""
    for is_marked, what in (
        (has_invisible_characters, "an invisible character, such as a no-break space"),
        (_has_separate_accents, "an accent that is stored apart from its letter"),
    ):
        rows = texts.index[texts.map(is_marked)]
        if len(rows):
            count = f", as do {len(rows) - 1:,} more" if len(rows) > 1 else ""
            yield f"the text of row {rows[0]} has {what}{count}. The model gets it as written."
    if texts.str.startswith(" ").all():
        yield "every text starts with a space. The model gets it as written."


def _plain(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def label_notes(labels: pd.Series, column: str) -> Iterator[str]:
    """The first two labels that differ only in case, letter width or a final full stop."""
    first: dict[str, tuple[int, str]] = {}
    for row, label in labels.drop_duplicates().items():
        first_row, first_label = first.setdefault(_plain(label), (row, label))
        if first_label != label:
            yield (
                f"column {column} has {first_label!r} in row {first_row} and {label!r} in row "
                f"{row}, which count as two labels."
            )
            return
