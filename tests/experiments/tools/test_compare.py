"""`compare`: a copy reaches the ceiling, and a model that holds the label elsewhere does not."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import subspace_angles

import subspan
from experiments.method.pairs import PairedExamples
from experiments.run_folder.files import where
from experiments.tools.compare.likeness import geometry_rows, principal_cosines
from experiments.tools.compare.report import appearance_figure
from llm_bridge import load_model
from stats import random_basis
from tests.command_line import subspan as run_command
from tests.command_line import succeed
from tests.digits import table

ROWS = np.arange(600)
DESIGN = PairedExamples(ROWS % 2, ROWS, ROWS // 2 % 3, ROWS, ROWS, seed=0)


def holding(direction, seed):
    noise = np.random.default_rng(seed).normal(size=(600, len(direction)))
    return noise + 6 * np.outer(DESIGN.labels, direction)


def geometry(x, y):
    return pd.DataFrame(geometry_rows(x, y, DESIGN)).set_index("measure")


def test_the_angles_are_scipys():
    first, second = random_basis(3, 9, seed=1), random_basis(2, 9, seed=2)
    expected = np.cos(subspace_angles(first.T, second.T))[::-1]
    np.testing.assert_allclose(principal_cosines(first, second), expected)


def test_a_planted_turn_is_measured_and_cka_ignores_it():
    axes = np.eye(40)
    found = geometry(holding(axes[0], 0), holding(0.5 * axes[0] + 0.75**0.5 * axes[1], 1))
    assert found.loc["cosine", "value"] == pytest.approx(0.5, abs=0.05)
    assert found.loc["cosine", "ceiling"] > 0.95 > 0.25 > found.loc["cosine", "floor"]
    assert found.loc["cka", "value"] > 0.75 > 0.3 > found.loc["cka", "floor"]


def test_noise_of_another_width_stays_at_the_floor_and_has_no_angles():
    found = geometry(holding(np.eye(40)[0], 0), holding(np.zeros(20), 1))
    assert found.index.tolist() == ["cka", "whole_cka"]
    assert found["value"].abs().max() < 0.05


@pytest.fixture(scope="module")
def runs(planted_folder, tmp_path_factory):
    """The planted model with its coordinates reversed, a copy of it, and the model itself."""
    folder = tmp_path_factory.mktemp("compare")
    model, tokenizer = load_model(planted_folder, device="cpu")
    for name, weights in model.named_parameters():
        axis = 0 if "c_attn" in name or "c_fc" in name else -1
        if weights.ndim > 1 or axis == -1:
            weights.data = weights.data.flip(axis)
    model.save_pretrained(folder / "models/turned")
    tokenizer.save_pretrained(folder / "models/turned")
    shutil.copytree(planted_folder, folder / "models/copy")
    models = {
        "turned": folder / "models/turned",
        "copy": folder / "models/copy",
        "last": planted_folder,
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experiments.report.page._save_figures", lambda *arguments: {})
        for name, source in models.items():
            subspan.ask(table("used", 0), source, at="last", out=folder / name)
    return [folder / name for name in models]


def test_a_copy_reaches_every_ceiling_and_a_turned_model_only_that_of_cka(runs, tmp_path):
    printed = succeed("compare", *runs, "--out", tmp_path)
    result = subspan.load(tmp_path)
    found = where(result.tables["comparison"], layer=0)
    copy, turned = (where(found, run=name).set_index("measure") for name in ("copy", "turned"))
    assert set(copy.index) == {"cosine", "cka", "whole_cka", "probe", "swap"}
    np.testing.assert_allclose(copy["value"], copy["ceiling"], atol=1e-4)
    reached = (turned["value"] - turned["floor"]) / (turned["ceiling"] - turned["floor"])
    assert reached[["cka", "whole_cka"]].min() > 0.99 and reached[["cosine", "swap"]].max() < 0.5
    assert len(where(found, run="last", other_run="turned")) == 2
    assert "can be read in all of them, and is used in all of them" in result.answer[0]
    assert result.answer[0] in printed.out and result.figure.is_file()
    assert "Running" not in succeed("compare", *runs, "--out", tmp_path).err


@pytest.mark.parametrize(("estimated", "remark"), [(False, ""), (True, " (estimated)")])
def test_the_figure_says_where_swaps_are_estimated(estimated, remark):
    appearance = pd.DataFrame({"measure": ["probe", "subspace"], "estimated": [False, estimated]})
    appearance = appearance.assign(
        run="a", position="last", layer=0, share_of_depth=1.0, value=0.9, chance=0.5
    )
    read, swapped, *_ = (axes.get_title("left") for axes in appearance_figure(appearance).axes)
    assert (read, swapped) == ("Read at last", f"Swapped at last{remark}")


@pytest.mark.usefixtures("without_figures")
def test_a_model_that_was_loaded_in_python_is_only_drawn(runs, planted_folder, tmp_path):
    loaded = load_model(planted_folder, device="cpu")
    subspan.ask(table("used", 0), *loaded, at="last", name="step 5", out=tmp_path / "step5")
    printed = succeed("compare", tmp_path / "step5", runs[-1], "--out", tmp_path / "both")
    tables = subspan.load(tmp_path / "both").tables
    assert "only drawn" in printed.err and "comparison" not in tables
    assert tables["appearance"]["run"].unique().tolist() == ["step5", "last"]


@pytest.mark.usefixtures("without_figures")
def test_runs_that_do_not_belong_together_are_refused(runs, planted_folder, tmp_path):
    subspan.ask(table("used", 0), planted_folder, at="last", seed=1, out=tmp_path / "seed")
    for arguments, message in [
        ([runs[0], runs[0]], "two or more different"),
        ([runs[0], tmp_path / "seed"], "different splits"),
        ([runs[0], tmp_path], "not a run folder"),
        ([*runs, "--at=subject"], "Unknown position"),
        ([*runs, "--out", runs[0]], "one of the runs"),
    ]:
        refusal = run_command("compare", *arguments)
        assert refusal.status == 2 and message in refusal.err
