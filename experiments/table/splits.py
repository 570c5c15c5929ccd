"""Deal a table's groups into the three splits, and give each row a source."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from experiments.method.maps.design import FIT, NO_SOURCE, TEST, VALIDATION, Codes, Design
from experiments.table.rows import LabelledTexts
from stats.errors import InputError

DEALING = (FIT, TEST, VALIDATION, FIT, TEST)


def _codes(values: pd.Series) -> Codes:
    return pd.factorize(values)[0]


def _groups(table: pd.DataFrame) -> Codes:
    """Rows that share a group, a pair or a text must stay together."""
    rows = np.arange(len(table))
    shared = [_codes(table[name]) for name in ("group", "pair", "text") if name in table]
    firsts = np.concatenate([np.unique(codes, return_index=True)[1][codes] for codes in shared])
    links = coo_array((np.ones(len(firsts)), (np.tile(rows, len(shared)), firsts)), 2 * rows.shape)
    return connected_components(links, directed=False)[1]


def _splits(labels: Codes, groups: Codes, rng: np.random.Generator) -> Codes:
    """Groups that hold the same labels are dealt in turn, so that every split has every label."""
    held = pd.Series(labels).groupby(groups).agg(lambda found: tuple(sorted(set(found))))
    order = np.lexsort([rng.random(len(held)), _codes(held)])
    return np.resize(DEALING, len(held))[np.argsort(order)][groups]


def _pick(candidates: np.ndarray, preferred: list[np.ndarray], rng: np.random.Generator) -> int:
    """One of the rows, from those that meet as many of the preferences in turn as any does."""
    kept = np.ones(len(candidates), bool)
    for preference in preferred:
        if (kept & preference).any():
            kept &= preference
    return int(rng.choice(candidates[kept])) if len(candidates) else NO_SOURCE


def _sources(
    table: pd.DataFrame, labels: Codes, groups: Codes, splits: Codes, match: Codes, seed: int
) -> tuple[Codes, Codes]:
    """For each row, one with another label, and one with the same label in another group."""
    rng = np.random.default_rng([seed, 1])
    foils = table["foil"] if "foil" in table else pd.Series("", index=table.index)
    answer, foil = np.split(_codes(pd.concat([table["answer"], foils]).str.strip()), 2)
    pool = _codes(table["pair"]) if "pair" in table else match
    sources, same_label = np.empty_like(labels), np.empty_like(labels)
    of_pool, of_label = (table.groupby([splits, codes]).indices for codes in (pool, labels))
    for row, has_foil in enumerate(foils != ""):
        fits = of_pool[splits[row], pool[row]]
        fits = fits[labels[fits] != labels[row]]
        if not has_foil:  # the source's answer will stand in for it
            fits = fits[answer[fits] != answer[row]]
        sources[row] = _pick(fits, [answer[fits] == foil[row]], rng)
        alike = of_label[splits[row], labels[row]]
        preferred = [groups[alike] != groups[row], match[alike] == match[row]]
        same_label[row] = _pick(alike, preferred, rng)
    return sources, same_label


def make_design(texts: LabelledTexts, match: str | None, seed: int) -> Design:
    """Labels are numbered in sorted order. Without answers, no row has a source."""
    table, first_row = texts.table, texts.table.index[0]
    if match and "pair" in table:
        raise InputError("--match draws sources, and this table's pairs already name them.")
    matched = _codes(texts.column(match).str.strip()) if match else np.zeros(len(table), int)
    labels, groups = pd.factorize(table["label"], sort=True)[0], _groups(table)
    if groups.max() < 2:
        raise InputError(
            f"Row {first_row} and all the others fall into only {groups.max() + 1} of the 3 groups "
            "that fitting, choosing and testing need. Rows that share a group, a pair or a text "
            "count as one group."
        )
    splits = _splits(labels, groups, np.random.default_rng(seed))
    if len(set(labels[splits == FIT]) & set(labels[splits == TEST])) < 2:
        raise InputError(
            f"The labels lie in too few groups to be fitted on some and tested on others. Spread "
            f"each label, such as that of row {first_row}, over at least five groups."
        )
    sources = same_label = np.full(len(table), NO_SOURCE)
    if "answer" in table:
        sources, same_label = _sources(table, labels, groups, splits, matched, seed)
    return Design(labels, groups, splits, sources, same_label, seed)


def foil_texts(table: pd.DataFrame, design: Design) -> list[str]:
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
