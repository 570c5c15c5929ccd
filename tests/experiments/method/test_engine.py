"""The engine's own functions, against scikit-learn and planted signals."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import bootstrap
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

from experiments.method.controls import Erasers
from experiments.method.examples import FIT, TEST, Examples
from experiments.method.fit import fit_subspace
from experiments.method.intervene import intervene
from experiments.method.verdicts import Verdict, judge, judge_reading
from stats.edits import CLEAN, Edit, Site

RNG = np.random.default_rng(0)
LABELS = RNG.choice([-2, 0, 3, 7], 400, p=[0.05, 0.15, 0.3, 0.5])
EXAMPLES = Examples(LABELS, np.arange(400), np.where(np.arange(400) < 300, FIT, TEST))
X = RNG.normal(size=(400, 12)) + RNG.normal(size=(10, 12))[LABELS]


@pytest.mark.parametrize("by_count", [False, True])
def test_a_subspace_has_the_principal_axes_of_the_fits_means(by_count):
    means = pd.DataFrame(X[:300]).groupby(LABELS[:300]).mean()
    expected = PCA(3).fit(means.loc[LABELS[:300]] if by_count else means).components_
    found = fit_subspace(X, EXAMPLES, by_count=by_count)
    np.testing.assert_allclose(found.means, means, atol=1e-12)
    np.testing.assert_allclose(np.abs(found.basis @ expected.T), np.eye(3), atol=1e-8)


def test_the_interval_of_an_accuracy_allows_for_groups_of_different_sizes():
    sizes = np.array([4, *[2] * 15, 40])
    groups, labels = np.repeat(np.arange(len(sizes)), sizes), np.arange(sizes.sum()) % 2
    examples, scores = Examples(labels, groups, np.full(len(labels), TEST)), np.ones(len(labels))
    perfect = examples.accuracy_columns(examples.above_chance(scores))
    assert perfect == pytest.approx({"value": 1, "low": 1, "high": 1})

    scores[0] = 0
    found = examples.accuracy_columns(examples.above_chance(scores))
    by_group = (np.bincount(groups, scores), sizes)
    expected = bootstrap(
        by_group,
        lambda right, size: right.sum() / size.sum(),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    assert [found["low"], found["high"]] == pytest.approx(expected, abs=0.015)


class Line:
    """A kind of variable that the engine has not heard of."""

    def encode(self, labels):
        return np.c_[np.ones(len(labels)), labels]


def test_a_new_kind_of_variable_is_fitted_and_erased_by_its_features_alone():
    slope = LinearRegression().fit(LABELS[:300, None], X[:300]).coef_
    (direction,) = fit_subspace(X, replace(EXAMPLES, variable=Line())).basis
    assert subspace_angles(direction[:, None], slope).item() < 1e-6
    eraser = Erasers(X, Line(), seed=0).leace(LABELS)
    assert eraser.rank == 1
    assert np.abs(LinearRegression().fit(eraser.erase(X), LABELS).coef_).max() < 1e-6


def test_all_conditions_run_in_one_call_and_only_lists_keep_an_axis_of_draws():
    first, second, calls = Edit(Site(0)), Edit(Site(1)), []

    def metric(model, interventions):
        calls.append(interventions)
        return np.arange(len(interventions))[:, None]

    conditions = {"joint": (first, second), "draws": [first, second], "clean": CLEAN}
    found = {key: each.tolist() for key, each in intervene(None, metric, conditions).items()}
    assert found == {"joint": [0], "draws": [[1], [2]], "clean": [3]}
    assert calls == [[(first, second), first, second, CLEAN]]


def checks(*rows):
    return pd.DataFrame(rows, columns=["passed", "high"]).assign(smallest=0.05)


@pytest.mark.parametrize(
    ("found", "more", "expected"),
    [
        (checks((True, 0.5), (True, 0.2)), {}, None),
        (checks((True, 0.5)), {"p": 0.06}, "unshown"),
        (checks((True, 0.5), (False, 0.2)), {}, "unshown"),
        (checks((True, 0.5), (False, 0.04)), {}, "refuted"),
        (checks((False, 0.04)), {"refuting": checks()}, "unshown"),
        (checks((False, np.nan)), {}, "unshown"),
        (checks(), {}, "unshown"),
    ],
)
def test_a_claim_is_refuted_only_by_an_interval(found, more, expected):
    verdict = judge(found, Verdict("", "unshown"), Verdict("", "refuted"), **more)
    assert (verdict and verdict.cause) == expected


def test_a_probe_that_was_not_fitted_to_the_end_denies_nothing():
    at_chance = checks((False, 0.01))
    words = [
        judge_reading(at_chance, at_chance, "", is_settled=each).word for each in (True, False)
    ]
    assert words == ["not decodable", "inconclusive"]
