"""Users' own stimuli and arrays, through the commands."""

import base64
import html
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from experiments.fars.causal.donors import find_donors
from experiments.fars.design import Design
from experiments.fars.geometry import analysis, controlled_subspaces
from experiments.fars.settings import Settings, make_settings
from experiments.fars.user_arrays import read_activations
from experiments.pages import lettering
from experiments.resources import memory
from experiments.run_folder.files import read_table, where
from llm_bridge.stimuli.stimulus import Stimulus
from tests.command_line import subspan, succeed
from tests.own_stimuli import FORMS, activations, arithmetic, save, unbalanced

ROOT = Path(__file__).parents[2]
ODD = {"sum": "<script>", "mean": "=1+1", "power": "$x_{", "least": "最小值", "joined": "NA"}
ODD |= {"Python": "C#", "deutsch": "c+/德语"}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_an_unbalanced_table_with_odd_labels_goes_through_the_study(model_folders, monkeypatch):
    monkeypatch.setattr(lettering.font_manager.fontManager, "ttflist", [
        font for font in lettering.font_manager.fontManager.ttflist if "DejaVu" in font.name
    ])  # fmt: skip
    rows = [
        replace(row, concept=ODD.get(row.concept, row.concept), form=ODD.get(row.form, row.form))
        for row in unbalanced()
    ]
    options = ["--stimuli", save(Path("own.csv"), rows), "--preset", "smoke", "--out", "run"]
    result = succeed("llm-study", "--model", model_folders[0], *options, "--suffix", " End")
    assert "the held-out controls for <script>" in result.out
    claims = read_table(Path("run/tables/claims.csv")).set_index("claim")
    assert claims["value"][["fars_rsa", "cka", "fars_overlap", "fars_ablation"]].notna().all()
    patching = read_table(Path("run/tables/patching.csv"))
    assert patching["pair"].nunique() == 3
    assert set(read_table(Path("run/tables/ablation.csv"))["form"]) == {row.form for row in rows}
    assert (
        (patching["concept"] == patching["donor_concept"]) == (patching["donor"] == "same")
    ).all()

    page = Path("run/report.html").read_text(encoding="utf-8")
    drawn = "".join(
        base64.b64decode(svg).decode() for svg in re.findall(r'svg\+xml;base64,(.*?)"', page)
    )
    assert "<script" not in page + drawn
    for label in ODD.values():
        assert f">{html.escape(label)}</td>" in page
        assert f"{html.escape(label)}</text>" in drawn
    for path in Path("run/tables").rglob("*.csv"):
        assert not re.search(r'(^|,)"?=', path.read_text(encoding="utf-8"), re.M), path


def test_own_arrays_are_analysed_without_a_framework():
    rows = arithmetic()
    save(Path("own.csv"), rows)
    np.save("mine.npy", activations(rows, concept=2))
    command = [
        "llm-analyze",
        "--activations",
        "mine.npy",
        "--stimuli",
        "own.csv",
        "--preset",
        "smoke",
    ]
    python = [sys.executable, "-X", "importtime", ROOT / "cli.py"]
    result = subprocess.run([*python, *command], capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "sklearn" in imported and not imported & {"torch", "jax", "transformers"}

    def verdict():
        claims = read_table(Path("runs/mine/tables/claims.csv"))
        return where(claims, claim="fars_probe").iloc[0]

    assert (verdict()["verdict"], verdict()["not_shown_to_beat"]) == (
        "inconclusive",
        "an untrained model (not run)",
    )
    np.savez("random.npz", activations(rows, seed=1))
    succeed(*command, "--untrained", "random.npz")
    assert verdict()["verdict"] == "supported"


def test_every_array_format_gives_the_same_values():
    x = torch.tensor(activations(arithmetic())).bfloat16()
    np.save("a.npy", np.asfortranarray(x.double().numpy().astype(">f8")))
    np.savez_compressed("b.npz", activations=x.float().numpy(), labels=np.array([None]))
    save_file({"hidden": x}, "c.safetensors")
    for name in ("a.npy", "b.npz", "c.safetensors"):
        np.testing.assert_array_equal(read_activations(Path(name), len(x)), x.float().numpy())


def spoiled(at, value):
    x = activations(arithmetic())
    x[at] = value
    return x


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (spoiled((7, 1, 3), np.nan), "row 7, layer 1 is not finite"),
        (spoiled((5, 0), 0), "row 5, layer 0 is all zeros"),
        (spoiled((slice(None), 1), 2), "layer 1 is the same for every row"),
        (activations(arithmetic()).swapaxes(0, 1), "Swap its first two axes"),
        (np.ones((3, 2, 4)), "120 stimuli need"),
        (np.array([{"a": 1}]), "holds objects"),
        (np.array(["a"]), "not real numbers"),
        (None, "damaged"),
    ],
    ids=range(8),
)
def test_a_faulty_array_is_named_and_nothing_is_written(array, cause):
    np.save("x.npy", activations(arithmetic()) if array is None else array)
    if array is None:
        Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:-100])
    stimuli = save(Path("own.csv"), arithmetic())
    result = subspan("llm-analyze", "--activations", "x.npy", "--stimuli", stimuli)
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert "x.npy" in result.err and cause in result.err
    assert not Path("runs").exists()


