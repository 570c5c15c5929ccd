"""An extraction is reused exactly when it would come out the same."""

import json
import os
import shutil

import pandas as pd
import pytest

from experiments.fars.options import Options, load_design
from experiments.fars.stages.model_stages import ModelStages
from experiments.run_folder.folder import Stage, open_run
from llm_bridge.loading.prompts import PromptFormat
from tests.own_stimuli import arithmetic


@pytest.fixture
def model(model_folders, tmp_path):
    folder = shutil.copytree(model_folders[1], tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }} A")
    return folder


def extracts_again(model, capsys, **changes):
    options = Options(stimuli=arithmetic()[:24], preset="smoke", device="cpu", **changes)
    with open_run(model.parent / "run", "model") as run:
        ModelStages(str(model), options, load_design(options)).extract(run)
    return "Reusing extract" not in capsys.readouterr().err


def forget_the_tokens(model, monkeypatch, capsys, **changes):
    """Leaves a folder whose extraction recorded no digest, as format 1 allows."""
    with monkeypatch.context() as patch:
        patch.setattr("experiments.fars.stages.model_stages.token_inputs", lambda *arguments: {})
        assert extracts_again(model, capsys, **changes)
    path = model.parent / "run/manifest.json"
    manifest = json.loads(path.read_text())
    del manifest["stages"]["extract"]["details"]["tokens"]
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("has_digest", [True, False])
def test_an_edited_chat_template_is_extracted_again(has_digest, model, capsys, monkeypatch):
    if has_digest:
        assert extracts_again(model, capsys, chat_template=True)
    else:
        forget_the_tokens(model, monkeypatch, capsys, chat_template=True)
    assert not extracts_again(model, capsys, chat_template=True)
    template = model / "chat_template.jinja"
    template.write_text("{{ messages[0].content }} B")  # as many tokens as before
    os.utime(template, (template.stat().st_mtime + 5,) * 2)
    assert extracts_again(model, capsys, chat_template=True)
    assert not extracts_again(model, capsys, chat_template=True)


@pytest.mark.parametrize("has_digest", [True, False])
def test_other_tokens_from_the_same_files_are_extracted_again(
    has_digest, model, capsys, monkeypatch
):
    if has_digest:
        assert extracts_again(model, capsys)
    else:
        forget_the_tokens(model, monkeypatch, capsys)
    assert not extracts_again(model, capsys)
    monkeypatch.setattr(PromptFormat, "with_bos", lambda form, tokenizer, ids: [7, *ids])
    assert extracts_again(model, capsys)
    assert not extracts_again(model, capsys)


def test_auto_keeps_to_the_dtype_of_the_folder(model, capsys):
    assert extracts_again(model, capsys, dtype="bfloat16")  # what auto means on a GPU
    assert not extracts_again(model, capsys)
    assert extracts_again(model, capsys, dtype="float32")


def test_a_raised_revision_supersedes_its_stage_and_keeps_the_ones_before(tmp_path, capsys):
    def run_both(revision):
        with open_run(tmp_path / "run", "model") as run:
            run.ensure(Stage(name="first", settings={}, seed=0, outputs=[]), lambda: None)
            second = Stage(
                name="second",
                settings={},
                seed=0,
                needs=["first"],
                outputs=["tables/t.csv"],
                revision=revision,
            )
            run.ensure(second, lambda: run.write_table("t", pd.DataFrame({"by": [revision]})))
        return capsys.readouterr().err

    run_both(0)
    said = run_both(1)
    assert "Reusing first" in said
    assert "an earlier revision of the method" in said
    assert pd.read_csv(tmp_path / "run/superseded/second-1/tables/t.csv")["by"].item() == 0
    assert "Reusing second" in run_both(1)
