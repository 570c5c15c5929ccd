"""Every public function gives a plain loop's value, or an InputError.

The loops see small integers. The functions see the same values in disguise: shifted, scaled by a
power of two, or in another type. Each disguise is exact, so the right answer is known.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import orth, subspace_angles
from scipy.spatial.distance import pdist, squareform
from sklearn.linear_model import Ridge

import stats


class Disguise(NamedTuple):
    convert: Callable = np.asarray
    offset: float = 0.0
    scale: float = 1.0
    may_be_refused: bool = False

    def __call__(self, values):
        return self.convert((values + self.offset) * self.scale)

    def removed(self, values):
        return values / self.scale - self.offset

    @property
    def tolerance(self):
        """For a result that has the offset in it, and so cannot be stored more finely."""
        return 1e-7 + 1e-14 * self.offset


DISGUISES = [
    Disguise(),
    Disguise(np.ndarray.tolist),
    Disguise(np.asfortranarray),
    Disguise(np.int8),
    Disguise(np.uint8, offset=128),
    Disguise(np.int64, offset=2.0**40),
    Disguise(np.float16, scale=512),
    Disguise(np.float32, offset=2.0**22),
    Disguise(np.float32, scale=2.0**100),
    Disguise(np.float32, scale=2.0**-100),
    Disguise(offset=2.0**40),
    Disguise(scale=2.0**300),
    Disguise(scale=2.0**-300),
    Disguise(scale=2.0**600, may_be_refused=True),
    Disguise(scale=2.0**-600, may_be_refused=True),
    Disguise(lambda x: torch.tensor(x, dtype=torch.bfloat16)),
    Disguise(lambda x: torch.tensor(x, requires_grad=True)),
    Disguise(lambda x: list(torch.tensor(x, dtype=torch.bfloat16, requires_grad=True))),
]
LABEL_TYPES = [
    np.asarray,
    torch.tensor,
    lambda codes: codes + 0.5,
    lambda codes: [f"label {code}" for code in codes],
    lambda codes: pd.Series(codes, dtype="category"),
    lambda codes: pd.Series(codes.astype(str), dtype="string"),
]
ROWS = 24
LABELS, FORMS = np.arange(ROWS) % 4, np.arange(ROWS) // 8

PROPERTIES = {}


def property_of(function):
    def register(check):
        PROPERTIES[function.__name__] = check
        return check

    return register


def integers(rng, *shape):
    """By default, of a width that is below or above the number of rows."""
    shape = shape or (ROWS, rng.choice([5, 40]))
    return rng.integers(-100, 101, size=shape).astype(float)


def typed(rng, codes):
    return LABEL_TYPES[rng.integers(len(LABEL_TYPES))](codes)


def centred(x):
    return x - x.mean(axis=0)


def label_means(x, labels):
    return np.array([x[labels == label].mean(axis=0) for label in np.unique(labels)])


@property_of(stats.rdm)
def distances(rng, disguise):
    x = integers(rng)
    found = stats.rdm(disguise(x), "euclidean") / disguise.scale
    assert_allclose(found, squareform(pdist(x)), rtol=1e-9)
    found = stats.rdm(disguise(x), "correlation")
    assert_allclose(found, squareform(pdist(x, "correlation")), atol=1e-11)
    assert_allclose(
        stats.rdm(disguise(x)), squareform(pdist(x + disguise.offset, "cosine")), atol=1e-11
    )


@property_of(stats.label_rdm)
def label_distances(rng, disguise):
    labels = rng.permutation(LABELS)
    expected = [[first != second for second in labels] for first in labels]
    assert_allclose(stats.label_rdm(typed(rng, labels)), expected)


@property_of(stats.rsa)
def rank_correlation(rng, disguise):
    rdm, model = integers(rng, 2, 45)
    result = stats.rsa(disguise(rdm), disguise(model), permutations=20)
    assert result.rho == pytest.approx(scipy.stats.spearmanr(rdm, model).statistic)
    assert result.p == (1 + sum(rho >= result.rho - 1e-10 for rho in result.null)) / 21


@property_of(stats.fdr)
def step_up(rng, disguise):
    # A p-value cannot be shifted or scaled, and only 0 and 1 are exact in every type.
    is_plain = disguise.offset == 0 and disguise.scale == 1
    p = rng.integers(2, size=9) if is_plain else rng.random(9) ** rng.integers(1, 300)
    expected = [
        min(1, *(other * 9 / rank for rank, other in enumerate(sorted(p), 1) if other >= value))
        for value in p
    ]
    assert_allclose(stats.fdr(disguise(p) if is_plain else p), expected)


@property_of(stats.bootstrap_ci)
def resampled_means(rng, disguise):
    values = integers(rng, ROWS)
    draws = np.random.default_rng(3).integers(4, size=(20, 4))
    means = [np.concatenate([values[group == LABELS] for group in draw]).mean() for draw in draws]
    found = stats.bootstrap_ci(disguise(values), typed(rng, LABELS), resamples=20, seed=3)
    assert_allclose(
        disguise.removed(np.array([found.estimate, found.low, found.high])),
        [values.mean(), *np.quantile(means, [0.025, 0.975])],
        atol=disguise.tolerance,
    )


@property_of(stats.cka)
def kernel_alignment(rng, disguise):
    x, y = integers(rng), integers(rng)

    def biased(a, b):
        return ((centred(a).T @ centred(b)) ** 2).sum()

    def unbiased(a, b):
        k, m = (z @ z.T - np.diag((z * z).sum(axis=1)) for z in (a, b))
        return (k * m).sum() + (k.sum() * m.sum() / (ROWS - 1) - 2 * (k @ m).sum()) / (ROWS - 2)

    for debiased, hsic in ((False, biased), (True, unbiased)):
        found = stats.cka(disguise(x), disguise(y), debiased=debiased)
        assert found == pytest.approx(hsic(x, y) / np.sqrt(hsic(x, x) * hsic(y, y)), abs=1e-10)


@property_of(stats.cca)
def canonical_angles(rng, disguise):
    x, y = integers(rng, ROWS, 3), integers(rng, ROWS, 5)
    result = stats.cca(disguise(x), disguise(y))
    expected = np.cos(subspace_angles(centred(x), centred(y)))[::-1]
    assert_allclose(result.correlations, expected, atol=1e-10)
    assert_allclose((x @ (result.x_weights * disguise.scale)).std(axis=0), 1)


def assert_principal(fit, points, disguise):
    _, singular, axes = np.linalg.svd(centred(points), full_matrices=False)
    rank = min(len(points) - 1, points.shape[1])
    assert_allclose(np.abs(fit.basis @ axes[:rank].T), np.eye(rank), atol=1e-8)
    spread = np.sqrt(fit.variance) / disguise.scale
    assert_allclose(spread, singular[:rank] / np.sqrt(len(points) - 1))
    assert_allclose(fit.explained, singular[:rank] ** 2 / (singular**2).sum())
    assert_allclose(disguise.removed(fit.mean), points.mean(axis=0), atol=disguise.tolerance)


@property_of(stats.pca)
def principal_directions(rng, disguise):
    x = integers(rng)
    fit = stats.pca(disguise(x))
    assert_principal(fit, x, disguise)
    found = fit.project(disguise(x)) / disguise.scale
    assert_allclose(found, centred(x) @ fit.basis.T, atol=disguise.tolerance)


@property_of(stats.centroid_pca)
def directions_of_centroids(rng, disguise):
    x = integers(rng)
    fit = stats.centroid_pca(disguise(x), typed(rng, LABELS))
    assert_principal(fit, label_means(x, LABELS), disguise)


@property_of(stats.random_basis)
def span_of_normal_draws(rng, disguise):
    k, width = np.sort(rng.integers(1, 9, size=2))
    basis = stats.random_basis(k, width, seed=k)
    span = orth(np.random.default_rng(k).normal(size=(k, width)).T)
    assert_allclose(basis.T @ basis, span @ span.T, atol=1e-10)


def moved(x, toward, basis):
    return [
        row + sum((goal - row) @ axis * axis for axis in basis)
        for row, goal in zip(x, toward, strict=True)
    ]


@property_of(stats.patch)
def part_from_the_source(rng, disguise):
    (target, source), basis = integers(rng, 2, 4, 6), orth(rng.normal(size=(6, 2))).T
    found = disguise.removed(stats.patch(disguise(target), disguise(source), basis))
    assert_allclose(found, moved(target, source, basis), atol=disguise.tolerance)


@property_of(stats.ablate)
def part_from_the_mean(rng, disguise):
    x, mean, basis = integers(rng, 4, 6), integers(rng, 6), orth(rng.normal(size=(6, 2))).T
    found = disguise.removed(stats.ablate(disguise(x), basis, disguise(mean)))
    assert_allclose(found, moved(x, [mean] * 4, basis), atol=disguise.tolerance)


@property_of(stats.leace)
def closed_form(rng, disguise):
    x = integers(rng)
    new = integers(rng, 3, x.shape[1])
    # The change is the regression on those readings of x that best predict the labels.
    read = np.linalg.pinv(centred(x), rcond=1e-10) @ centred(np.eye(4)[LABELS])[:, 1:]
    write = np.linalg.lstsq(centred(x) @ read, centred(x))[0]
    eraser = stats.leace(disguise(x), typed(rng, LABELS))
    assert eraser.rank == 3
    expected = new - (new - x.mean(axis=0)) @ read @ write
    found = disguise.removed(eraser.erase(disguise(new)))
    assert_allclose(found, expected, atol=disguise.tolerance)


@property_of(stats.cross_form_probe)
def ridge_accuracies(rng, disguise):
    x, expected = integers(rng), np.full((3, 3), np.nan)
    for source in range(3):
        train = source == FORMS
        scaled = (x - x[train].mean(axis=0)) / x[train].std(axis=0)
        scores = Ridge(0.1).fit(scaled[train], np.eye(4)[LABELS[train]]).predict(scaled)
        for target in {0, 1, 2} - {source}:
            expected[source, target] = (scores.argmax(axis=1) == LABELS)[target == FORMS].mean()
    found = stats.cross_form_probe(disguise(x), typed(rng, LABELS), typed(rng, FORMS))
    assert_allclose(found, expected)


@property_of(stats.format_entropy)
def entropy_across_forms(rng, disguise):
    x = integers(rng)
    expected = scipy.stats.entropy(label_means(np.abs(x + disguise.offset), FORMS))
    assert_allclose(stats.format_entropy(disguise(x), typed(rng, FORMS)), expected)


@property_of(stats.agnostic_neurons)
def highest_entropies(rng, disguise):
    entropy = integers(rng, 3, 7)
    # Of 21 values, the 90th percentile is the third highest.
    expected = entropy > sorted(entropy.ravel())[-3]
    assert_allclose(stats.agnostic_neurons(disguise(entropy)), expected)


@pytest.mark.parametrize("name", PROPERTIES)
@settings(max_examples=4)
@given(seed=st.integers(0, 10_000))
def test_the_plain_value_or_a_refusal(name, seed):
    for disguise in DISGUISES:
        try:
            PROPERTIES[name](np.random.default_rng(seed), disguise)
        except stats.InputError:
            if not disguise.may_be_refused:
                raise


def test_every_public_function_has_a_property():
    public = {name for name in stats.__all__ if inspect.isfunction(getattr(stats, name))}
    assert set(PROPERTIES) == public
