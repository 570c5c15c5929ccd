"""Data whose directions differ in spread by many orders of magnitude."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import orth
from scipy.spatial.distance import pdist, squareform

import stats


def rotation(size, seed=1):
    return np.linalg.qr(np.random.default_rng(seed).normal(size=(size, size)))[0]


def labelled(rows=200, width=8):
    rng, labels = np.random.default_rng(0), np.arange(rows) % 3
    return rng.normal(size=(rows, width)) + rng.normal(size=(3, width))[labels], labels


@pytest.mark.parametrize("shape", [(30, 100), (100, 30)], ids=["wide", "tall"])
def test_pca_finds_each_direction_of_a_steep_spectrum(shape):
    rng, spreads = np.random.default_rng(0), np.logspace(0, -6.5, 20)
    left = rng.normal(size=(shape[0], 20))
    left, axes = orth(left - left.mean(axis=0)), rotation(shape[1])[:20]
    fit = stats.pca(left * spreads @ axes)
    assert_allclose(fit.basis @ fit.basis.T, np.eye(20), atol=1e-12)
    assert_allclose(np.abs(fit.basis @ axes.T), np.eye(20), atol=1e-8)
    assert_allclose(fit.variance, spreads**2 / (shape[0] - 1), rtol=1e-8)


def test_pca_of_low_rank_float32_gives_a_basis_that_ablate_takes():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(20, 3)) @ rng.normal(size=(3, 60)) + 50)
    fit = stats.pca(x)
    assert_allclose(fit.basis @ fit.basis.T, np.eye(len(fit.basis)), atol=1e-10)
    assert_allclose(stats.ablate(x, fit.basis, fit.mean) - fit.mean, 0, atol=1e-4)


def test_centroids_that_differ_only_by_rounding_span_nothing():
    x, labels = labelled()
    means = np.array([x[labels == label].mean(axis=0) for label in range(3)])
    with pytest.raises(stats.InputError, match="all the same"):
        stats.centroid_pca(x - means[labels], labels)
    with pytest.raises(stats.InputError, match="all the same"):
        stats.centroid_pca(np.full((10, 4), 0.1), [0] * 3 + [1] * 7)


@pytest.mark.parametrize(
    ("ratio", "rotated", "dtype", "tolerance"),
    [
        (1e5, False, np.float64, 1e-8),
        (1e9, False, np.float64, 1e-5),
        (1e-8, False, np.float64, 1e-5),
        (1e8, True, np.float64, 1e-5),
        (1e8, False, np.float32, 1e-4),
        (2e5, True, np.float32, 0.03),
    ],
)
@pytest.mark.parametrize("width", [8, 300], ids=["tall", "wide"])
def test_leace_is_unmoved_by_one_direction_of_another_spread(
    ratio, rotated, dtype, tolerance, width
):
    x, labels = labelled(200 if width == 8 else 30, width)
    stretch = np.diag([ratio, *np.ones(width - 1)]) @ (
        rotation(width) if rotated else np.eye(width)
    )
    stretched = (x @ stretch).astype(dtype)
    eraser = stats.leace(stretched, labels)
    assert eraser.rank == 2
    erased = eraser.erase(stretched) @ np.linalg.inv(stretch)
    assert_allclose(erased, stats.leace(x, labels).erase(x), atol=tolerance)


def test_leace_refuses_spreads_too_far_apart_for_float64():
    x, labels = labelled()
    x[:, 3] *= 1e14
    with pytest.raises(stats.InputError, match="beside column 3"):
        stats.leace(x, labels)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_rounding_of_float32_is_not_taken_for_a_direction(dtype):
    x, labels = labelled(width=4)
    embedded = np.float32(x @ rotation(16)[:4]).astype(dtype)
    assert_allclose(stats.leace(embedded, labels).read @ rotation(16)[4:].T, 0, atol=1e-5)
    y = np.random.default_rng(5).normal(size=(200, 6))
    assert_allclose(stats.cca(embedded, y).correlations, stats.cca(x, y).correlations, atol=1e-6)


def test_nothing_is_left_to_erase_after_leace():
    x, labels = labelled()
    assert stats.leace(stats.leace(x, labels).erase(x), labels).rank == 0


def test_cca_is_unmoved_by_one_direction_of_huge_spread():
    x, y = np.split(labelled()[0], 2, axis=1)
    stretched = x * [1e8, 1, 1, 1] @ rotation(4)
    assert_allclose(stats.cca(stretched, y).correlations, stats.cca(x, y).correlations, atol=1e-6)


def test_an_outlier_leaves_the_other_distances_right_and_their_ties_tied():
    x = np.random.default_rng(0).integers(4, size=(12, 5)).astype(float)
    x[0] = 1e9
    found = squareform(stats.rdm(x, "euclidean"))
    assert_allclose(found, pdist(x), rtol=1e-9)
    assert len(np.unique(found[11:])) == len(np.unique(pdist(x[1:])))


def test_nearly_parallel_rows_keep_their_angles():
    x = labelled(12)[0] + 1e5
    expected = pdist(x / np.linalg.norm(x, axis=1, keepdims=True), "sqeuclidean") / 2
    assert_allclose(squareform(stats.rdm(x)), expected, rtol=1e-8)


def test_a_ridge_probe_is_unmoved_by_the_largest_exact_offset():
    rng, rows = np.random.default_rng(0), np.arange(120)
    x = rng.integers(8, size=(120, 10))
    shifted, plain = (stats.cross_form_probe(z, rows % 5, rows % 3) for z in (x + 2**52, x))
    assert_allclose(shifted, plain)


def test_a_basis_in_bfloat16_projects_exactly_onto_its_span():
    basis = torch.tensor(stats.random_basis(3, 8), dtype=torch.bfloat16)
    x, span = labelled()[0], orth(basis.double().numpy().T)
    assert_allclose(stats.ablate(x, basis), x - x @ span @ span.T, atol=1e-12)
