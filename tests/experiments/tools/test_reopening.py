"""`steer` and `compare` take up a run folder as it was meant, or say why they cannot."""

import os
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import subspan as api
from experiments.ask.report.answer import answer
from experiments.run_folder.files import read_table, write_table
from llm_bridge.loading.hub import model_version
from tests.command_line import figures_only_in, subspan, succeed
from tests.manual import DOCS
from tests.tiny_models import save_tiny

pytestmark = pytest.mark.usefixtures("without_figures")

TABLE = pd.read_csv(DOCS / "examples/agreement.csv", dtype=str)[:48].drop(
    columns=["answer", "foil"]
)
STEER = ["--strength=1", "--layer=0", "--max-new-tokens=2"]


def ask(table, model, out, **options):
    return api.ask(table, model, out=out, **{"at": "subject,last", "preset": "smoke"} | options)


@pytest.fixture(scope="module")
def asked(model_folders, tmp_path_factory):
    with figures_only_in():
        return ask(TABLE, model_folders[0], tmp_path_factory.mktemp("asked")).path


@pytest.fixture
def run(asked, tmp_path):
    return shutil.copytree(asked, tmp_path / "run")


def edit_examples(run, change):
    path = run / "tables/examples.csv"
    change(pd.read_csv(path, dtype=str)).to_csv(path, index=False)


def test_renamed_labels_keep_their_directions_and_moved_ones_are_refused(run):
    plural = api.load(run).subspace(layer=0).direction("plural")
    succeed("steer", run, "--toward=plural", *STEER)
    dose = api.load(run).tables["dose"]["value"]
    edit_examples(run, lambda rows: rows.replace({"singular": "one", "plural": "several"}))
    np.testing.assert_array_equal(api.load(run).subspace(layer=0).direction("several"), plural)
    succeed("steer", run, "--toward=several", *STEER)
    np.testing.assert_allclose(api.load(run).tables["dose"]["value"], dose)
    edit_examples(run, lambda rows: rows.replace({"one": "several", "several": "one"}))
    assert "Reusing steer" not in succeed("steer", run, "--toward=several", *STEER).err
    edit_examples(run, lambda rows: rows.assign(label=["one", *rows["label"][1:]]))
    assert "labels cannot be matched" in subspan("steer", run, "--toward=one", *STEER).err


def test_a_model_is_known_by_the_content_of_the_files_that_it_loads(tmp_path):
    model, other = save_tiny(tmp_path / "a"), save_tiny(tmp_path / "b", seed=1)
    version, weights = model_version(str(model)), model / "model.safetensors"
    for stray in ("eval_results.json", "notes.txt", "optimizer.safetensors"):
        (model / stray).write_text("{}")
    os.utime(weights, (5, 5))
    assert model_version(str(model)) == version
    shutil.copyfile(other / "model.safetensors", weights)
    os.utime(weights, (5, 5))
    assert model_version(str(model)) == model_version(str(other)) != version
    for seed, folder in enumerate((model, other)):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors.index.json").write_text(
            '{"weight_map": {"w": "1.safetensors"}}'
        )
        (folder / "1.safetensors").write_text(str(seed))
    assert model_version(str(model)) != model_version(str(other))


