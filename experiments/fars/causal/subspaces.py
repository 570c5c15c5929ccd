"""The concept subspaces that are patched and ablated, and the rows that each is fitted on."""

from collections.abc import Iterable

import numpy as np

from experiments.fars.causal.donors import Rows
from experiments.fars.design import PARTS, Design, DesignError, RowMask
from experiments.fars.geometry.folds import Fold
from experiments.method.examples import FIT, NO_SPLIT, Codes, Examples
from experiments.method.fit import fit_subspace
from stats.checks import Matrix
from stats.edits import Edit, Intervention
from stats.subspace import Basis


def label_basis(x: Matrix, labels: Codes, design: Design, fitted: RowMask | None = None) -> Basis:
    """Of the concepts or of the forms. By default it is fitted on every row, as in the paper."""
    splits = np.full(len(x), FIT) if fitted is None else np.where(fitted, FIT, NO_SPLIT)
    examples = Examples(labels, design.item, splits)
    if len(set(labels[examples.rows(FIT)])) < 2:
        raise DesignError("A concept subspace needs two concepts among the rows it is fitted on.")
    if not len(basis := fit_subspace(x, examples).basis):
        raise DesignError("The centroids are all the same, so they span no subspace.")
    return basis


def concept_basis(x: Matrix, design: Design, k: int, fitted: RowMask | None = None) -> Basis:
    return label_basis(x, design.concept, design, fitted)[:k]


def held_out_rows(design: Design, targets: Rows) -> list[RowMask]:
    """For each part of the targets, the rows of the other parts and the other forms."""
    other_forms = design.form != design.form[targets[0]]
    return [other_forms & (design.part != part) for part in range(PARTS)]


def strict_bases(x: Matrix, design: Design, targets: Rows, k: int) -> list[Basis]:
    """For each part of the targets, a fit without their form, and without their or their donors'
    part. A target is in one part and its donor in the next, so the third is left to fit on."""
    thirds = [Fold((part + 2) % PARTS, design.form[targets[0]]) for part in range(PARTS)]
    return [concept_basis(x, design, k, fold.fitted(design)) for fold in thirds]


def by_part(edits: Iterable[Edit], design: Design, targets: Rows) -> Intervention:
    """Each part of the targets gets an edit of its own."""
    return tuple(edit.only_at(design.part[targets] == part) for part, edit in enumerate(edits))
