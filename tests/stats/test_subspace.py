import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from sklearn.decomposition import PCA

import stats
from stats.subspace import leading_axes, variance_matched_bases

seeds = st.integers(0, 10_000)


@pytest.mark.parametrize("width", [5, 40])
@given(seed=seeds)
def test_centroid_pca_matches_scikit_learn_on_unbalanced_labels(width, seed):
    rng = np.random.default_rng(seed)
    labels = np.repeat(list("abcdefg"), rng.integers(1, 6, size=7))
    x = rng.normal(size=(len(labels), width)) + 100
    expected = PCA(3, svd_solver="full").fit([x[labels == name].mean(axis=0) for name in "abcdefg"])
    fit = stats.centroid_pca(x, labels, 3)
    np.testing.assert_allclose(np.abs(fit.basis @ expected.components_.T), np.eye(3), atol=1e-7)
    np.testing.assert_allclose(fit.mean, expected.mean_)
    np.testing.assert_allclose(fit.explained, expected.explained_variance_ratio_)


@given(seeds)
def test_signs_follow_a_fixed_rule(seed):
    x = np.random.default_rng(seed).normal(size=(8, 12))
    basis = stats.pca(x, 4).basis
    assert (basis.max(axis=1) > -basis.min(axis=1)).all()
    np.testing.assert_allclose(stats.pca(-x[::-1], 4).basis, basis, atol=1e-8)


def test_a_planted_subspace_is_recovered_beneath_larger_form_variance():
    rng = np.random.default_rng(0)
    planted = stats.random_basis(4, 64, seed=1)
    concept, form = np.divmod(np.arange(18 * 18), 18)
    x = 2 * rng.normal(size=(18, 4))[concept] @ planted + 5 * rng.normal(size=(6, 64))[form % 6]
    x += 0.5 * rng.normal(size=x.shape)
    assert (
        np.cos(subspace_angles(stats.centroid_pca(x, concept, 4).basis.T, planted.T)).min() > 0.98
    )
    assert np.cos(subspace_angles(stats.pca(x, 4).basis.T, planted.T)).min() < 0.3


def test_k_beyond_the_centroids_rank_is_refused():
    x = np.random.default_rng(0).normal(size=(12, 20))
    with pytest.raises(ValueError, match="from 1 to 3"):
        stats.centroid_pca(x, np.arange(12) % 4, 4)
    with pytest.raises(ValueError, match="all the same"):
        stats.centroid_pca(np.ones((12, 20)), np.arange(12) % 4, 1)


def test_random_bases_are_orthonormal_seeded_and_even():
    bases = np.array([stats.random_basis(3, 12, seed=seed) for seed in range(500)])
    np.testing.assert_allclose(bases[0] @ bases[0].T, np.eye(3), atol=1e-12)
    np.testing.assert_array_equal(bases[7], stats.random_basis(3, 12, seed=7))
    np.testing.assert_allclose(
        np.einsum("nki,nkj->ij", bases, bases) / 500, np.eye(12) / 4, atol=0.03
    )


@pytest.mark.parametrize("columns", [[2, 5, 9], [30, 31, 32]])
@pytest.mark.parametrize("rows", [30, 300])
def test_matched_bases_hold_the_same_variance_in_other_directions(columns, rows):
    x = np.random.default_rng(0).normal(size=(rows, 40)) / np.arange(1, 41)
    basis = np.eye(40)[columns]
    matched = variance_matched_bases(x, basis, 4)
    for other in matched:
        np.testing.assert_allclose(other @ other.T, np.eye(3), atol=1e-10)
        assert (x @ other.T).var(axis=0).sum() == pytest.approx(
            x[:, columns].var(axis=0).sum(), rel=0.01
        )
        assert np.linalg.norm(other @ basis.T) ** 2 < 2


@given(seeds)
def test_patching_and_ablation_change_the_subspace_and_nothing_else(seed):
    target, source = np.random.default_rng(seed).normal(size=(2, 5, 8))
    basis, rest = np.split(stats.random_basis(8, 8, seed=seed), [3])
    mean = source[0]
    for result, wanted in (
        (stats.patch(target, source, basis), source),
        (stats.ablate(target, basis), 0 * source),
        (stats.ablate(target, basis, mean), 0 * source + mean),
    ):
        np.testing.assert_allclose(result @ basis.T, wanted @ basis.T, atol=1e-12)
        np.testing.assert_allclose(result @ rest.T, target @ rest.T, atol=1e-12)


def test_ablating_data_without_variance_is_defined():
    x = np.ones((4, 3))
    np.testing.assert_allclose(stats.ablate(x, stats.random_basis(2, 3), x.mean(axis=0)), x)


def test_a_basis_must_be_orthonormal_and_as_wide_as_the_data():
    with pytest.raises(ValueError, match="orthonormal"):
        stats.ablate([1, 2], [[1, 1]])
    with pytest.raises(ValueError, match="width"):
        stats.ablate([1, 2, 3], [[1, 0]])


@pytest.mark.parametrize("shape", [(8, 30), (30, 8), (3, 30)])
def test_the_leading_axes_are_the_first_of_all_the_principal_ones(shape):
    x = np.random.default_rng(0).normal(size=shape)
    np.testing.assert_allclose(leading_axes(x, 4), stats.pca(x).basis[:4], atol=1e-10)
