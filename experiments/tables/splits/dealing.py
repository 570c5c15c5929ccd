"""Deal a table's groups into the three splits, and give each row a source."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.method.checks import FEWEST_UNITS
from experiments.method.examples import FIT, TEST, VALIDATION, Codes, Examples, joined
from experiments.method.pairs import NO_SOURCE, PairedExamples
from experiments.report.wording import listed
from experiments.tables.layouts.answer_sets import meeting
from experiments.tables.rows import LabelledTexts
from experiments.tables.splits.carriers import NO_WORD, Carriers, find_carriers
from experiments.tables.splits.links import answer_codes, codes_of
from experiments.tables.splits.lookups import leaking, lookup_score, slots
from experiments.tables.splits.near_copies import with_near_copies
from stats.errors import InputError
from stats.variables import CATEGORIES

_DEALING = (FIT, TEST, VALIDATION, FIT, TEST)
_TEST_TURNS = np.flatnonzero(np.tile(_DEALING, FEWEST_UNITS) == TEST)
FEWEST_GROUPS = int(_TEST_TURNS[FEWEST_UNITS - 1]) + 1


class Grouping(NamedTuple):
    groups: Codes
    near_copies: int = 0
    """How many of the table's own groups were joined to another, because their texts are alike."""
    held_out: str = ""
    """Some of the words that carry the label, if they decide the groups."""
    not_held_out: str = ""
    """Some that still lie in several groups."""


def _given(table: pd.DataFrame, *columns: str) -> Codes:
    return joined(*(codes_of(table[name]) for name in (*columns, "text") if name in table))


def _trial_design(labels: Codes, groups: Codes) -> Examples:
    """Its seed is fixed, so that a table has the same groups in every run."""
    return Examples(labels, groups, _splits(labels, groups, 0))


def _with_enough_groups(by_word: Codes, *kept: Codes) -> Codes | None:
    together = (joined(by_word, groups) for groups in kept)
    return next((groups for groups in together if groups.max() + 1 >= FEWEST_GROUPS), None)


def _are_values(cells: Codes, texts: LabelledTexts) -> bool:
    """Whether each cell has one value of an ordered label. The probes hold those out anyway."""
    if texts.kind.name == CATEGORIES:
        return False
    values = pd.Series(texts.labels.codes)[cells != NO_WORD].groupby(cells[cells != NO_WORD])
    return values.nunique().max() == 1


def _holding_out(
    carriers: Carriers, texts: LabelledTexts, labels: Codes, found: Grouping
) -> Grouping:
    """Words may run through all of the table's groups, or all of its pairs, which then give way."""
    if _are_values(carriers.of_row, texts):
        return found
    table = texts.table
    left: Carriers | None = carriers
    if (by_word := carriers.grouped(found.groups)) is not None:
        kept = _with_enough_groups(by_word, found.groups, _given(table, "pair"))
        groups = by_word if kept is None else kept
        found = found._replace(groups=groups, held_out=listed(carriers.words))
        left = find_carriers(table["text"], labels, groups)
    if left and left.are_sorted_into_labels:
        return found._replace(not_held_out=listed(left.words))
    return found


def _words(texts: LabelledTexts) -> list[pd.Series]:
    return [*(texts.table[name] for name in texts.quoting_columns), *slots(texts.table["text"])]


def by_one_word(texts: LabelledTexts, design: Examples) -> float:
    """The best score of an ordered label's lookup from the word at one place."""
    if not design.ordered:
        return 0.0
    return max(lookup_score(codes_of(cells), design) for cells in _words(texts))


def _holding_out_words(texts: LabelledTexts, labels: Codes, found: Grouping) -> Grouping:
    table = texts.table
    if carriers := find_carriers(table["text"], labels, found.groups):
        return _holding_out(carriers, texts, labels, found)
    cells = [at for at in _words(texts) if not _are_values(codes_of(at), texts)]
    if carriers := leaking(cells, _trial_design(labels, found.groups)):
        regrouped = _holding_out(carriers, texts, labels, found)
        # The table's own groups may be holding out words that say more than these do.
        return found if regrouped.not_held_out else regrouped
    return found


def _holding_out_cells(texts: LabelledTexts, labels: Codes, given: Codes) -> Grouping:
    """Such as the document that a text comes from. A column that cannot be held out is a rival."""
    columns = texts.table[texts.other_columns].drop(columns=texts.quoting_columns)
    others = (columns[at] for at in columns if not _are_values(codes_of(columns[at]), texts))
    cells = leaking(others, _trial_design(labels, given))
    if cells is None or (groups := _with_enough_groups(cells.of_row, given)) is None:
        return Grouping(given)
    return Grouping(groups, held_out=listed(cells.words))


def _by_sentence(sentences: pd.Series, found: Grouping) -> Grouping:
    """Where each word is an example. Words run through all sentences, so none can be held out."""
    _, firsts, codes = np.unique(codes_of(sentences), return_index=True, return_inverse=True)
    if len(firsts) == 1:
        return found
    groups = with_near_copies(sentences.iloc[firsts], found.groups[firsts])[codes]
    return found._replace(groups=groups, near_copies=found.groups.max() - groups.max())


