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
from safetensors.numpy import load_file
from safetensors.torch import save_file

from experiments.fars.built_in import MATCHED
from experiments.fars.causal.donors import find_donors
from experiments.fars.design import Design
from experiments.fars.geometry import analysis, controlled_subspaces
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.spelling import spelling_scores
from experiments.fars.settings import Settings, make_settings
from experiments.fars.stages.user_arrays import read_activations
from experiments.language_models import memory
from experiments.report import lettering
from experiments.run_folder.files import read_table, where
from llm_bridge.matched import build_matched
from llm_bridge.stimuli.reader import read_stimulus_file
from llm_bridge.stimuli.stimulus import Stimulus
from stats import InputError
from subspan import study_model
from tests.command_line import subspan, succeed
from tests.experiments.fars.simulation import World
from tests.own_stimuli import FORMS, activations, arithmetic, save, unbalanced
from tests.tiny_models import tiny_model

ROOT = Path(__file__).parents[3]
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
    command = ["llm-analyze", "--activations", "mine.npy", "--stimuli", "own.csv"]
    python = [sys.executable, "-X", "importtime", ROOT / "cli.py"]
    result = subprocess.run(
        [*python, *command, "--preset", "smoke"], capture_output=True, text=True, check=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "sklearn" in imported and not imported & {"torch", "jax", "transformers"}
    page = Path("runs/mine/report.html").read_text(encoding="utf-8")
    assert "Verdicts: mine" in page
    assert not re.search(
        "published|The paper&#39;s claims|Table \\d|Figure \\d", page + result.stdout
    )


@pytest.mark.usefixtures("without_figures")
def test_a_concept_that_only_prose_holds_is_shared_there_but_not_in_any_form():
    """test_ground_truth.py has the other simulated worlds."""
    np.save("x.npy", World("prose", 1, design=MATCHED.build(6, 0)).activations[:, :1])
    succeed("llm-analyze", "--activations=x.npy", "--stimuli=matched", "--preset=smoke")
    claims = read_table(Path("runs/x/tables/claims.csv")).set_index("claim")
    assert claims["verdict"][["fars_shared", "fars_rsa"]].tolist() == ["supported", "not supported"]
    assert claims["not_shown_to_beat"]["fars_shared"] == "an untrained model (not run)"
    assert claims["published"].isna().all()
    by_form = read_table(Path("runs/x/tables/form_verdicts.csv"))
    assert where(by_form, verdict="supported")["form"].tolist() == ["en", "zh", "fr"]


def test_the_matched_set_is_exported_with_its_answers_and_passes_its_audit():
    succeed("llm-stimuli", "--stimuli", "matched", "--out", "set.csv")
    assert read_stimulus_file("set.csv").answers == build_matched()
    audited = json.loads(succeed("llm-stimuli", "--stimuli", "set.csv", "--json").out)
    new_form = audited["tables"]["The concept from character n-grams alone"][-1]
    assert new_form["accuracy"] == pytest.approx(new_form["chance"], abs=0.02)
    scores = spelling_scores(MATCHED.build(6, 0))
    assert where(scores, metric="concept_rsa")["value"].abs().max() < 0.03
    assert audited["answer"][0].startswith("Spelling does not confound")
    assert "--stimuli matched is such a set" in succeed("llm-stimuli", "--stimuli", "TriForm").out


def test_too_few_concepts_are_named_beforehand_with_a_pointer_to_ask():
    audited = succeed("llm-stimuli", "--stimuli", save(Path("own.csv"), only(concepts=2))).out
    assert "have 2 concepts to test. For a variable with few labels, use subspan ask" in audited


def test_every_array_format_gives_the_same_values():
    x = torch.tensor(activations(arithmetic())).bfloat16()
    np.save("a.npy", np.asfortranarray(x.double().numpy().astype(">f8")))
    np.savez_compressed("b.npz", activations=x.float().numpy(), labels=np.array([None]))
    save_file({"hidden": x}, "c.safetensors")
    for name in ("a.npy", "b.npz", "c.safetensors"):
        np.testing.assert_array_equal(read_activations(Path(name), len(x)), x.float().numpy())


@pytest.mark.parametrize("key", ["layer_{}", "blocks.{}.hook_resid_post", "gpt2-{}", "{}"])
def test_one_key_a_layer_is_read_in_the_order_of_the_numbers(key, capsys):
    x = np.random.default_rng(0).normal(size=(12, 12, 3)).astype(np.float32)
    layers = {key.format(layer): x[:, layer].copy() for layer in reversed(range(12))}
    np.savez("a.npz", labels=np.array([None]), **layers)
    save_file({name: torch.tensor(layer) for name, layer in layers.items()}, "b.safetensors")
    for name in ("a.npz", "b.safetensors"):
        np.testing.assert_array_equal(read_activations(Path(name), 12), x)
    said = f"from {key.format(0)} to {key.format(11)} as layers 0 to 11, and left out labels"
    assert said in capsys.readouterr().err


def test_the_row_count_tells_which_axis_has_the_layers(capsys):
    x = activations(arithmetic())
    np.save("a.npy", x.swapaxes(0, 1))
    np.testing.assert_array_equal(read_activations(Path("a.npy"), len(x)), x)
    assert "as [layer, row, width]" in capsys.readouterr().err
    np.save("square.npy", x[:2])
    with pytest.raises(ValueError, match="either of the first axes"):
        read_activations(Path("square.npy"), 2)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"pre_0": np.ones((4, 3)), "post_1": np.ones((4, 3))}, "differ only in the layer's"),
        ({"l0_h0": np.ones((4, 3)), "l1_h1": np.ones((4, 3))}, "differ only in the layer's"),
        ({"l0": np.ones((4, 3)), "l1": np.ones((4, 2))}, r"l1 has the shape \(4, 2\)"),
        ({"l0": np.ones((3, 4)), "l1": np.ones((3, 4))}, r"l0 has the shape \(3, 4\)"),
        ({"l0": np.ones((4, 3)), "l1": np.full((4, 3), None)}, "holds objects"),
    ],
    ids=range(5),
)
def test_keys_that_are_not_one_array_a_layer_are_refused(arrays, cause):
    np.savez("a.npz", **arrays)
    with pytest.raises(InputError, match=cause):
        read_activations(Path("a.npz"), 4)


