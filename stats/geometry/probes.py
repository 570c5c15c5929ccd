"""Ridge classifiers, and how well they transfer from one form to another."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from stats.checks import (
    SMALLEST,
    Labels,
    Matrix,
    as_matrix,
    as_numpy,
    encode,
    encode_classes,
    one_hot,
    real_number,
    require_measurable,
)
from stats.errors import InputError

# Outside these, rounding outweighs either the penalty or the data.
_LOWEST_ALPHA, _HIGHEST_ALPHA = 1e-10, 1e10

Codes = Int[np.ndarray, " row"]


class Ridges:
    """Ridge regressions onto one-hot labels, each standardised on its own training rows of `x`.

    The scores of the rows `tested` are linear in the labels, so any number of labellings share the
    work. When features outnumber rows, the system is solved in the dual, which is the smaller.
    """

    def __init__(
        self, x: Matrix, trained: Sequence[np.ndarray], tested: np.ndarray | slice, alpha: float
    ) -> None:
        alpha = real_number(alpha, "alpha", _LOWEST_ALPHA, _HIGHEST_ALPHA)
        sizes = np.array([len(rows) for rows in trained])
        # A smaller fit is padded with its first row, which then has no weight.
        self._is_real = np.arange(sizes.max()) < sizes[:, None]
        self._rows = np.repeat([[rows[0]] for rows in trained], sizes.max(), axis=1)
        self._rows[self._is_real] = np.concatenate(trained)
        self._shares = self._is_real / sizes[:, None]
        # Measured from a row, a large offset costs no digits and a constant feature is exactly 0.
        origins = x[self._rows[:, :1]].astype(np.float64)
        features, queries = x[self._rows] - origins, x[tested] - origins[0]
        means = self._shares[:, None] @ features
        features -= means
        features[~self._is_real] = 0
        variance = np.einsum("frw,frw->fw", features, features)[:, None] / sizes[:, None, None]
        if (is_tiny := variance[:, 0] < SMALLEST**2).any():
            require_measurable(np.ptp(features.swapaxes(1, 2)[is_tiny], axis=1), "A column of x")
        scales = 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
        features *= scales
        centres, columns = origins - origins[0] + means, features.swapaxes(1, 2)
        _, rows, width = features.shape
        if width > rows:
            self._solved = np.linalg.inv(features @ columns + alpha * np.eye(rows))
            features *= scales
            products = (features.reshape(-1, width) @ queries.T).reshape(len(sizes), rows, -1)
            self._queries = (products - features @ centres.swapaxes(1, 2)).swapaxes(1, 2)
        else:
            self._solved = np.linalg.solve(columns @ features + alpha * np.eye(width), columns)
            self._queries = (queries - centres) * scales

    def predict(self, codes: Codes) -> Int[np.ndarray, "fit tested"]:
        """`codes` labels every row of `x`. A fit never names a label that it has not seen."""
        targets = one_hot(codes[self._rows].ravel()).reshape(*self._rows.shape, -1)
        priors = self._shares[:, None] @ targets
        weights = self._solved @ ((targets - priors) * self._is_real[..., None])
        return (self._queries @ weights + np.where(priors > 0, priors, -np.inf)).argmax(axis=2)


def cross_form_accuracies(
    x: Matrix, labellings: Sequence[Codes], forms: Codes, alpha: float
) -> Float[np.ndarray, "labelling source target"]:
    """`cross_form_probe` for several labellings at once. Every form's code must occur."""
    if not (forms.any() and labellings[0].any()):
        raise InputError("A cross-form probe needs at least two forms and two labels.")
    members = one_hot(forms)
    ridges = Ridges(x, [np.flatnonzero(rows) for rows in members.T], slice(None), alpha)
    right = np.stack([ridges.predict(codes) == codes for codes in labellings])
    accuracy = right @ members / members.sum(axis=0)
    return np.where(np.eye(members.shape[1], dtype=bool), np.nan, accuracy)


def _transfer(x: np.ndarray, name: str, labels: Labels, forms: Labels, alpha: float) -> Matrix:
    x = as_matrix(x, name)
    codes, form_codes = encode_classes(labels, len(x)), encode(forms, len(x), "forms")
    return cross_form_accuracies(x, [codes], form_codes, alpha)[0]


def cross_form_probe(
    x: ArrayLike, labels: Labels, forms: Labels, *, alpha: float = 0.1
) -> Float[np.ndarray, "*layer source target"]:
    """Accuracy on each target form of a ridge classifier fitted on each source form.

    Forms are in sorted order. The diagonal would be training accuracy, and is NaN.
    `[row, layer, width]` gives one matrix a layer.

    >>> x = [[1, 0], [0, 1], [2, 0], [0, 2]]
    >>> cross_form_probe(x, ["a", "b", "a", "b"], ["en", "en", "fr", "fr"]).tolist()
    [[nan, 1.0], [1.0, nan]]
    """
    x = as_numpy(x, "x")
    if x.ndim != 3 or x.size == 0:
        return _transfer(x, "x", labels, forms, alpha)
    layers = enumerate(x.swapaxes(0, 1))
    return np.stack(
        [_transfer(rows, f"layer {at} of x", labels, forms, alpha) for at, rows in layers]
    )