def make_groups(texts: LabelledTexts) -> Grouping:
    """Rows that share a group, a pair, nearly all of a text, or what carries the label."""
    labels = codes_of(pd.Series(texts.labels.variable.classes(texts.labels.codes)))
    found = _holding_out_cells(texts, labels, _given(texts.table, "group", "pair"))
    if texts.is_by_word:
        return _by_sentence(texts.table["text"], found)
    groups = with_near_copies(texts.table["text"], found.groups)
    found = found._replace(groups=groups, near_copies=found.groups.max() - groups.max())
    return _holding_out_words(texts, labels, found)


def _splits(labels: Codes, groups: Codes, seed: int) -> Codes:
    """Groups that hold the same labels are dealt in turn, so that every split has every label."""
    held = pd.Series(labels).groupby(groups).agg(lambda found: tuple(sorted(set(found))))
    order = np.lexsort([np.random.default_rng(seed).random(len(held)), codes_of(held)])
    return np.resize(_DEALING, len(held))[np.argsort(order)][groups]


def _pick(candidates: np.ndarray, preferred: list[np.ndarray], rng: np.random.Generator) -> int:
    """One of the rows, from those that meet as many of the preferences in turn as any does."""
    kept = np.ones(len(candidates), bool)
    for preference in preferred:
        if (kept & preference).any():
            kept &= preference
    return int(rng.choice(candidates[kept])) if len(candidates) else NO_SOURCE


def _sources(
    texts: LabelledTexts, labels: Codes, groups: Codes, splits: Codes, match: Codes, seed: int
) -> tuple[Codes, Codes]:
    """For each row, one with another label, and one with the same label in another group."""
    table, rng = texts.table, np.random.default_rng([seed, 1])
    foils = table["foil"] if "foil" in table else pd.Series("", index=table.index)
    answer, foil = answer_codes(table["answer"], foils)
    meets = meeting([*table["answer"], *foils], np.r_[answer, foil]) if texts.has_sets else np.equal
    pair = codes_of(table["pair"]) if "pair" in table else match
    sources, same_label = np.empty_like(labels), np.empty_like(labels)
    of_pair, of_match, of_label = (
        table.groupby([splits, codes]).indices for codes in (pair, match, labels)
    )
    for row, has_foil in enumerate(foils != ""):
        fits = of_pair[splits[row], pair[row]]
        if (labels[fits] == labels[row]).all():  # the rest of its pair has other words
            fits = of_match[splits[row], match[row]]
        fits = fits[labels[fits] != labels[row]]
        if not has_foil:  # the source's answer will stand in for it
            fits = fits[answer[fits] != answer[row]]
        sources[row] = _pick(fits, [meets(answer[fits], foil[row])], rng)
        alike = of_label[splits[row], labels[row]]
        preferred = [groups[alike] != groups[row], match[alike] == match[row]]
        same_label[row] = _pick(alike, preferred, rng)
    return sources, same_label


def make_design(
    texts: LabelledTexts, groups: Codes, match: str | None, seed: int
) -> PairedExamples:
    """Without answers, no row has a source."""
    table, first_row = texts.table, texts.table.index[0]
    matched = codes_of(texts.column(match)) if match else np.zeros(len(table), int)
    labels, _, variable, rounding = texts.labels
    if groups.max() < 2:
        raise InputError(
            f"Row {first_row} and all the others fall into only {groups.max() + 1} of the 3 groups "
            "that fitting, choosing and testing need. Rows that share a group, a pair or a text "
            "count as one group."
        )
    splits = _splits(labels, groups, seed)
    classes = variable.classes(labels)
    if len(set(classes[splits == FIT]) & set(classes[splits == TEST])) < 2:
        raise InputError(
            f"The labels lie in too few groups to be fitted on some and tested on others. Spread "
            f"each label, such as that of row {first_row}, over at least five groups."
        )
    sources = same_label = np.full(len(table), NO_SOURCE)
    if "answer" in table:
        sources, same_label = _sources(texts, labels, groups, splits, matched, seed)
    return PairedExamples(
        labels, groups, splits, sources, same_label, seed=seed, variable=variable, rounding=rounding
    )


def foil_texts(table: pd.DataFrame, design: PairedExamples) -> list[str]:
    """Each row's foil, or else its source's answer. A row with neither has an empty one."""
    given = table["foil"] if "foil" in table else [""] * len(table)
    foils = [
        foil or ("" if source == NO_SOURCE else table["answer"].iloc[source])
        for foil, source in zip(given, design.sources, strict=True)
    ]
    if not any(foils):
        raise InputError(
            f"Row {table.index[0]} has no foil, and like every row it has no source with another "
            "answer to stand in for one. Add a column foil."
        )
    return foils
