"""The folders of format 1, as the releases wrote them, less their figures and reports.

72fff7f wrote `task` and `model`, and 2d75c6f the others. `probed` and `compiled` are of `echo.py`.
`steer` and `compare` are of the models in tests/pinned.py.
"""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from huggingface_hub import constants

import subspan
from experiments.report.presentation import OUTDATED
from experiments.run_folder.folder import read_run
from experiments.run_folder.migration import with_todays_columns
from tests import pinned
from tests.command_line import succeed
from tests.manual import ROOT

pytestmark = pytest.mark.usefixtures("without_figures")

FORMAT_1 = ROOT / "tests/fixtures/format-1"
STEER = ["--prompt=The", "--strength=2", "--max-new-tokens=2", "--device=cpu"]


@pytest.fixture(autouse=True)
def copies(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copies"))


@pytest.fixture
def hub(tmp_path):
    pinned.save_in_hub(tmp_path / "hub")
    with patch.multiple(constants, HF_HUB_CACHE=str(tmp_path / "hub"), HF_HUB_OFFLINE=True):
        yield


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("folder", "heading", "is_outdated"),
    [
        ("task", "Exact match", False),
        ("compiled", "Exact match", False),
        ("probed", "Probe", True),
        ("probed/superseded/train-1", "Exact match", False),
        ("model", "claims", True),
        ("ask", "Verdicts", True),
        ("steer", "Steer", True),
        ("compare", "", True),
    ],
)
def test_a_folder_opens_whole_and_says_first_if_it_is_outdated(folder, heading, is_outdated):
    before, result = files(folder), subspan.load(folder)
    assert files(folder) == before
    assert set(result.tables) == {path.stem for path in Path(folder).glob("tables/*.csv")}
    assert (result.answer[0] == OUTDATED) == is_outdated
    assert succeed("report", folder).out.startswith(OUTDATED) == is_outdated
    page = result.report.read_text(encoding="utf-8")
    assert re.search(f"<h2[^>]*>.*{heading}", page, re.IGNORECASE)
    assert (OUTDATED in page) == is_outdated
    assert all(f">{name}</td>" in page for name in manifest(folder)["stages"])
    assert manifest(folder)["format_version"] == 2
    run = read_run(Path(folder))
    for path in Path(folder).glob("arrays/*"):
        assert run.arrays(f"arrays/{path.name}")
        path.write_bytes(path.read_bytes()[:-4] + b"oops")
        with pytest.raises(ValueError, match=f"{path.name} is damaged"):
            run.arrays(f"arrays/{path.name}")


def test_a_claim_with_a_value_and_no_verdict_had_too_few_concepts():
    verdicts = ["not tested", "not tested", "supported"]
    claims = pd.DataFrame({"claim": "cka", "value": [0.3, np.nan, 0.3], "verdict": verdicts})
    causes = with_todays_columns("claims", claims, is_edited=False)["cause"]
    assert causes.tolist() == ["too_few", "", ""]


def test_subspaces_and_decoders_come_back():
    assert np.any(subspan.load("steer").subspace(at="subject", layer=1).direction("plural"))
    assert subspan.load("model").subspace(layer=0).basis.any()
    assert subspan.load("probed").decoder().subspace("step", 0).any()
    assert subspan.load("probed").decoder(2).steps == [0, 2, 4]
    assert subspan.load("probed/superseded/train-1").decoder().steps == [0, 2]
    assert subspan.load("compiled").decoder().generate([3, 1])[5:-1].tolist() == [3, 1]


@pytest.mark.parametrize(
    ("folder", "task"), [("task", "count"), ("probed", "echo.py"), ("compiled", "echo.py")]
)
def test_a_model_is_probed_as_it_is(folder, task):
    before = files(f"{folder}/checkpoints")
    said = succeed("rasp-probe", task, "--out", folder, "--set=probe_tokens=100").err
    assert re.search("Reusing (training|compilation)\nReusing scoring by length", said)
    assert "Running probes" in said and files(f"{folder}/checkpoints") == before
    assert not read_run(Path(folder)).is_outdated
    if folder == "task":
        page = Path(folder, "report.html").read_text(encoding="utf-8")
        assert "count_end_num" in page and not Path(folder, "superseded").exists()
        assert "<dt>preset" not in page  # the default preset is not the one that trained this model


def test_an_unfinished_training_resumes():
    settings = manifest("probed")["stages"]["train"]["settings"]
    started = manifest("probed")["stages"]["train"] | {"state": "started"}
    unfinished = manifest("probed") | {"stages": {"train": started}, "derived": []}
    Path("probed/manifest.json").write_text(json.dumps(unfinished))
    shutil.rmtree("probed/checkpoints/4")
    given = [f"--set={name}={value}" for name, value in settings.items() if name != "task"]
    said = succeed(
        "rasp-train", "echo.py", "--preset=smoke", "--out=probed", *given, "--set=test_length=14"
    ).err
    assert "Resuming training" in said and "from the checkpoint at step 2" in said


@pytest.mark.usefixtures("hub")
def test_steer_and_compare_work_and_the_stored_verdicts_stay():
    before = subspan.load("steer").tables
    for toward in ("singular", "plural"):
        assert OUTDATED in succeed("steer", "steer", f"--toward={toward}", *STEER).out
    after = subspan.load("steer").tables
    assert set(after) == set(before)
    pd.testing.assert_frame_equal(after["verdicts"], before["verdicts"])
    assert after["generations"]["text"].tolist() == before["generations"]["text"].tolist()
    shutil.copytree("steer", "copy")
    assert OUTDATED in succeed("compare", "copy", "steer", "--device=cpu", "--out=both").out
    assert subspan.load("both").answer[0] == OUTDATED


def test_an_analysis_is_redone_from_its_activations_and_kept():
    before = subspan.load("model").tables["claims"].set_index("claim")["paper"]
    shutil.copytree("model", "copy")
    result = succeed("llm-compare", "model", "copy", "--protocol=paper", "--out=both")
    assert ("Running analysis" in result.err, "Loading" in result.err) == (True, False)
    assert OUTDATED in result.out  # the patching still is
    assert Path("model/superseded/analyze-1/tables/subspace.csv").is_file()
    after = subspan.load("model").tables["claims"].set_index("claim")["paper"]
    assert after[before.index].tolist() == pytest.approx(before.tolist(), abs=0.01)
