"""The subspace of a label, fitted from labels and activations alone and never from the output."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from experiments.ask.method.design import FIT, Design, Rows
from stats.checks import Matrix, group_means
from stats.subspace import Basis, pca


class LabelSubspace(NamedTuple):
    basis: Basis
    """For two labels, the unit vector from the first one's mean to the second's. For more, the span
    of their centred means, with the last label on the positive side of the first."""
    means: Float[np.ndarray, "label width"]
    labels: Int[np.ndarray, " label"]
    """Those that occur in the fit."""

    def shifts(self, design: Design, rows: Rows) -> Float[np.ndarray, "chosen width"]:
        """From the mean of each row's label to that of its source's. A label that the fit has not
        seen counts as the mean of the others."""
        means = np.tile(self.means.mean(axis=0), (design.labels.max() + 1, 1))
        means[self.labels] = self.means
        return design.label_shifts(means, rows)


def fit_subspace(x: Matrix, design: Design, split: int = FIT) -> LabelSubspace:
    rows = design.rows(split)
    labels, codes = np.unique(design.labels[rows], return_inverse=True)
    means = group_means(x[rows].astype(np.float64), codes)
    # Means that differ only by rounding would give a direction of noise.
    if np.ptp(means, axis=0).max() <= 1e-6 * np.abs(means).max():
        return LabelSubspace(means[:0], means, labels)
    basis = pca(means).basis
    signs = np.where(basis @ (means[-1] - means[0]) < 0, -1, 1)
    return LabelSubspace(basis * signs[:, None], means, labels)
