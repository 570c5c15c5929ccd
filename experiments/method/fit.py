"""The subspace of a label, fitted from labels and activations alone and never from the output."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.spatial.distance import cdist

from experiments.method.examples import FIT, Examples, Rows
from experiments.method.pairs import PairedExamples
from stats.checks import Matrix, group_means
from stats.erasure import Eraser
from stats.subspace import Basis, pca

_DORMANT = 1e-4  # a direction with less than this share of the mean variance does not vary


class LabelSubspace(NamedTuple):
    basis: Basis
    """For two labels, the unit vector from the first one's mean to the second's. For more, the span
    of their centred means, with the last label on the positive side of the first."""
    means: Float[np.ndarray, "label width"]
    labels: Int[np.ndarray, " label"]
    """The categories that occur in the fit, or all the values of an ordered variable."""

    @property
    def eraser(self) -> Eraser:
        """It gives every label the same mean."""
        return Eraser.along(self.basis, self.means.mean(axis=0))

    def distances(self, x: Matrix) -> Float[np.ndarray, "row label"]:
        """Of each row from each label's mean, within the subspace."""
        return cdist(x @ self.basis.T, self.means @ self.basis.T)

    def confined_to(self, basis: Basis) -> "LabelSubspace":
        """In another subspace: the means keep only the differences that lie in it."""
        centre = self.means.mean(axis=0)
        means = centre + (self.means - centre) @ basis.T @ basis
        return LabelSubspace(_oriented(basis, means), means, self.labels)

    def shifts(
        self, examples: PairedExamples, rows: Rows, sources: Rows | None = None
    ) -> Float[np.ndarray, "chosen width"]:
        """From the mean of each row's label to that of its source's, by default the examples' own.
        A label that the fit has not seen counts as the mean of the others."""
        means = np.tile(self.means.mean(axis=0), (examples.labels.max() + 1, 1))
        means[self.labels] = self.means
        sources = examples.sources[rows] if sources is None else sources
        return means[examples.labels[sources]] - means[examples.labels[rows]]


def _oriented(basis: Basis, means: Float[np.ndarray, "label width"]) -> Basis:
    return basis * np.where(basis @ (means[-1] - means[0]) < 0, -1, 1)[:, None]


def varying_axes(x: Matrix) -> Basis:
    """The principal axes along which the rows vary, strongest first."""
    if not np.ptp(x, axis=0).any():
        return x[:0]
    axes = pca(x)
    return axes.basis[axes.variance > _DORMANT * axes.variance.sum() / x.shape[1]]


def fit_subspace(
    x: Matrix,
    examples: Examples,
    split: int = FIT,
    *,
    by_count: bool = False,
    rank: int | None = None,
) -> LabelSubspace:
    """The span of the labels' means, as a regression on the variable's features gives them.

    Every label weighs the same. With `by_count`, each counts as often as it occurs, since a rare
    one's mean is mostly noise, and the directions that then hardly vary are left out. `rank` is
    that of an ordered variable, in place of the highest that stays smooth.
    """
    rows = examples.rows(split)
    seen, codes, counts = np.unique(examples.labels[rows], return_inverse=True, return_counts=True)
    labels, variable = seen, examples.variable
    if ordered := examples.ordered:
        labels = np.arange(len(ordered.values))
        variable = replace(ordered, rank=rank) if rank else ordered.smooth_over(len(seen))
    features, weights = variable.encode(labels), np.sqrt(counts)[:, None]
    observed, fitted = group_means(x[rows].astype(np.float64), codes), labels.searchsorted(seen)
    means = features @ np.linalg.pinv(weights * features[fitted]) @ (weights * observed)
    # Means that differ only by rounding would give a direction of noise.
    if np.ptp(means, axis=0).max() <= 1e-6 * np.abs(means).max():
        return LabelSubspace(means[:0], means, labels)
    basis = varying_axes(means[fitted[codes]]) if by_count else pca(means).basis
    return LabelSubspace(_oriented(basis, means), means, labels)
