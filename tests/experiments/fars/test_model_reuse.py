"""An extraction is reused exactly when it would come out the same."""

import json
import shutil

import pytest

from experiments.fars.options import Options, load_design
from experiments.fars.stages.model_stages import ModelStages
from experiments.run_folder.folder import open_run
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


def as_format_1(model, *, with_digest):
    """The manifest as 2d75c6f wrote it, or with no digest of the tokens, as 72fff7f did."""
    path = model.parent / "run/manifest.json"
    manifest = json.loads(path.read_text())
    record = manifest["stages"]["extract"]
    record["settings"] = {name: value for name, value in record["settings"].items() if value}
    del record["inputs"]["tokens"], record["revision"]
    witness = record.pop("witness")
    if with_digest:
        record["details"]["tokens"] = witness
    path.write_text(json.dumps(manifest | {"format_version": 1}))


@pytest.mark.parametrize("written", ["now", "with a digest", "with no digest"])
def test_an_edited_chat_template_is_extracted_again(written, model, capsys):
    assert extracts_again(model, capsys, chat_template=True)
    if written != "now":
        as_format_1(model, with_digest=written == "with a digest")
    # Without a digest, nothing shows that the template still gives those tokens.
    assert extracts_again(model, capsys, chat_template=True) == (written == "with no digest")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }} B")  # as many tokens
    assert extracts_again(model, capsys, chat_template=True)
    assert not extracts_again(model, capsys, chat_template=True)


@pytest.mark.parametrize(
    ("written", "change"),
    [
        ("now", lambda ids: ids[::-1]),
        ("with a digest", lambda ids: ids[::-1]),
        ("with no digest", lambda ids: [7, *ids]),
    ],
)
def test_other_tokens_from_the_same_files_are_extracted_again(
    written, change, model, capsys, monkeypatch
):
    assert extracts_again(model, capsys)
    if written != "now":
        as_format_1(model, with_digest=written == "with a digest")
    assert not extracts_again(model, capsys)
    monkeypatch.setattr(PromptFormat, "with_bos", lambda form, tokenizer, ids: change(ids))
    assert extracts_again(model, capsys)
    assert not extracts_again(model, capsys)


def test_auto_keeps_to_the_dtype_of_the_folder(model, capsys):
    assert extracts_again(model, capsys, dtype="bfloat16")  # what auto means on a GPU
    assert not extracts_again(model, capsys)
    assert extracts_again(model, capsys, dtype="float32")
