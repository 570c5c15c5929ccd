"""The llm- commands from end to end, on small random models."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import stats
from experiments.fars.claims import CLAIMS
from experiments.run_folder.files import read_table, where
from tests.command_line import figures_only_in, subspan, succeed


@pytest.fixture
def copy(study, tmp_path):
    return shutil.copytree(study[0], tmp_path / "study")


def verbs(result):
    return set(re.findall(r"^(Running|Reusing|Resuming|Moved|  Loading)", result.err, re.M))


def test_the_tables_have_the_promised_columns_and_values(study):
    tables = study[0] / "tiny-llama/tables"
    patching, subspace = (pd.read_csv(tables / f"{name}.csv") for name in ("patching", "subspace"))
    assert list(patching)[:8] == [
        "pair",
        "concept",
        "instance",
        "layer",
        "method",
        "donor",
        "overlap",
        "kl",
    ]
    assert set(patching["method"]) >= {"full", "fars", "pca", "random"}
    assert set(patching["donor"]) == {"same", "other"}
    assert not patching.duplicated([*list(patching)[:6], "draw"]).any()
    assert list(subspace)[:5] == ["layer", "space", "protocol", "metric", "value"]
    cells = subspace[subspace["metric"].isin(["concept_rsa", "form_rsa", "probe"])]
    assert len(cells) == len(cells.drop_duplicates(list(subspace)[:4])) == 3 * 3 * 2 * 3
    assert set(subspace["space"]) == {"full", "fars", "form"}
    assert set(subspace["protocol"]) == {"paper", "held_out"}
    assert subspace["value"].notna().all()


def test_every_estimate_lies_inside_its_own_interval(study):
    checked = set()
    for path in study[0].glob("**/tables/*.csv"):
        table = read_table(path)
        if "low" in table:
            rows = table.dropna(subset="low")
            estimate = rows["margin" if "margin" in rows else "value"]
            assert ((rows["low"] <= estimate) & (estimate <= rows["high"])).all(), path
            checked.add(path.stem)
    assert checked >= {"claims", "checks", "subspace", "patch_summary", "alignment", "held_out"}


def test_on_triform_every_verdict_is_confounded_and_the_user_is_told_beforehand(study):
    claims = read_table(study[0] / "tables/claims.csv").groupby("claim")["verdict"].agg(set)
    assert set(claims.index) == {claim.name for claim in CLAIMS} - {"answer_shift"}
    assert claims.pop("agnostic_share") == {"not tested"}
    assert set().union(*claims) == {"confounded"}
    assert study[2].err.index("Spelling confounds") < study[2].err.index("Running extract")


def test_the_terminal_has_phrases_and_layers_where_json_keeps_its_names(study, copy):
    heading, *rows = study[2].out.split("\n\n")[0].splitlines()[1:]
    assert ("published" in heading, "paper" in heading) == (True, False)
    (ablation,) = [row for row in rows if row.startswith("Removing the subspace")]
    assert re.search(r"confounded +0, 2$", ablation)
    first, *_ = json.loads(succeed(*study[1], "--out", copy, "--json").out)["tables"].values()
    assert set(first[0]) >= {"claim", "published", "paper", "controlled", "null", "verdict"}


def test_the_manifest_records_the_path_and_the_bases_are_those_of_the_activations(study):
    run = study[0] / "tiny-gpt2"
    stages = json.loads((run / "manifest.json").read_text())["stages"]
    assert stages["patch-en-math"]["details"]["path"] == "shared_prefix"
    saved = load_file(run / "arrays/bases.safetensors")
    x = load_file(run / "arrays/activations.safetensors")["activations"]
    fit = stats.centroid_pca(x[:, 1], read_table(run / "tables/stimuli.csv")["concept"], 10)
    np.testing.assert_allclose(saved["fars_basis"][1], fit.basis, atol=1e-5)
    np.testing.assert_allclose(saved["fars_mean"][1], fit.mean, atol=1e-5)


def test_a_shared_ending_changes_what_is_patched(study):
    summary = read_table(study[0] / "tiny-gpt2/tables/patch_summary.csv")
    rows = where(
        summary,
        pair="en-code",
        layer="all",
        method="full",
        donor="same",
        metric="unpatched_overlap",
    )
    overlap = rows.set_index("ending")["value"]
    assert overlap["shared"] > overlap["own"]


def test_a_second_call_reuses_every_stage_and_loads_no_model(study, copy):
    again = succeed(*study[1], "--out", copy)
    assert verbs(again) == {"Reusing"}
    assert again.out.splitlines()[:-1] == study[2].out.splitlines()[:-1]


def test_the_report_is_one_offline_file_drawn_from_the_tables_alone(copy):
    run = copy / "tiny-gpt2"
    before = (run / "report.html").read_text()
    for name in ("arrays", "figures"):
        shutil.rmtree(run / name)
    (run / "report.html").unlink()
    succeed("report", run)
    page = (run / "report.html").read_text()
    assert page == before
    first, second, *_ = re.findall("<section.*?<h2>(.*?)<", page)
    assert (first, second.partition(":")[0]) == ("Form by form", "The paper&#39;s claims")
    assert page.count("<table") - 1 == len(list(run.glob("tables/latex/*.tex")))
    assert "This is a smoke run" in page
    assert "<script" not in page
    assert set(re.findall(r'(?:src|href)="(\w+:)', page)) == {"data:"}
    assert page.count("<img") == len(list(run.glob("figures/*.png"))) == 11


def test_each_stage_runs_alone_and_the_papers_protocol_skips_the_controls(
    model_folders, copy, tmp_path, monkeypatch, without_figures
):
    model = shutil.copytree(model_folders[1], tmp_path / "a<script>$x_{")
    options = ["--model", model, "--preset", "smoke", "--out", tmp_path / "run"]
    assert "activations.safetensors" in succeed("llm-extract", *options).out
    paper = [*options, "--protocol", "paper"]
    succeed("llm-patch", "--pair", "fr-structured", "--layers", "1", *paper)
    second = succeed("llm-patch", "--pair", "math-en", "--layers", "1", "--json", *paper)
    assert "Reusing extract" in second.err
    assert json.loads(second.out)["report"].endswith("report.html")
    patching = read_table(tmp_path / "run/tables/patching.csv")
    assert set(patching["pair"]) == {"fr-structured", "math-en"}
    assert (set(patching["donor"]), set(patching["layer"])) == ({"same"}, {1})

    # Comparing runs the analysis that is missing, and its figures must bear the model's name.
    monkeypatch.undo()
    compared = ["llm-compare", tmp_path / "run", copy / "tiny-gpt2", "--preset", "smoke"]
    with figures_only_in("both"):
        result = succeed(*compared, "--protocol", "paper", "--out", tmp_path / "both")
    assert "Running analysis" in result.err
    assert set(read_table(tmp_path / "run/tables/subspace.csv")["protocol"]) == {"paper"}
    assert set(read_table(tmp_path / "run/tables/claims.csv")["verdict"]) == {"not tested"}
    assert "a&lt;script&gt;$x_{" in (tmp_path / "both/report.html").read_text()
    assert verbs(succeed("llm-analyze", *paper)) == {"Reusing"}


@pytest.mark.usefixtures("without_figures")
def test_runs_with_different_stimuli_are_not_compared(model_folders, copy, tmp_path):
    options = ["--preset", "smoke", "--out", tmp_path / "few"]
    few = succeed("llm-analyze", "--model", model_folders[0], "--instances", 2, *options)
    assert "at least 3 instances" in few.err
    result = subspan(
        "llm-compare", tmp_path / "few", copy / "tiny-llama", "--out", tmp_path / "both"
    )
    assert (result.status, "different stimuli" in result.err) == (2, True)


def test_one_kind_of_run_is_not_written_over_another(study, copy, model_folders):
    before = (copy / "tiny-gpt2/manifest.json").read_text()
    for arguments in (
        [*study[1], "--out", copy / "tiny-gpt2"],
        ["rasp-train", "count", "--out", copy / "tiny-gpt2"],
        ["llm-extract", "--model", model_folders[0], "--out", copy],
    ):
        result = subspan(*arguments)
        assert (result.status, "Choose another folder" in result.err) == (2, True)
    assert (copy / "tiny-gpt2/manifest.json").read_text() == before
