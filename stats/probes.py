"""Ridge classifiers, and how well they transfer from one form to another."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from stats.checks import (
    SMALLEST,
    Labels,
    Matrix,
    as_matrix,
    as_numpy,
    encode,
    encode_classes,
    real_number,
    require_measurable,
)
from stats.errors import InputError

# Outside these, rounding outweighs either the penalty or the data.
_LOWEST_ALPHA, _HIGHEST_ALPHA = 1e-10, 1e10


class _Ridge(NamedTuple):
    classes: Int[np.ndarray, " label"]
    weights: Float[np.ndarray, "label width"]
    origin: Float[np.ndarray, " width"]
    """A training row. Rows are measured from it, so that a large offset costs no digits."""
    at_origin: Float[np.ndarray, " label"]


def _fit_ridge(
    x: np.ndarray, codes: Int[np.ndarray, " row"], alpha: float, scratch: Matrix
) -> _Ridge:
    """Passes over the features cost more than the solve, so they are made in place in `scratch`.
    When features outnumber rows, the system is solved in the dual, which is then the smaller."""
    alpha = real_number(alpha, "alpha", _LOWEST_ALPHA, _HIGHEST_ALPHA)
    rows, width = x.shape
    features = scratch[:rows]
    features[:] = x
    origin = features[0].copy()
    features -= origin  # leaves a constant feature at exactly zero, which its mean would not
    mean = np.full(rows, 1 / rows) @ features
    features -= mean
    variance = np.einsum("rw,rw->w", features, features) / rows
    require_measurable(np.ptp(features[:, variance < SMALLEST**2], axis=0), "A column of x")
    scale = 1 / np.sqrt(np.where(variance > 0, variance, np.inf))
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
    return _Ridge(classes, weights, origin, prior - weights @ mean)


def _predict(fit: _Ridge, x: np.ndarray) -> Int[np.ndarray, " row"]:
    return fit.classes[((x - fit.origin) @ fit.weights.T + fit.at_origin).argmax(axis=1)]


def ridge_predict(
    train: Matrix, codes: Int[np.ndarray, " row"], test: Matrix, alpha: float = 0.1
) -> Int[np.ndarray, " test_row"]:
    """Classify `test` by ridge regression onto one-hot labels, standardised on `train`."""
    return _predict(_fit_ridge(train, codes, alpha, np.empty(train.shape)), test)


def _predict_all(
    fits: Sequence[_Ridge], x: np.ndarray, norms: Float[np.ndarray, " row"]
) -> Iterator[Int[np.ndarray, " row"]]:
    """As `_predict` for each fit, from one product in the precision of `x`. A row whose two best
    scores are closer than rounding could have moved them is scored again in float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        every = np.concatenate([fit.weights for fit in fits], dtype=x.dtype) @ x.T
    every[~np.isfinite(every)] = np.nan  # which is unsure
    ends = np.cumsum([len(fit.classes) for fit in fits])[:-1]
    # Twice the worst error of a dot product, for vectors of norm one.
    rounding = (x.shape[1] + 2) * np.finfo(x.dtype).eps
    for fit, products in zip(fits, np.split(every, ends), strict=True):
        scores = products + (fit.at_origin - fit.weights @ fit.origin)[:, None]
        guesses = fit.classes[scores.argmax(axis=0)]
        slack = rounding * np.einsum("lw,lw->l", fit.weights, fit.weights).max() ** 0.5 * norms
        unsure = (scores >= scores.max(axis=0) - slack).sum(axis=0) != 1
        guesses[unsure] = _predict(fit, x[unsure])
        yield guesses


def _with_norms(x: np.ndarray, name: str) -> tuple[np.ndarray, Float[np.ndarray, " row"]]:
    """Float32 stays as it is, if its size leaves products far from the ends of its range."""
    if x.dtype == np.float32 and x.ndim == 2 and x.size:
        norms = np.sqrt(np.einsum("rw,rw->r", x, x))
        if ((norms > 1e-9) & (norms < 1e9)).all():
            return x, norms
    x = as_matrix(x, name)
    return x, np.sqrt(np.einsum("rw,rw->r", x, x))


def _transfer(x: np.ndarray, name: str, labels: Labels, forms: Labels, alpha: float) -> Matrix:
    x, norms = _with_norms(x, name)
    codes, form_codes = encode_classes(labels, len(x)), encode(forms, len(x), "forms")
    sizes = np.bincount(form_codes)
    if len(sizes) < 2 or codes.max() < 1:
        raise InputError("A cross-form probe needs at least two forms and two labels.")
    scratch = np.empty((sizes.max(), x.shape[1]))
    members = np.arange(len(sizes))[:, None] == form_codes
    fits = [_fit_ridge(x[in_form], codes[in_form], alpha, scratch) for in_form in members]
    guesses = np.stack(list(_predict_all(fits, x, norms)))
    accuracy = (guesses == codes).astype(float) @ members.T / sizes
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
    x = as_numpy(x, "x")
    if x.ndim != 3 or x.size == 0:
        return _transfer(x, "x", labels, forms, alpha)
    layers = x.swapaxes(0, 1)
    blas = _blas()

    def one(at: int) -> Matrix:
        return _transfer(layers[at], f"layer {at} of x", labels, forms, alpha)

    # A layer's products are too small for several threads, so each thread takes whole layers.
    threads = max([1, *(library["num_threads"] for library in blas.info())])
    with blas.limit(limits=1), ThreadPoolExecutor(threads) as pool:
        return np.stack(list(pool.map(one, range(len(layers)))))
