"""Both texts of a minimal pair in one row. They become two examples, one after the other."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from operator import eq

import numpy as np
import pandas as pd

from experiments.method.examples import joined
from experiments.report.wording import counted, listed
from experiments.run_folder.files import USER_COLUMN
from experiments.tables.layouts.layout import Examples, Layout
from llm_bridge.stimuli.cells import RowName
from llm_bridge.stimuli.table import Record
from llm_bridge.stimuli.tidy import quotes_texts
from stats.errors import InputError

SOURCE, SOURCE_LABEL = "source", "source_label"

_FEWEST_A_LABEL = 5  # examples, so that every split can have one
_NAMED_ANSWERS = 3
_COMPARED = 300  # characters


def look_paired(text: object, source: object) -> bool:
    """A column called source may as well say where a text is from."""
    return (
        SequenceMatcher(None, str(text)[:_COMPARED], str(source)[:_COMPARED], False).ratio() > 0.5
    )


def _differing(own: Sequence[str], other: Sequence[str]) -> tuple[str, str]:
    """What is left of each without the start and the end that they share.

    >>> _differing("The boy here", "The boys here"), _differing(["a", "cat"], ["a", "rat"])
    (('', 's'), ('cat', 'rat'))
    """
    start = sum(takewhile(bool, map(eq, own, other)))
    end = sum(takewhile(bool, map(eq, own[start:][::-1], other[start:][::-1])))
    return "".join(own[start : len(own) - end]), "".join(other[start : len(other) - end])


def _of_partners(cells: pd.Series) -> pd.Series:
    return pd.Series(cells.to_numpy()[np.arange(len(cells)) ^ 1], cells.index)


def _with_changed_quotes(cells: pd.Series, texts: pd.Series) -> pd.Series:
    """Where a cell quotes the words that change, the source's quotes what they become."""
    quotes, words = cells.tolist(), texts.str.findall(r"\w+|\W").tolist()
    for at in range(1, len(quotes), 2):
        own, other = _differing(words[at - 1], words[at])
        if own and other:
            parts = re.split(rf"(?<!\w){re.escape(own)}(?!\w)", quotes[at], maxsplit=1)
            quotes[at] = other.join(parts)
    return pd.Series(quotes, cells.index)


def _classes_of_answers(table: pd.DataFrame) -> pd.Series:
    """Answers that the same change of the text calls for are one label, as goes and has are when a
    noun loses its s. The text need not say which verb will come, so a label for each would mislead.
    """
    answers, texts = table["answer"], table["text"]
    changes = pd.Series(map(_differing, texts, _of_partners(texts)))
    classes = joined(pd.factorize(answers)[0], pd.factorize(changes)[0])
    if (classes[::2] == classes[1::2]).any() or 2 * (classes.max() + 1) > answers.nunique():
        return answers

    def name(own: pd.Series) -> str:
        return "/".join(own.value_counts().index[:_NAMED_ANSWERS].str.strip())

    return answers.groupby(classes).transform(name)


class MinimalPairs(Layout):
    def __init__(
        self, headers: dict[str, str], source: str, source_label: str | None, *, has_label: bool
    ) -> None:
        """`source` and `source_label` are headers."""
        super().__init__(headers)
        self._source, self._source_label, self._has_label = source, source_label, has_label
        if source_label and not has_label:
            raise InputError(f"it has {source_label} but no label. Add a column label.")

    def examples(self, record: Record, row: RowName) -> Examples:
        text, label = self.headers["text"], self.headers["label"]
        own = {
            at: cell for at, cell in record.items() if at not in (self._source, self._source_label)
        }
        own |= {text: record[text], label: record[label] if self._has_label else text}
        other = {text: record[self._source]}
        if self._source_label or not self._has_label:
            other[label] = record[self._source_label] if self._source_label else self._source
        if not str(other[text]).strip():
            raise InputError(
                f"row {row}, column {self._source} is empty. Fill it, or delete the row."
            )
        yield f"{row} (text)", own
        yield f"{row} (source)", own | other

    def _without_twins(self, table: pd.DataFrame) -> pd.DataFrame:
        """Published tables have a few."""
        is_twin = table["text"] == _of_partners(table["text"])
        if is_twin.all():
            raise InputError(f"every row has the same {self.headers['text']} and {self._source}.")
        if is_twin.any():
            self.notes.append(
                f"left out {counted(is_twin.sum() // 2, 'row')} whose two texts are the same, "
                f"first row {table['pair'][is_twin].iloc[0]}."
            )
        return table[~is_twin].copy()

    def _with_answers_exchanged(self, table: pd.DataFrame) -> pd.DataFrame:
        if "answer" not in table:
            return table
        if "foil" not in table:
            self.notes.append(
                f"without a column foil, {self._source} has no answer of its own, so "
                f"{self.headers['answer']} is not used."
            )
            return table.drop(columns="answer")
        if (is_empty := table["foil"] == "").any():
            raise InputError(
                f"row {table['pair'][is_empty].iloc[0]} has no foil, which is its source's answer."
            )
        sources = table.index[1::2]
        table.loc[sources, ["answer", "foil"]] = table.loc[sources, ["foil", "answer"]].to_numpy()
        return table

    def _labels_from_answers(self, table: pd.DataFrame) -> pd.Series:
        labels = _classes_of_answers(table)
        if labels.nunique() * _FEWEST_A_LABEL > len(labels):
            raise InputError(
                f"its {len(labels) // 2} rows have {labels.nunique()} answers and foils, too many "
                "to stand in for labels. Add the columns label and source_label."
            )
        self.headers["label"] = self.headers["answer"]
        grouped = "" if labels.equals(table["answer"]) else ", grouped by the change in the text"
        self.notes.append(f"the labels are the answers{grouped}: {listed(labels.unique())}.")
        return labels

    def _with_sources_labelled(self, table: pd.DataFrame) -> pd.Series:
        """By the rows that have the source's answer, or else with the other one of two labels."""
        labels, own = table["label"].copy(), table[::2]
        names = own["label"].unique()
        found = own["label"].map(
            dict(zip(names, names[::-1], strict=True)) if len(names) == 2 else {}
        )
        how = "the other one of the two labels"
        if "answer" in table and own["label"].equals(own["answer"]):
            found, how = own["foil"], "its answer as its label"
        elif "answer" in table and own.groupby("answer")["label"].nunique().max() == 1:
            by_answer = own["foil"].map(own.groupby("answer")["label"].first())
            found, how = by_answer.where(by_answer.notna(), found), "the label that its answer has"
        if (is_unknown := found.isna() | (found == own["label"])).any():
            raise InputError(
                f"row {own['pair'][is_unknown].iloc[0]} does not say which label its "
                f"{self._source} has. Add a column source_label, or leave out the label."
            )
        self.notes.append(f"each {self._source} has {how}.")
        labels.iloc[1::2] = found.to_numpy()
        return labels

    def finish(self, table: pd.DataFrame) -> pd.DataFrame:
        if "pair" in table and "group" not in table:
            table["group"] = table["pair"]
        table["pair"] = [row.split()[0] for row in table.index]
        table = self._with_answers_exchanged(self._without_twins(table))
        for name in [at for at in table if at.startswith(USER_COLUMN)]:
            if quotes_texts(table[name][::2], table["text"][::2]):
                table[name] = _with_changed_quotes(table[name], table["text"])
        if self._has_label and not self._source_label:
            table["label"] = self._with_sources_labelled(table)
        elif not self._has_label and "answer" in table:
            table["label"] = self._labels_from_answers(table)
        return table
