import numpy as np
import pytest
import scipy.stats
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import stats


@pytest.mark.parametrize("width", [4, 60], ids=["primal", "dual"])
@settings(max_examples=8)
@given(seed=st.integers(0, 10_000), classes=st.integers(2, 5), alpha=st.sampled_from([0.1, 30.0]))
def test_cross_form_probe_matches_a_scikit_learn_loop(width, seed, classes, alpha):
    rng = np.random.default_rng(seed)
    form, label = np.arange(60) % 3, rng.integers(classes, size=60)
    x = (rng.normal(size=(classes, width))[label] + 3 * rng.normal(size=(60, width))) * rng.random(
        width
    )
    x[:, 0] = 0.5
    expected = np.full((3, 3), np.nan)
    for source in range(3):
        probe = make_pipeline(StandardScaler(), RidgeClassifier(alpha))
        probe.fit(x[form == source], label[form == source])
        for target in {0, 1, 2} - {source}:
            expected[source, target] = probe.score(x[form == target], label[form == target])
    np.testing.assert_allclose(stats.cross_form_probe(x, label, form, alpha=alpha), expected)


def test_entropy_matches_scipy_and_a_dead_neuron_is_not_agnostic():
    x, form = np.random.default_rng(0).normal(size=(12, 3, 20)), np.arange(12) % 4
    expected = scipy.stats.entropy([np.abs(x[form == own]).mean(axis=0) for own in range(4)])
    x[:, 1, 5] = expected[1, 5] = 0
    np.testing.assert_allclose(stats.format_entropy(x, form), expected)


def test_the_percentile_is_pooled_over_layers():
    entropy = np.random.default_rng(0).random((5, 100))
    entropy[2] += 1
    assert stats.agnostic_neurons(entropy).mean(axis=1).tolist() == [0, 0, 0.5, 0, 0]


def test_a_stack_of_layers_gives_each_layers_own_accuracies():
    rng, rows = np.random.default_rng(0), np.arange(36)
    x = rng.normal(size=(36, 5, 40)).astype(np.float32)
    each = [stats.cross_form_probe(x[:, layer], rows % 4, rows % 3) for layer in range(5)]
    np.testing.assert_array_equal(stats.cross_form_probe(x, rows % 4, rows % 3), each)
    x[7, 3, 2] = np.nan
    with pytest.raises(stats.InputError, match="layer 3 of x is not finite at row 7"):
        stats.cross_form_probe(x, rows % 4, rows % 3)


@pytest.mark.parametrize(
    ("offset", "scales"),
    [(0, 1), (4e6, 1), (0, 1e30), (0, 1e-30), (0, np.r_[1e-43, np.ones(199)])],
    ids=["plain", "rounding decides", "huge", "tiny", "a weight overflows"],
)
def test_float32_gives_the_accuracies_of_float64(offset, scales):
    rng, rows = np.random.default_rng(0), np.arange(120)
    x = (rng.normal(size=(120, 200)) * scales + offset).astype(np.float32)
    single, double = (
        stats.cross_form_probe(own, rows % 5, rows % 3) for own in (x, x.astype(np.float64))
    )
    np.testing.assert_array_equal(single, double)
