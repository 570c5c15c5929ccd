import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm
from scipy.stats import sem, t
from sklearn.metrics import balanced_accuracy_score

import stats
from stats.inference import t_interval
from stats.lookup import balanced_accuracy, lookup, trivial_by
from stats.subspace import variance_matched_bases


def labelled(seed, classes=4, width=7):
    rng = np.random.default_rng(seed)
    labels = np.r_[np.arange(classes), rng.integers(classes, size=200)]
    x = rng.normal(size=(len(labels), width)) + rng.normal(size=(classes, width))[labels]
    return x @ rng.normal(size=(width, width)) + 3, labels


@given(st.integers(0, 1000), st.integers(2, 12))
def test_leace_gives_every_label_the_overall_mean(seed, classes):
    x, labels = labelled(seed, classes)
    eraser = stats.leace(x, labels)
    assert eraser.rank == min(classes - 1, 7)
    for label in range(classes):
        np.testing.assert_allclose(eraser.erase(x)[labels == label].mean(0), x.mean(0), atol=1e-6)


def test_leace_is_the_published_closed_form():
    x, labels = labelled(0)
    centred, root = x - x.mean(axis=0), sqrtm(np.cov(x.T))
    whitened_cross = np.linalg.inv(root) @ centred.T @ np.eye(4)[labels]
    onto = whitened_cross @ np.linalg.pinv(whitened_cross, rcond=1e-9)
    expected = x - centred @ (root @ onto @ np.linalg.inv(root)).T
    np.testing.assert_allclose(stats.leace(x, labels).erase(x), expected, atol=1e-8)


def test_leace_changes_nothing_without_covariance():
    x, labels = labelled(0)
    assert stats.leace(np.ones_like(x), labels).rank == stats.leace(x, 0 * labels).rank == 0
    np.testing.assert_array_equal(stats.leace(x, 0 * labels).erase(x), x)


def test_matched_subspaces_can_avoid_the_one_they_match():
    x = np.random.default_rng(0).normal(size=(400, 12)) * np.linspace(3, 1, 12)
    basis = np.eye(12)[[3, 4]]
    for drawn in variance_matched_bases(x, basis, 3, outside=True):
        np.testing.assert_allclose(drawn @ np.r_[drawn, basis].T, np.eye(2, 4), atol=1e-9)
        assert (x @ drawn.T).var(0).sum() == pytest.approx((x @ basis.T).var(0).sum(), rel=1e-3)


@given(st.integers(0, 1000))
def test_a_lookup_takes_a_commonest_label(seed):
    keys, labels, new = np.random.default_rng(seed).integers(-2, [[4], [3], [6]], size=(3, 30))
    for key, guess in zip(new, lookup(keys, labels, new), strict=True):
        votes = labels[keys == key].tolist() or labels.tolist()
        assert votes.count(guess) == max(map(votes.count, votes))


def test_balanced_accuracy_is_scikit_learns():
    truth, guess = np.random.default_rng(0).choice(3, size=(2, 90), p=[0.7, 0.2, 0.1])
    expected = balanced_accuracy_score(truth, guess)
    assert balanced_accuracy(guess == truth, truth) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("majority", "step", "source"),
    [(0.3, 0.995, "step"), (0.3, 0.9, None), (0.995, 0.995, None), (1, 1, "majority")],
)
def test_a_rare_flag_is_not_trivial_but_a_constant_is(majority, step, source):
    assert trivial_by({"majority": majority, "token": 0, "step": step, "next_token": 0}) == source


def test_the_interval_across_seeds_is_students():
    values, found = [0.2, 0.5, 0.4], t_interval([0.2, 0.5, 0.4])
    assert (found.low, found.high) == pytest.approx(t.interval(0.95, 2, 1.1 / 3, sem(values)))
