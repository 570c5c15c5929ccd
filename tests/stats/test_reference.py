"""Values that R published for public data sets."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import stats


def test_mantel_statistic_of_vegan(reference):
    vegetation, soil = (
        pd.read_csv(reference / f"mantel_{name}_dm_vegan.tsv", sep="\t", header=None).to_numpy()
        for name in ("veg", "env")
    )
    result = stats.rsa(vegetation, soil)
    assert result.rho == pytest.approx(0.283791, abs=1e-6)
    assert result.p < 0.01


def test_cancor_of_life_cycle_savings(reference):
    table = pd.read_csv(reference / "lifecyclesavings.csv")
    result = stats.cca(table[["pop15", "pop75"]], table[["sr", "dpi", "ddpi"]])
    np.testing.assert_allclose(result.correlations, [0.8247966, 0.3652762], atol=1e-7)


def test_prcomp_of_us_arrests(reference):
    table = pd.read_csv(reference / "usarrests.csv").select_dtypes("number")
    scaled = (table - table.mean()) / table.std()
    for fit in (stats.pca(scaled), stats.centroid_pca(scaled, range(len(scaled)), 4)):
        deviations = fit.project(scaled).std(axis=0, ddof=1)
        np.testing.assert_allclose(
            deviations, [1.5748783, 0.9948694, 0.5971291, 0.4164494], atol=1e-7
        )
        np.testing.assert_allclose(fit.variance, deviations**2)


def test_human_it_rdms_match_scipy(reference):
    first, *others = np.load(reference / "kriegeskorte92_hIT_rdms.npy")
    expected = [spearmanr(first, other).statistic for other in others]
    np.testing.assert_allclose(stats.rsa(others, first, permutations=10).rho, expected)
