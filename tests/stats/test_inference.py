import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

import stats
from stats.inference import jackknife_values, p_value, sign_flip_p


def test_bootstrap_matches_scipy_on_whole_groups():
    rng = np.random.default_rng(0)
    groups = [rng.normal(rng.normal(), 1, size=size) for size in rng.integers(2, 9, size=15)]
    expected = scipy.stats.bootstrap(
        [np.arange(15)],
        lambda drawn: np.concatenate([groups[index] for index in drawn]).mean(),
        vectorized=False,
        method="percentile",
        random_state=rng,
    ).confidence_interval
    values, labels = np.concatenate(groups), np.repeat(range(15), list(map(len, groups)))
    result = stats.bootstrap_ci(values, labels)
    assert result.estimate == pytest.approx(values.mean())
    assert (result.low, result.high) == pytest.approx(expected, abs=0.03)


@given(st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=30), st.integers(1, 200))
def test_an_estimate_lies_inside_its_interval(values, resamples):
    result = stats.bootstrap_ci(values, np.arange(len(values)) // 2, resamples=resamples)
    assert result.low <= result.estimate <= result.high


def test_constant_data_gets_a_zero_width_interval():
    result = stats.bootstrap_ci([0.1] * 7, list("aabbbcc"))
    assert result.low == result.estimate == result.high == 0.1


def test_bootstrap_refuses_what_it_cannot_resample():
    with pytest.raises(ValueError, match="two groups"):
        stats.bootstrap_ci([1, 2], ["a", "a"])
    with pytest.raises(ValueError, match="row 1"):
        stats.bootstrap_ci([1, np.nan], ["a", "b"])


@given(st.lists(st.floats(0, 1), min_size=1, max_size=20))
def test_fdr_matches_the_step_up_definition(p):
    ordered = sorted(p)
    expected = [
        min(1, *(other * len(p) / rank for rank, other in enumerate(ordered, 1) if other >= own))
        for own in p
    ]
    np.testing.assert_allclose(stats.fdr(p), expected, atol=1e-12)


def test_fdr_pools_a_table_and_keeps_its_shape():
    np.testing.assert_allclose(stats.fdr([[0.01, 0.5], [0.02, 1]]), [[0.04, 2 / 3], [0.04, 1]])
    with pytest.raises(ValueError, match="between 0 and 1"):
        stats.fdr([0.5, 1.5])


def test_a_tie_lost_to_rounding_still_counts():
    assert p_value(0.1 + 0.2, np.array([0.3, 0.0, 0.0])) == 2 / 4


def test_sign_flips_match_scipys_exact_test():
    values = np.random.default_rng(0).normal(0.4, 1, size=10)
    exact = scipy.stats.permutation_test(
        [values], np.mean, permutation_type="samples", alternative="greater"
    )
    assert sign_flip_p(values, permutations=20_000) == pytest.approx(exact.pvalue, abs=0.01)


def test_the_jackknife_of_a_mean_gives_back_the_values():
    values = np.random.default_rng(0).normal(size=8)
    np.testing.assert_allclose(
        jackknife_values(lambda kept: values[kept].mean(), np.arange(8)), values
    )


def test_a_statistic_that_is_not_a_number_is_never_significant():
    assert p_value(np.nan, np.zeros(99)) == 1
    assert p_value(1.0, np.full(99, np.nan)) == 1
