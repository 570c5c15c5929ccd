"""Intervals, permutation p-values and multiple-comparison correction."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike
from scipy.special import stdtrit

from stats.checks import (
    MOST_DRAWS,
    Labels,
    as_numpy,
    encode,
    finite,
    generator,
    share,
    whole_number,
)
from stats.errors import InputError

_MOST_KEPT_COUNTS = 2**24
_TIE_TOLERANCE = 1e-10  # equal statistics summed in another order differ in their last bits


@dataclass(frozen=True)
class Interval:
    """An estimate, and the ends of its confidence interval."""

    estimate: float
    low: float
    high: float


def _draw_counts(
    groups: int, resamples: int, rng: np.random.Generator
) -> Float[np.ndarray, "resample group"]:
    """How often each resample draws each group."""
    drawn = rng.integers(groups, size=(resamples, groups))
    drawn += groups * np.arange(resamples)[:, None]
    return np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.float64)


@lru_cache(maxsize=4)  # a study takes thousands of intervals over the same groups
def _kept_counts(groups: int, resamples: int, seed: int) -> Float[np.ndarray, "resample group"]:
    return _draw_counts(groups, resamples, generator(seed))


def bootstrap_ci(
    values: ArrayLike,
    groups: Labels,
    *,
    resamples: int = 5000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Interval:
    """The mean of `values`, with a percentile interval from resampling whole groups.

    >>> bootstrap_ci([2.0, 2.0, 2.0, 2.0], ["a", "a", "b", "c"])
    Interval(estimate=2.0, low=2.0, high=2.0)
    """
    values = finite(values, "values", "row")
    codes = encode(groups, len(values), "groups")
    sums, sizes = np.bincount(codes, weights=values), np.bincount(codes)
    if len(sizes) < 2:
        raise InputError("A bootstrap needs at least two groups.")
    resamples = whole_number(resamples, "resamples", 1, MOST_DRAWS)
    confidence, rng = share(confidence, "confidence"), generator(seed)
    if np.ptp(values) == 0:
        constant = float(values[0])
        return Interval(constant, constant, constant)
    if isinstance(seed, int) and resamples * len(sizes) <= _MOST_KEPT_COUNTS:
        counts = _kept_counts(len(sizes), resamples, seed)
    else:
        counts = _draw_counts(len(sizes), resamples, rng)
    means = counts @ sums / (counts @ sizes.astype(np.float64))
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    estimate = float(values.mean())
    # Rounding, or very few resamples, must not leave the estimate outside its own interval.
    return Interval(estimate, min(float(low), estimate), max(float(high), estimate))


def t_interval(values: ArrayLike) -> Interval:
    """The mean and Student's 95% interval, for too few values to bootstrap. One gives NaN."""
    values = finite(values, "values", "row")
    count, mean = len(values), float(values.mean())
    if count == 1:
        return Interval(mean, np.nan, np.nan)
    half = float(stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5)
    return Interval(mean, mean - half, mean + half)


def p_value(observed: ArrayLike, null: Float[np.ndarray, "draw ..."]) -> Float[np.ndarray, "..."]:
    """One-sided (b + 1) / (m + 1), where b of the m null draws reach `observed`. Ties count."""
    below = null < np.asarray(observed) - _TIE_TOLERANCE  # so NaN is never significant
    return ((~below).sum(axis=0) + 1) / (len(null) + 1)


def sign_flip_p(values: ArrayLike, *, permutations: int = 1000, seed: int = 0) -> float:
    """Whether independent paired differences are above zero, against random changes of sign."""
    values = finite(values, "values", "row")
    signs = np.random.default_rng(seed).choice([-1.0, 1.0], size=(permutations, len(values)))
    return float(p_value(values.mean(), signs @ values / len(values)))


def sign_flip_bound(values: Float[np.ndarray, " unit"]) -> float:
    """Hoeffding's bound on that p. It reaches below what a fixed number of draws can show.

    >>> sign_flip_bound(np.ones(20)) < 1e-4, sign_flip_bound(-np.ones(20))
    (True, 1.0)
    """
    return float(np.exp(-(values.sum() ** 2) / (2 * values @ values))) if values.sum() > 0 else 1.0


def shuffles(
    strata: Int[np.ndarray, " unit"], count: int, rng: np.random.Generator
) -> Int[np.ndarray, "draw unit"]:
    """Random permutations that move each unit only within its stratum."""
    drawn = np.empty((count, len(strata)), dtype=np.intp)
    drawn[:, np.argsort(strata, kind="stable")] = np.argsort(strata + rng.random(drawn.shape))
    return drawn


def jackknife_values(
    statistic: Callable[[np.ndarray], float], codes: Int[np.ndarray, " row"]
) -> Float[np.ndarray, " group"]:
    """One value a group, whose mean is `statistic(all rows)` and whose spread is its uncertainty.

    This lets a statistic that is no mean be bootstrapped and tested as one. `statistic` takes a
    boolean mask of rows.
    """
    left_out = np.array([statistic(codes != group) for group in np.unique(codes)])
    whole = statistic(np.ones(len(codes), dtype=bool))
    return whole + (len(left_out) - 1) * (left_out.mean() - left_out)


def holm(p: Sequence[float]) -> Float[np.ndarray, " test"]:
    """Holm's adjusted p-values, which bound the chance of any false positive among the tests.

    >>> holm([0.04, 0.01, 0.03]).round(2).tolist()
    [0.06, 0.03, 0.06]
    """
    order, adjusted = np.argsort(p), np.empty(len(p))
    adjusted[order] = np.maximum.accumulate(np.sort(p) * np.arange(len(p), 0, -1))
    return adjusted.clip(max=1)


def fdr(p: ArrayLike) -> np.ndarray:
    """Benjamini-Hochberg adjusted p-values, over all entries of an array of any shape.

    >>> fdr([0.01, 0.02, 0.9]).round(2).tolist()
    [0.03, 0.03, 0.9]
    """
    p = as_numpy(p, "p")
    flat = finite(p.ravel(), "p", "entry")
    if flat.min() < 0 or flat.max() > 1:
        raise InputError("p-values lie between 0 and 1.")
    falling, adjusted = np.argsort(-flat), np.empty(len(flat))
    adjusted[falling] = np.minimum.accumulate(flat[falling] * (p.size / np.arange(p.size, 0, -1)))
    return adjusted.reshape(p.shape)
