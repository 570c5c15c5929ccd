import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import subspace_angles
from sklearn.cross_decomposition import CCA

import stats


def related(seed, rows=30, widths=(4, 6)):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, widths[0])) + 3
    return x, x @ rng.normal(size=widths) + 2 * rng.normal(size=(rows, widths[1]))


def unbiased_hsic(x, y):
    """Song et al. (2012), equation 5."""
    n, (k, m) = len(x), (z @ z.T - np.diag((z * z).sum(axis=1)) for z in (x, y))
    return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)


@given(st.integers(0, 10_000))
def test_cka_matches_its_definitions(seed):
    x, y = related(seed)
    debiased = unbiased_hsic(x, y) / np.sqrt(unbiased_hsic(x, x) * unbiased_hsic(y, y))
    assert stats.cka(x, y) == pytest.approx(debiased)
    a, b, norm = x - x.mean(axis=0), y - y.mean(axis=0), np.linalg.norm
    biased = norm(a.T @ b) ** 2 / norm(a.T @ a) / norm(b.T @ b)
    assert stats.cka(x, y, debiased=False) == pytest.approx(biased)


def test_only_debiased_cka_sees_that_wide_noise_is_unrelated():
    x, y = np.random.default_rng(0).normal(size=(2, 54, 1600))
    assert stats.cka(x, y, debiased=False) > 0.95
    assert abs(stats.cka(x, y)) < 0.1


@given(st.integers(0, 10_000))
def test_cca_matches_scipys_angles_and_its_own_variates(seed):
    x, y = (z - z.mean(axis=0) for z in related(seed))
    result = stats.cca(x + 5, y * np.logspace(-6, 6, 6))
    np.testing.assert_allclose(result.correlations, np.cos(subspace_angles(x, y))[::-1], atol=1e-9)
    result = stats.cca(x, y)
    covariance = (x @ result.x_weights).T @ (y @ result.y_weights) / len(x)
    np.testing.assert_allclose(covariance, np.diag(result.correlations), atol=1e-9)


def test_cca_matches_scikit_learn():
    x, y = related(0, rows=200)
    u, v = CCA(2, max_iter=10_000, tol=1e-12).fit_transform(x, y)
    expected = [np.corrcoef(u[:, i], v[:, i])[0, 1] for i in range(2)]
    np.testing.assert_allclose(stats.cca(x, y).correlations[:2], expected, atol=1e-6)


def test_cca_ignores_repeated_and_constant_columns():
    x, y = related(0)
    padded = np.column_stack([x, x[:, 0], np.full(len(x), 0.1)])
    np.testing.assert_allclose(stats.cca(padded, y).correlations, stats.cca(x, y).correlations)


@pytest.mark.parametrize("widths", [(40, 3), (20, 10)])
def test_cca_refuses_widths_that_force_a_perfect_correlation(widths):
    with pytest.raises(ValueError, match="fewer dimensions"):
        stats.cca(*related(0, widths=widths))


@pytest.mark.parametrize("measure", [stats.cka, stats.cca])
def test_constant_missing_or_unmatched_rows_are_refused(measure):
    x, y = related(0)
    with pytest.raises(ValueError, match="Every row of y is the same"):
        measure(x, np.full_like(y, 0.1))
    with pytest.raises(ValueError, match="30 rows, but y has 29"):
        measure(x, y[1:])
    x[7, 1] = np.inf
    with pytest.raises(ValueError, match="row 7"):
        measure(x, y)
