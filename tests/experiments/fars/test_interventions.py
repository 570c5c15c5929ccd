import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from sklearn.decomposition import PCA

import llm_bridge
import stats
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.donors import donor_rows
from experiments.fars.causal.effects import Extraction
from experiments.fars.causal.patch import patch_pair
from experiments.fars.causal.summary import effect_evidence, summarise_effects
from experiments.fars.design import Design
from experiments.language_models.loading import choose_layers, evenly_spaced
from experiments.run_folder.files import where
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from tests.experiments.fars.simulation import FULL_DESIGN as D
from tests.experiments.fars.simulation import SETTINGS, World
from tests.llm_bridge.forward.test_patching import one_hooked_forward
from tests.tiny_models import tiny_model

TARGET = D.rows_of("math")[4]  # the second instance of the second concept
LABELS = {"concept": D.stimuli[TARGET].concept, "instance": "1", "layer": 1}


@pytest.fixture(scope="module")
def lab(tokenizer):
    model = tiny_model("llama")
    activations = llm_bridge.extract(model, tokenizer, [row.text for row in D.stimuli])

    prompts = dict(enumerate(tokenizer([row.text for row in D.stimuli])["input_ids"]))

    def output(row, vector=None):
        ids = tokenizer(D.stimuli[row].text)["input_ids"]
        logits = one_hooked_forward(model, ids, None if vector is None else 1, vector)
        return softmax(logits.to(torch.float64).numpy())

    return Extraction(HookedModel(model), D, prompts, activations), output


def projector(x, rows, labels=D.concept, k=10):
    basis = PCA(k).fit([x[rows & (labels == own)].mean(axis=0) for own in set(labels)]).components_
    return basis.T @ basis


def overlap(p, q):
    return len(set(p.argsort()[-10:]) & set(q.argsort()[-10:])) / 10


def test_a_patching_row_is_what_one_hooked_forward_gives(lab):
    extraction, output = lab
    activations = extraction.activations
    table, _ = patch_pair(extraction, "en-math", [0, 1], SETTINGS)
    x, clean = activations[:, 1].astype(float), output(TARGET)
    top = PCA(10, svd_solver="full").fit(x).components_
    projectors = {
        "full": np.eye(32),
        "full_strict": np.eye(32),
        "pca": top.T @ top,
        "fars": projector(x, D.part >= 0),
        "fars_held_out": projector(x, (D.instance != 1) & (D.form != D.form[TARGET])),
        "fars_strict": projector(x, (D.instance == 0) & (D.form != D.form[TARGET])),
    }
    row_of = {(row.concept, row.instance, row.form): at for at, row in enumerate(D.stimuli)}
    for method, matrix in projectors.items():
        rows = where(table, method=method, **LABELS)
        assert rows["donor"].tolist() == ["same", "other"]
        for row in rows.itertuples():
            assert (row.donor_concept == row.concept) == (row.donor == "same")
            assert row.donor_instance == ("2" if "strict" in method else "1")
            donor = row_of[row.donor_concept, row.donor_instance, "en"]
            patched, own = (
                output(TARGET, x[TARGET] + (x[donor] - x[TARGET]) @ matrix),
                output(donor),
            )
            assert (row.overlap, row.unpatched_overlap) == (
                overlap(clean, patched),
                overlap(clean, own),
            )
            assert row.kl == pytest.approx(entropy(clean, patched), abs=1e-4)
            assert row.donor_shift == pytest.approx(
                entropy(own, clean) - entropy(own, patched), abs=1e-4
            )
    norms = [where(table, method=name)["change_norm"] for name in ("fars_strict", "equal_norm")]
    np.testing.assert_allclose(*norms, rtol=1e-4)
    assert where(table, method="random", donor="same", **LABELS)["kl"].nunique() == 10


def test_an_ablation_row_is_what_one_hooked_forward_gives(lab):
    extraction, output = lab
    activations = extraction.activations
    table, _ = ablate_form(extraction, "math", [1], SETTINGS)
    x, everything = activations[:, 1].astype(float), D.part >= 0
    removed = {
        "fars": x[TARGET] @ projector(x, everything),
        "form": x[TARGET] @ projector(x, everything, D.form, 5),
        "fars_mean": (x[TARGET] - x.mean(axis=0)) @ projector(x, everything),
        "fars_held_out": (x[TARGET] - x[D.rows_of("math")].mean(axis=0))
        @ projector(x, (D.instance != 1) & (D.form != D.form[TARGET])),
    }
    for method, part in removed.items():
        expected = entropy(output(TARGET), output(TARGET, x[TARGET] - part))
        assert where(table, method=method, **LABELS)["kl"].item() == pytest.approx(
            expected, abs=1e-4
        )
    variance = (table["change_norm"] ** 2).groupby(table["method"]).mean()
    assert variance["equal_variance"] == pytest.approx(variance["fars_held_out"], rel=0.02)


@pytest.mark.parametrize("instances", [3, 4, 5, 6])
@pytest.mark.parametrize("donor", ["same", "other"])
@pytest.mark.parametrize("strict", [False, True])
def test_donors_keep_their_promises(instances, donor, strict):
    design = Design.of(build_triform(instances))
    targets = design.rows_of("zh")
    rows = donor_rows(design, "code", "zh", 0, donor=donor, strict=strict)
    assert set(rows) <= set(design.rows_of("code"))
    assert ((design.concept[rows] == design.concept[targets]) == (donor == "same")).all()
    assert (design.part[rows] == (design.part[targets] + strict) % 3).all()
    assert set(np.bincount(design.concept[rows])) == {instances}


def test_a_summary_is_the_bootstrap_of_the_rows_it_reports():
    world = World("planted", 0)
    table, _ = patch_pair(world.extraction, "en-fr", [0, 2], SETTINGS)
    summary = summarise_effects({"patching": table}, SETTINGS).tables["patch_summary"]
    rows = where(table, method="random", donor="other")
    expected = stats.bootstrap_ci(rows["kl"], rows["concept"].factorize()[0], resamples=400)
    found = where(summary, pair="en-fr", layer="all", method="random", donor="other", metric="kl")
    assert found[["value", "low", "high"]].iloc[0].tolist() == pytest.approx(
        list(vars(expected).values())
    )


def test_a_form_patched_into_itself_changes_nothing_and_is_no_evidence():
    world = World("planted", 0)
    table, _ = patch_pair(world.extraction, "en-en", [1], SETTINGS)
    assert set(where(table, method="full", donor="same")["overlap"]) == {1}
    assert effect_evidence({"patching": table}) == {}


def test_the_asymmetry_stands_beside_that_of_a_mismatched_donor():
    world = World("planted", 0)
    table = pd.concat(
        patch_pair(world.extraction, pair, [1], SETTINGS)[0] for pair in ("en-math", "en-code")
    )
    means = where(table, method="full").groupby(["pair", "donor"])["overlap"].mean()
    found, expected = (
        effect_evidence({"patching": table})["paper/asymmetry"],
        means["en-math"] / means["en-code"],
    )
    assert (found.estimate, found.null) == pytest.approx((expected["same"], expected["other"]))


def test_layers_are_evenly_spaced_or_as_given():
    assert evenly_spaced(12, 8) == [0, 2, 3, 5, 6, 8, 9, 11]
    assert evenly_spaced(3, 8) == choose_layers("all", 3, []) == [0, 1, 2]
    assert choose_layers("5, 1,5", 12, []) == choose_layers(np.array([5, 1]), 12, []) == [1, 5]
    assert (choose_layers(0, 12, [4]), choose_layers(None, 12, [4])) == ([0], [4])