def only(concepts=10, instances=3, forms=4):
    rows = arithmetic(instances)[: concepts * instances * 4]
    return [row for row in rows if row.form in FORMS[:forms]]


@pytest.mark.parametrize(
    ("rows", "skipped", "ran"),
    [
        (only(forms=1), "subspaces", "rsa"),
        (only(forms=2), "the verdict on rank", "held_out"),
        (only(instances=1), "the held-out controls", "subspace"),
        (only(concepts=2), "leaving concepts out", "held_out"),
        ([replace(row, instance=str(at)) for at, row in enumerate(only())], "CKA", "subspace"),
        (only(2, 1, 2), "CKA", "rsa"),
    ],
    ids=["one form", "two forms", "one instance", "two concepts", "unpaired", "four rows"],
)
def test_what_a_design_cannot_support_is_skipped_with_its_reason(rows, skipped, ran):
    x, design, settings = activations(rows), Design.of(rows), make_settings("smoke")
    found = analysis.paper_analysis(x, design, None, settings, lambda: None)
    found.add(analysis.controlled_analysis({"trained": x}, design, settings, lambda: None))
    assert found.tables["skipped"].set_index("analysis")["reason"][skipped]
    assert len(found.tables[ran])


def test_an_unbalanced_design_is_at_chance_without_a_concept_and_finds_a_planted_one():
    def scores(seed, concept):
        design = Design.of(unbalanced(seed)).core[0]
        x = activations(design.stimuli, seed, concept=concept)
        settings = Settings(permutations=99, resamples=20, seed=seed)
        evidence = controlled_subspaces.nested(x, design, settings, "trained").evidence
        return [(own.estimate - own.null, own.p) for own in evidence.values()]

    null = np.array([scores(seed, concept=0) for seed in range(15)])
    assert np.abs(null[..., 0].mean(axis=0)).max() < 0.03
    assert (null[..., 1] <= 0.05).mean() < 0.12
    assert all(margin > 0.2 and p <= 0.01 for margin, p in scores(0, concept=2))


@pytest.mark.parametrize("seed", range(4))
def test_donors_keep_their_promises_around_missing_cells(seed):
    design = Design.of(unbalanced(seed))
    donors = find_donors(design, "Python-s-expr", Settings())
    targets = donors.targets
    assert len(donors.lenders) == 4
    assert 20 < len(targets) < len(design.rows_of("s-expr"))
    np.testing.assert_array_equal(design.item[donors.lenders["same", False]], design.item[targets])
    for (donor, strict), rows in donors.lenders.items():
        assert set(rows) <= set(design.rows_of("Python"))
        assert ((design.concept[rows] == design.concept[targets]) == (donor == "same")).all()
        assert (design.part[rows] == (design.part[targets] + strict) % 3).all()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("llm-extract --stimuli nowhere.csv", "no such file"),
        ("llm-extract --stimuli own.csv --instances 4", "cannot go with --stimuli"),
        ("llm-extract --stimuli long.csv", "starts 'Far too long.* the model takes 1024"),
        ("llm-extract --stimuli own.csv --chat-template", "no chat template"),
        ("llm-extract --stimuli own.csv --bos always", "no BOS token"),
        ("llm-extract --stimuli own.csv --revision main", "only a hub model has revisions"),
        ("llm-patch --stimuli own.csv --pair en-math", "plain words, Python"),
        ("llm-patch --stimuli unpaired.csv --pair deutsch-Python", "same instance label"),
        ("llm-analyze --stimuli long.csv", "only one"),
        ("llm-analyze --untrained x.npy", "goes with --activations"),
        ("llm-analyze --activations x.npy", "takes the place of a model"),
    ],
)
def test_a_mistake_gets_one_line_before_any_weights_are_loaded(command, cause, model_folders):
    save(Path("own.csv"), arithmetic())
    save(Path("long.csv"), [Stimulus("a", "1", "f", "Far too long. " * 900)])
    save(Path("unpaired.csv"), [replace(row, instance=row.text) for row in arithmetic()])
    result = subspan(*command.split(), "--model", model_folders[0])
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert re.search(cause, result.err), result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(("free", "cause"), [(1e5, "Extracting 108"), (2e5, "in float32")])
def test_what_cannot_fit_in_memory_is_refused_before_loading(
    free, cause, model_folders, monkeypatch
):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: Mock(available=free))
    result = subspan(
        "llm-extract", "--model", model_folders[0], "--device", "cpu", "--instances", 1
    )
    assert (result.status, "Loading" in result.err) == (2, False)
    assert re.search(f"{cause}.* needs about", result.err), result.err


def test_the_audit_loads_no_model_and_prints_json():
    result = succeed("llm-stimuli", "--stimuli", save(Path("own.csv"), unbalanced()), "--json")
    tables = json.loads(result.out)["tables"]
    assert tables["Design"][0]["held-out controls"] == "on 9 concepts"
    assert pd.DataFrame(tables["Findings"]).set_index("finding")["count"]["missing cells"] == 44
