"""The words that carry a label: each text has one, and it gives the text's label.

Any way to sort such words into labels can be read from a model, even that of a coin. So where a
label has several, the test has to be on words that the fit has not seen.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int
from scipy.sparse import csc_array
from scipy.stats import binom
from sklearn.feature_extraction.text import CountVectorizer

from experiments.method.examples import Codes, joined
from experiments.tables.splits.links import WORD

NO_WORD = -1

_MOST_ERRORS = 0.35  # as a share of those that a word would make if it said nothing
_MOST_OVERLAP = 0.1  # of a word's rows, with those of other carriers
_MOST_UNCOVERED = 0.1  # of the rows
_FEWEST_TO_HOLD_OUT = 3  # of one label's words: one for each split
_SHORTEST_STEM = 3

Words = Int[np.ndarray, " word"]


class Carriers(NamedTuple):
    words: Sequence[str]
    labels: Words
    """That of each word."""
    of_row: Codes
    """Each row's word, or NO_WORD."""

    @property
    def are_sorted_into_labels(self) -> bool:
        """Otherwise the label only says which word a text has."""
        return bool((np.bincount(self.labels) > 1).sum() > 1)

    def _stems(self) -> Words:
        """Words of one label share a stem if one begins the other, as dog does dogs."""
        keys = sorted(
            zip(self.labels, map(str.casefold, self.words), range(len(self.words)), strict=True)
        )
        stems, (label, stem, first) = np.arange(len(keys)), keys[0]
        for own_label, word, at in keys[1:]:
            if (
                own_label == label
                and len(stem) >= _SHORTEST_STEM
                and word.isalpha()
                and word.startswith(stem)
            ):
                stems[at] = first
            else:
                label, stem, first = own_label, word, at
        return stems

    def grouped(self, groups: Codes) -> Codes | None:
        """A group for each stem. The rows of a label with too few words keep their `groups`. None
        if that is so for all but one label."""
        stems = self._stems()
        can_hold_out = np.bincount(self.labels[np.unique(stems)]) >= _FEWEST_TO_HOLD_OUT
        if can_hold_out.sum() < 2:
            return None
        is_held = (self.of_row != NO_WORD) & can_hold_out[self.labels[self.of_row]]
        return joined(np.where(is_held, stems[self.of_row], len(stems) + groups))


def _counts(has: csc_array, codes: Codes) -> csc_array:
    """For each word, its number of rows with each code."""
    return has.T @ csc_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def _cover(has: csc_array, order: Words) -> Codes:
    """Each row's word, where the words take their rows in turn."""
    of_row = np.full(has.shape[0], NO_WORD)
    for word in order:
        rows = has.indices[has.indptr[word] : has.indptr[word + 1]]
        if (of_row[rows] != NO_WORD).mean() <= _MOST_OVERLAP:
            of_row[rows] = word
    return of_row


def _covers(has: csc_array, labels: Codes) -> Iterator[Codes]:
    """By the words that keep to one label. Some do so by chance, and stand in the way: rare ones
    in the second order, and common ones in the first."""
    counts = _counts(has, labels)
    totals, most = counts.sum(axis=1), counts.max(axis=1).toarray()
    share = np.bincount(labels)[counts.argmax(axis=1)] / len(labels)
    faithful = np.flatnonzero(totals - most <= _MOST_ERRORS * (1 - share) * totals)
    for key in (binom.logsf(most - 1, totals, share), totals):
        yield _cover(has, faithful[key[faithful].argsort()])


def _among(has: csc_array, names: np.ndarray, labels: Codes, groups: Codes) -> Carriers | None:
    crossing = (_counts(has, groups) > 0).sum(axis=1) > 1  # the others are held out already
    if not crossing.any():
        return None
    has, names = has[:, crossing], names[crossing]
    for of_row in _covers(has, labels):
        if (uncovered := (of_row == NO_WORD).mean()) <= _MOST_UNCOVERED:
            # Long texts have so many rare words that some cover them under any labels.
            shuffled = _covers(has, np.random.default_rng(0).permutation(labels))
            if min((at == NO_WORD).mean() for at in shuffled) > uncovered + 2 * _MOST_UNCOVERED:
                words = np.unique(of_row[of_row != NO_WORD])
                numbered = np.where(of_row == NO_WORD, NO_WORD, np.searchsorted(words, of_row))
                return Carriers(
                    names[words], _counts(has[:, words], labels).argmax(axis=1), numbered
                )
    return None


def find_carriers(texts: pd.Series, labels: Codes, groups: Codes) -> Carriers | None:
    """Single words, or else pairs of neighbours, that lie in several groups and fix the label."""
    for length in (1, 2):
        if texts.str.count(WORD).max() < length:
            break
        reader = CountVectorizer(
            token_pattern=WORD, ngram_range=(length, length), lowercase=False, binary=True
        )
        has = csc_array(reader.fit_transform(texts))
        if found := _among(has, reader.get_feature_names_out(), labels, groups):
            return found
    return None
