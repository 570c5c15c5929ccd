import numpy as np
import pytest
from scipy.linalg import subspace_angles
from scipy.stats import binom

import stats
from experiments.fars.claims import CLAIMS, judge
from experiments.fars.published import published
from experiments.method.checks import ALPHA, Check, Measure, run_check, verdict
from tests.experiments.simulation import RANK, SETTINGS, World, supported_counts

SEEDS = 5  # `python -m tests.experiments.simulation` runs many


@pytest.mark.parametrize("world", ["noise", "form", "instance", "wording"])
def test_without_a_concept_effect_no_claim_is_supported_beyond_the_error_rate(world):
    counts = supported_counts(world, SEEDS)
    assert len(counts) == len(CLAIMS)
    assert counts.max() <= binom.ppf(0.995, SEEDS, ALPHA)
    assert counts.mean() / SEEDS <= ALPHA


def test_a_planted_subspace_is_supported():
    counts = supported_counts("planted", 6)
    on_the_subspace = [
        "concept_rsa",
        "probe",
        "cka",
        "fars_rsa",
        "fars_probe",
        "left_out_rsa",
        "cca",
    ]
    assert (counts[on_the_subspace] == 6).all()
    # The effects that this world plants in the output are weaker, but every claim can be reached.
    assert (counts > 0).sum() == len(CLAIMS)


def test_the_planted_subspace_is_recovered():
    world = World("planted", 0)
    basis = stats.centroid_pca(world.activations[:, 1], world.design.concept, RANK).basis
    assert np.cos(subspace_angles(basis.T, world.planted.T)).min() > 0.95


@pytest.mark.parametrize(
    ("mean", "spread", "p", "expected"),
    [
        (0.3, 0.1, np.nan, "supported"),
        (0.0, 0.01, np.nan, "not supported"),
        (-0.5, 0.3, np.nan, "not supported"),
        (0.02, 0.5, np.nan, "inconclusive"),
        (0.3, 0.1, 0.2, "inconclusive"),  # the permutation test alone can withhold support
    ],
)
def test_the_rule(mean, spread, p, expected):
    evidence = {"a": Measure(1 + mean + spread * np.linspace(-1, 1, 18), null=1.0, p=p)}
    assert verdict([run_check(Check("chance", "a"), evidence, resamples=500, seed=0)]) == expected


def test_beating_chance_is_not_enough_if_an_untrained_model_does_as_well():
    values = np.linspace(0.4, 0.6, 18)
    evidence = {
        "trained/fars_probe": Measure(values, null=1 / 18),
        "paper/fars_probe": Measure(values),
    }
    assert judge(evidence, "m", SETTINGS).tables["claims"]["verdict"].item() == "not tested"
    evidence |= {"untrained/fars_probe": Measure(values), "ngram/fars_probe": Measure(values - 0.3)}
    (row,) = judge(evidence, "m", SETTINGS).tables["claims"].itertuples()
    assert (row.verdict, row.not_shown_to_beat) == ("not supported", "an untrained model")


def test_published_values_come_with_their_own_model():
    assert published("mine")["fars_rsa"] == (0.317, "GPT-2 XL")
    assert published("Qwen/Qwen2.5-7B")["fars_rsa"] == (0.367, "Qwen2.5-7B")
    assert published("Qwen/Qwen2.5-7B")["left_out_rsa"] == (0.28, "GPT-2 XL")
    assert published("Qwen/Qwen2.5-7B vs Qwen/Qwen2.5-3B")["cca"] == (
        0.92,
        "Qwen2.5-3B vs Qwen2.5-7B",
    )
