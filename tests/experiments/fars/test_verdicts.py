from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.linalg import subspace_angles

import stats
from experiments.fars.causal.effects import Extraction
from experiments.fars.causal.unembedding import unembedding_overlap
from experiments.fars.geometry.spelling import COLUMNS
from experiments.fars.published import published
from experiments.fars.verdicts import judge_claims
from experiments.method.checks import Check, Measure, check_table
from experiments.method.verdicts import Verdict, judge
from experiments.tools.calibrate.world import RANK
from llm_bridge.last_token import read_last_tokens
from llm_bridge.model import HookedModel
from tests.experiments.fars.simulation import SETTINGS, World
from tests.tiny_models import tiny_model


def test_the_planted_subspace_is_recovered():
    world = World("planted", 0)
    basis = stats.centroid_pca(world.activations[:, 1], world.design.concept, RANK).basis
    assert np.cos(subspace_angles(basis.T, world.planted.T)).min() > 0.95


@pytest.mark.parametrize(
    ("mean", "spread", "p", "expected"),
    [
        (0.3, 0.1, np.nan, "supported"),
        (0.0, 0.01, np.nan, "not supported"),
        (0.007, 0.001, np.nan, "not supported"),  # certain, but too small to matter
        (-0.5, 0.3, np.nan, "not supported"),
        (0.02, 0.5, np.nan, "inconclusive"),
        (0.3, 0.1, 0.2, "inconclusive"),  # the permutation test alone can withhold support
    ],
)
def test_the_rule(mean, spread, p, expected):
    evidence = {"a": Measure(1 + mean + spread * np.linspace(-1, 1, 18), null=1.0, p=p)}
    checks = check_table([Check("chance", "a")], evidence, seed=0, resamples=500)
    found = judge(checks, Verdict("inconclusive", "open"), Verdict("not supported", "refuted"))
    assert (found.word if found else "supported") == expected


def spelling(**beats_chance):
    return pd.DataFrame({"metric": beats_chance.keys(), "beats_chance": beats_chance.values()})


def claim(evidence, scores):
    (row,) = judge_claims(evidence, "m", SETTINGS, spelling=scores).tables["claims"].itertuples()
    return row


PROBE = Measure(np.linspace(0.4, 0.6, 18), null=1 / 18)


def test_beating_chance_is_not_enough_if_an_untrained_model_does_as_well():
    evidence = {"trained/fars_probe": PROBE, "untrained/fars_probe": PROBE}
    row = claim(evidence, spelling(probe=False))
    assert (row.verdict, row.not_shown_to_beat) == ("not supported", "an untrained model")


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        (pd.DataFrame(columns=COLUMNS), "not tested"),
        (spelling(probe=False), "supported"),
        (spelling(probe=False, cka=True), "supported"),
        (spelling(probe=False, concept_rsa=True), "confounded"),
    ],
)
def test_the_test_of_spelling_stands_in_for_a_missing_untrained_model(scores, expected):
    evidence = {"trained/fars_probe": PROBE, "paper/fars_probe": PROBE}
    assert claim(evidence, scores).verdict == expected


@pytest.mark.parametrize(("beats", "expected"), [(False, "supported"), (True, "confounded")])
def test_spelling_that_is_arranged_alike_confounds_cka(beats, expected):
    assert claim({"trained/cka": PROBE}, spelling(probe=False, cka=beats)).verdict == expected


def lead(size, base=0.5):
    return Measure(base + size * np.linspace(0.9, 1.1, 18), null=0.0)


@pytest.mark.parametrize(("whole", "expected"), [(0.1, "supported"), (0.0, "not supported")])
def test_a_patch_keeps_the_output_only_if_the_whole_activation_favours_the_concept(whole, expected):
    evidence = {"strict_overlap": lead(0.1), "strict_overlap_other": lead(0), "over_pca": lead(0.1)}
    evidence |= {"whole_overlap": lead(whole), "whole_overlap_other": lead(0)}
    claims = judge_claims(evidence, "m", SETTINGS, spelling=spelling(probe=False)).tables["claims"]
    assert claims["verdict"].tolist() == [expected, expected]


@pytest.mark.parametrize(("cca", "expected"), [(0.3, "supported"), (0.1, "not supported")])
def test_two_models_share_a_subspace_only_at_half_the_higher_ceiling(cca, expected):
    sizes = {"cca": cca, "cca_first": 0.4, "cca_second": 0.1, "cca_bar": 0.2}
    evidence = {f"trained/{name}": lead(size, 0) for name, size in sizes.items()}
    assert claim(evidence, spelling(probe=False)).verdict == expected


def test_the_overlap_with_the_unembedding_is_that_of_the_heads_own_rows():
    model, rng = tiny_model("llama"), np.random.default_rng(0)
    design = World("noise", 0).design
    prompts = dict(enumerate(rng.integers(4, 7, (len(design.concept), 1)).tolist()))
    hooked = HookedModel(model)
    x = read_last_tokens(hooked, list(prompts.values()))
    x[:, :-1] = rng.normal(size=x[:, :-1].shape)
    written = model(torch.tensor([[4], [5], [6]])).logits[:, 0].argmax(dim=1)
    rows = model.lm_head.weight[written].detach().numpy()
    x[:, 1] = 0.01 * x[:, 1] + design.concept[:, None] * (rows[0] - rows[1])
    found = unembedding_overlap(Extraction(hooked, design, prompts, x), [0, 1], 10)
    assert found["tokens"].tolist() == [3, 3]
    assert found["share"][0] < 4 * found["chance"][0] < 0.6 < found["share"][1]


def test_too_few_concepts_get_a_value_but_no_verdict():
    row = claim({"trained/fars_probe": Measure(np.ones(4), 0.25)}, spelling(probe=False))
    assert (row.value, row.verdict) == (1, "not tested")


def test_an_interval_stays_in_the_range_of_its_statistic():
    jackknifed = replace(PROBE, values=np.linspace(0.5, 1.48, 18))
    row = claim({"trained/cka": jackknifed}, spelling(probe=False))
    assert row.low < row.value < row.high == 1


def test_published_values_come_with_their_own_model():
    assert published("mine")["fars_rsa"] == (0.317, "GPT-2 XL")
    assert published("Qwen/Qwen2.5-7B")["fars_rsa"] == (0.367, "Qwen2.5-7B")
    assert published("Qwen/Qwen2.5-7B")["left_out_rsa"] == (0.28, "GPT-2 XL")
    assert published("Qwen/Qwen2.5-7B vs Qwen/Qwen2.5-3B")["cca"] == (
        0.92,
        "Qwen2.5-3B vs Qwen2.5-7B",
    )
