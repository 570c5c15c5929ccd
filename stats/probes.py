"""Ridge classifiers, and how well they transfer from one form to another."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from stats.checks import Labels, Matrix, as_matrix, encode
from stats.errors import InputError


class _Ridge(NamedTuple):
    classes: Int[np.ndarray, " label"]
    weights: Float[np.ndarray, "label width"]
    biases: Float[np.ndarray, " label"]


def _fit_ridge(features: Matrix, codes: Int[np.ndarray, " row"], alpha: float) -> _Ridge:
    """Overwrites `features`: passes over them cost more than the solve. When features outnumber
    rows, the system is solved in the dual, which is then the smaller."""
    if not alpha > 0:
        raise InputError(f"alpha must be above 0, not {alpha}.")
    (rows, width), origin = features.shape, features[0].copy()
    features -= origin  # leaves a constant feature at exactly zero, which its mean would not
    mean = features.mean(axis=0)
    features -= mean
    variance = np.einsum("rw,rw->w", features, features) / rows
    scale = np.where(variance > 0, variance, np.inf) ** -0.5
    features *= scale
    classes = np.unique(codes)
    targets = (codes[:, None] == classes).astype(np.float64)
    prior = targets.mean(axis=0)
    if width > rows:
        kernel = features @ features.T + alpha * np.eye(rows)
        weights = np.linalg.solve(kernel, targets - prior).T @ features
    else:
        scatter = features.T @ features + alpha * np.eye(width)
        weights = np.linalg.solve(scatter, features.T @ (targets - prior)).T
    weights *= scale
    return _Ridge(classes, weights, prior - weights @ (origin + mean))


def ridge_predict(
    train: Matrix, codes: Int[np.ndarray, " row"], test: Matrix, alpha: float = 0.1
) -> Int[np.ndarray, " test_row"]:
    """Classify `test` by ridge regression onto one-hot labels, standardised on `train`."""
    fit = _fit_ridge(train.astype(np.float64), codes, alpha)
    return fit.classes[(test @ fit.weights.T + fit.biases).argmax(axis=1)]


def _transfer(x: Matrix, labels: Labels, forms: Labels, alpha: float) -> Matrix:
    codes, form_codes = encode(labels, len(x)), encode(forms, len(x), "forms")
    count = form_codes.max() + 1
    if count < 2 or codes.max() < 1:
        raise InputError("A cross-form probe needs at least two forms and two labels.")
    accuracy = np.empty((count, count))
    fits = [
        _fit_ridge(x[own], codes[own], alpha) for own in np.arange(count)[:, None] == form_codes
    ]
    scores, start = (x @ np.vstack([fit.weights for fit in fits]).T).T, 0  # one product for all
    for source, fit in enumerate(fits):
        own = scores[start : (start := start + len(fit.classes))] + fit.biases[:, None]
        right = fit.classes[own.argmax(axis=0)] == codes
        accuracy[source] = np.bincount(form_codes, right) / np.bincount(form_codes)
    np.fill_diagonal(accuracy, np.nan)
    return accuracy


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def cross_form_probe(
    x: ArrayLike, labels: Labels, forms: Labels, *, alpha: float = 0.1
) -> Float[np.ndarray, "*layer source target"]:
    """Accuracy on each target form of a ridge classifier fitted on each source form.

    Forms are in sorted order. The diagonal would be training accuracy, and is NaN.
    `[row, layer, width]` gives one matrix a layer, and shares the layers among the cores.

    >>> x = [[1, 0], [0, 1], [2, 0], [0, 2]]
    >>> cross_form_probe(x, ["a", "b", "a", "b"], ["en", "en", "fr", "fr"]).tolist()
    [[nan, 1.0], [1.0, nan]]
    """
    if np.ndim(x) != 3 or np.size(x) == 0:
        return _transfer(as_matrix(x), labels, forms, alpha)
    layers, blas = np.asarray(x).swapaxes(0, 1), _blas()

    def one(at: int) -> Matrix:
        return _transfer(as_matrix(layers[at], f"layer {at} of x"), labels, forms, alpha)

    # A layer's products are too small for several threads, so each thread takes whole layers.
    threads = max([1, *(library["num_threads"] for library in blas.info())])
    with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return np.stack(list(pool.map(one, range(len(layers)))))