@pytest.mark.parametrize("command", ["ask", "llm-extract"])
def test_a_long_relative_model_path_serves_from_any_folder(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = save_tiny(tmp_path / ("é" * 100) / ("m" * 200)).relative_to(tmp_path)
    TABLE.to_csv("t.csv", index=False)
    toward = "plural" if command == "ask" else "modus_ponens"
    succeed(
        command, *["t.csv"][: command == "ask"], "--model", model, "--preset=smoke", "--out=run"
    )
    monkeypatch.undo()  # which also has the figures drawn
    succeed("steer", tmp_path / "run", "--toward", toward, *STEER, "--prompt=The")
    assert len(list((tmp_path / "run/figures").glob("dose_*.png"))) == 1
    if command == "llm-extract":
        stimuli = pd.read_csv(path := tmp_path / "run/tables/stimuli.csv", dtype=str)
        stimuli.sort_values("text").to_csv(path, index=False)
        assert "was sorted" in subspan("steer", tmp_path / "run", "--toward", toward).err
    shutil.rmtree(tmp_path / model)
    assert "--model" in subspan("steer", tmp_path / "run", "--toward", toward).err


def test_a_report_that_cannot_be_drawn_leaves_the_earlier_one(run, monkeypatch):
    def fail(*arguments):
        raise OSError("No space left")

    report = (run / "report.html").read_bytes()
    monkeypatch.setattr("experiments.report.page._save_figures", fail)
    assert "No space left" in subspan("steer", run, "--toward=plural", *STEER).err
    assert (run / "report.html").read_bytes() == report and len(api.load(run).verdicts) == 2


def test_a_carriage_return_and_a_tiny_temperature_are_steered_like_any_other(run):
    def texts(*options):
        succeed("steer", run, "--toward=plural", *STEER, "--prompt=The key\r", *options)
        return api.load(run).tables["generations"][["prompt", "text"]].to_dict("list")

    assert texts() == texts("--temperature=1e-45")
    assert texts()["prompt"] == ["The key\r"] * 4
    assert "not UTF-8" in subspan("steer", run, "--toward=plural", "--prompt=\udce9").err


def test_any_generated_text_comes_back_from_its_table(tmp_path):
    texts = ["a\rb", "\r", "\r\n", '"', "", " ", "a\0b", "\x1a", "\u2028"]
    write_table(tmp_path / "t.csv", pd.DataFrame({"text": texts, "value": [np.nan, *range(8)]}))
    found = read_table(tmp_path / "t.csv")
    assert found["text"].tolist() == [text.replace("\0", "\ufffd") for text in texts]
    assert found["value"].sum() == 28


def test_compare_takes_one_table_in_any_format_but_not_other_tokens(
    run, model_folders, tmp_path, monkeypatch
):
    def compared(other, *options):
        return subspan("compare", run, other.path, "--out", tmp_path / "both", *options)

    TABLE.to_json(tmp_path / "t.jsonl", orient="records", lines=True)
    ended = ask(tmp_path / "t.jsonl", model_folders[0], tmp_path / "ended", suffix=" So")
    assert "different last tokens, because of --suffix" in compared(ended).err
    assert compared(ended, "--at=subject").status == 0
    found = api.load(tmp_path / "both").tables["comparison"].query("measure == 'whole_cka'")
    np.testing.assert_allclose(found["value"], 1, atol=1e-3)

    requoted = TABLE.assign(subject=TABLE["text"].str.split().str[2:].str.join(" "))
    other = ask(requoted, model_folders[0], tmp_path / "other")
    assert "different words at the position subject" in compared(other).err
    monkeypatch.setattr("experiments.api.ask.ensure_report", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        ask(TABLE, model_folders[0], other.path, seed=1)
    assert "is not finished" in compared(other).err


def test_steer_refuses_a_position_whose_column_was_edited(run):
    edit_examples(run, lambda rows: rows.assign(**{"table.subject": "The"}))
    assert "no longer means" in subspan("steer", run, "--toward=plural", "--at=subject").err


def test_the_summary_names_every_layer_that_is_readable(run):
    def sites(rows):
        rows = rows.query("measure == 'probe' and position == 'last'").iloc[[0] * 4]
        return rows.assign(layer=range(4), value=[1, 0.55, 0.62, 1], low=[0.9, 0.4, 0.56, 0.9])

    tables = api.load(run).tables
    verdicts = tables["verdicts"].query("position == 'last'").assign(verdict="decodable")
    reading = answer(tables | {"sites": sites(tables["sites"]), "verdicts": verdicts})[1]
    assert "in layers 0 and 2 to 3" in reading
