"""Ridge classifiers, and how well they transfer from one form to another."""

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from stats.checks import Labels, Matrix, as_matrix, encode
from stats.errors import InputError


def ridge_predict(
    train: Matrix, codes: Int[np.ndarray, " row"], test: Matrix, alpha: float = 0.1
) -> Int[np.ndarray, " test_row"]:
    """Classify `test` by ridge regression onto one-hot labels, standardised on `train`.

    When features outnumber rows, the system is solved in the dual, which is then the smaller.
    """
    if not alpha > 0:
        raise InputError(f"alpha must be above 0, not {alpha}.")
    mean = train.mean(axis=0)
    scale = np.where(np.ptp(train, axis=0) > 0, train.std(axis=0), np.inf)
    features = (train - mean) / scale
    classes = np.unique(codes)
    targets = (codes[:, None] == classes).astype(np.float64)
    prior = targets.mean(axis=0)
    rows, width = features.shape
    if width > rows:
        kernel = features @ features.T + alpha * np.eye(rows)
        weights = features.T @ np.linalg.solve(kernel, targets - prior)
    else:
        scatter = features.T @ features + alpha * np.eye(width)
        weights = np.linalg.solve(scatter, features.T @ (targets - prior))
    weights /= scale[:, None]
    return classes[((test - mean) @ weights + prior).argmax(axis=1)]


def cross_form_probe(
    x: ArrayLike, labels: Labels, forms: Labels, *, alpha: float = 0.1
) -> Float[np.ndarray, "source target"]:
    """Accuracy on each target form of a ridge classifier fitted on each source form.

    Forms are in sorted order. The diagonal would be training accuracy, and is NaN.

    >>> x = [[1, 0], [0, 1], [2, 0], [0, 2]]
    >>> cross_form_probe(x, ["a", "b", "a", "b"], ["en", "en", "fr", "fr"]).tolist()
    [[nan, 1.0], [1.0, nan]]
    """
    x = as_matrix(x)
    codes, form_codes = encode(labels, len(x)), encode(forms, len(x), "forms")
    count = form_codes.max() + 1
    if count < 2 or codes.max() < 1:
        raise InputError("A cross-form probe needs at least two forms and two labels.")
    accuracy = np.empty((count, count))
    for source in range(count):
        fitted = form_codes == source
        right = ridge_predict(x[fitted], codes[fitted], x, alpha) == codes
        accuracy[source] = np.bincount(form_codes, right) / np.bincount(form_codes)
    np.fill_diagonal(accuracy, np.nan)
    return accuracy