@pytest.mark.usefixtures("without_figures")
def test_constant_layers_are_named_and_change_only_the_numbers_of_the_others():
    rows = only(concepts=5, forms=3)
    command = ["llm-analyze", "--stimuli", save(Path("own.csv"), rows), "--preset", "smoke"]
    # As an embedding is: it varies only in the one form whose texts end differently.
    embedding = activations(rows, seed=2)[:, 0]
    embedding[[row.form != "Python" for row in rows]] = 1
    for name, x in (("x", activations(rows, concept=2)), ("u", activations(rows, seed=1))):
        np.save(f"{name}2.npy", x)
        np.save(f"{name}4.npy", np.stack([embedding, x[:, 0], 0 * x[:, 0], x[:, 1]], axis=1))
    for depth in (2, 4):
        succeed(*command, "--activations", f"x{depth}.npy", "--untrained", f"u{depth}.npy")

    for path in Path("runs/x2/tables").glob("*.csv"):
        expected = read_table(path).drop(columns="model")
        found = read_table(Path("runs/x4/tables", path.name)).drop(columns="model")
        if path.stem == "skipped":
            assert found[:2].to_numpy().tolist() == [
                ["layer 0", "it is the same for every text of the form plain words"],
                ["layer 2", "it is the same for every text"],
            ]
            found = found[2:].reset_index(drop=True)
        for column in {"layer", "full_layer"} & set(expected):
            is_model = expected.get("features", pd.Series("", expected.index)) != "ngram"
            expected[column] = expected[column].mask(is_model, 2 * expected[column] + 1)
        pd.testing.assert_frame_equal(found, expected)
    two, four = (load_file(f"runs/x{depth}/arrays/bases.safetensors") for depth in (2, 4))
    for name in two:
        np.testing.assert_array_equal(four[name][1::2], two[name])
    assert not four["fars_basis"][::2].any()


@pytest.mark.usefixtures("without_figures")
def test_a_model_with_a_constant_layer_is_studied_in_the_others(tokenizer, capsys):
    model = tiny_model("llama")
    # The first block then sees only the last token, which the suffix makes the same.
    model.model.layers[0].self_attn.o_proj.weight.data.zero_()
    table = pd.DataFrame(only(concepts=3, forms=2)).rename(columns={"text": "sentence"})
    study_model(
        model,
        tokenizer,
        stimuli=table,
        columns={"text": "sentence"},
        suffix=" End",
        layers="all",
        preset="smoke",
        protocol="paper",
    )
    assert "Leaving layer 0 out of patching" in capsys.readouterr().err
    for name in ("subspace", "patching", "ablation"):
        assert set(read_table(Path(f"runs/model/tables/{name}.csv"))["layer"]) == {1, 2}


@pytest.mark.parametrize(
    "command", ["llm-stimuli", "llm-extract", "llm-analyze", "llm-patch", "llm-study"]
)
def test_every_command_reads_its_table_with_the_given_columns_and_encoding(command):
    Path("own.csv").write_text("тема,instance,form,text\n,1,a,x\n", encoding="koi8-r")
    options = ["--stimuli", "own.csv", "--column", "concept=тема", "--encoding", "koi8-r"]
    assert "row 2, column тема is empty" in subspan(command, *options).err
    assert "they need --stimuli" in subspan(command, *options[2:]).err


def spoiled(at, value):
    x = activations(arithmetic())
    x[at] = value
    return x


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (spoiled((7, 1, 3), np.nan), "row 7, layer 1 is not finite"),
        (spoiled((5, 0), 0), "row 5, layer 0 is all zeros"),
        (spoiled(slice(None), 2), "every layer is constant"),
        (np.ones((120, 0, 4)), "holds no values"),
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
    x, design, settings = Features.of(activations(rows)), Design.of(rows), make_settings("smoke")
    found = analysis.paper_analysis(x, design, None, settings, lambda: None)
    found.add(analysis.controlled_analysis({"trained": x}, design, settings, lambda: None))
    assert found.tables["skipped"].set_index("analysis")["reason"][skipped]
    assert len(found.tables[ran])


def test_an_unbalanced_design_is_at_chance_without_a_concept_and_finds_a_planted_one():
    def scores(seed, concept):
        design = Design.of(unbalanced(seed)).core[0]
        x = activations(design.stimuli, seed, concept=concept)
        settings = Settings(permutations=99, resamples=20, seed=seed)
        evidence = controlled_subspaces.nested(Features.of(x), design, settings, "trained").evidence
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
    assert len(donors.rows) == 4
    assert 20 < len(targets) < len(design.rows_of("s-expr"))
    np.testing.assert_array_equal(design.item[donors.rows["same", False]], design.item[targets])
    for (donor, strict), rows in donors.rows.items():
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
    save(Path("long.csv"), [Stimulus("a", "1", "f", "Far too long." * 900)])
    save(
        Path("unpaired.csv"),
        [replace(row, instance=row.form + row.instance) for row in arithmetic()],
    )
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
