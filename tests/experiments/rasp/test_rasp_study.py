"""`rasp-study` from end to end, on the tutorial's file and outside the checkout."""

import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import sem

from experiments.rasp.plans.plan import was_trained_on
from experiments.rasp.report import views
from experiments.run_folder.files import read_table, where
from tests.command_line import intervening_on_any_model, succeed
from tests.manual import TUTORIAL, TUTORIAL_FILE, blocks

SMOKE = ["--preset", "smoke", "--set", "depth=1"]


@pytest.fixture(scope="module")
def tutorial(tmp_path_factory):
    folder, results = tmp_path_factory.mktemp("tutorial"), []
    (folder / "gaps.py").write_text(TUTORIAL_FILE)
    with chdir(folder), intervening_on_any_model():
        for line in "".join(blocks(TUTORIAL, "sh")).splitlines():
            arguments = shlex.split(line)[1:]
            results.append(succeed(*arguments, *(SMOKE if "rasp-study" in arguments else [])))
    return folder, results


@pytest.fixture
def copy(tutorial, tmp_path, monkeypatch, as_if_able):
    monkeypatch.chdir(shutil.copytree(tutorial[0], tmp_path / "copy"))


def test_the_tutorial_runs_as_printed(tutorial):
    folder, (ran, checked, studied) = tutorial
    assert "3 0 5" in ran.out
    assert "agrees with the task" in checked.out
    assert studied.out.splitlines()[-1] == "Report: runs/gaps/report.html"
    tables = {path.stem: read_table(path) for path in folder.glob("runs/gaps/tables/*.csv")}
    assert list(tables["probes"])[:4] == ["variable", "layer", "condition", "accuracy"]
    assert set(tables["probes"]["layer"]) == {-1, 0}
    assert set(tables["probes"]["condition"]) == {
        *("trained", "untrained", "shuffled", "majority", "token", "step", "next_token"),
        *("paper", "token_and_step", "token_and_next_token", "step_and_next_token"),
    }
    assert list(tables["erasure"])[:6] == [
        *("variable", "layer", "method", "rank", "length", "exact_match")
    ]
    assert set(tables["erasure"]["method"]) == {
        *("intact", "probe", "random", "centred", "variance_matched", "leace")
    }
    assert list(tables["interchange"])[:5] == ["variable", "layer", "rank", "condition", "accuracy"]
    assert set(tables["interchange"]["condition"]) == {
        *("learned", "means", "probe", "random", "whole", "untrained", "wrong_source"),
        "means_wrong_source",
    }
    assert set(tables["verdicts"]["interchange_reason"]) == {"the model cannot do the task"}
    assert tables["verdicts"]["variable"].tolist() == ["lowest", "item"]
    assert "decodable and used" not in set(tables["verdicts"]["verdict"])


def test_probing_uses_the_model_that_is_there_and_a_new_program_keeps_it(copy):
    assert "Running" not in succeed("rasp-erase", "gaps.py").err
    Path("gaps.py").write_text(
        TUTORIAL_FILE.replace('"item"', '"=<b>$x_{"').replace(
            "where(item == EOS, full(x, EOS)", 'where(item == EOS, named("end", full(x, EOS))'
        )
    )
    result = succeed("rasp-erase", "gaps.py")
    assert re.search("end +trivial +constant", result.out)
    assert "Reusing train" in result.err and "Running probe" in result.err
    assert Path("runs/gaps/superseded/probe-1/tables/erasure.csv").exists()
    assert "=&lt;b&gt;$x_{" in Path("runs/gaps/report.html").read_text(encoding="utf-8")
    assert "'=<b>$x_{" in set(pd.read_csv("runs/gaps/tables/probes.csv")["variable"])


def test_a_model_is_not_taken_for_that_of_a_file_whose_settings_changed(copy):
    stages = json.loads(Path("runs/gaps/manifest.json").read_text())["stages"]
    assert was_trained_on("gaps.py", stages)
    Path("gaps.py").write_text(TUTORIAL_FILE + "SETTINGS = {'depth': 4}")
    assert not was_trained_on("gaps.py", stages)


def test_seeds_are_gathered_with_intervals(copy):
    result = succeed("rasp-study", "gaps.py", *SMOKE, "--seeds", 2, "--json")
    assert result.err.count("Running train") == 1
    printed = json.loads(result.out)
    assert printed["report"] == "runs/gaps-2-seeds/report.html"
    probes = read_table(Path("runs/gaps-2-seeds/tables/probes.csv"))
    accuracies = where(probes, variable="lowest", condition="trained", chosen=True)["accuracy"]
    assert accuracies.nunique() == 2
    shown = printed["tables"]["Probe accuracy on unseen sequences"][0]["accuracy"]
    assert shown.startswith(f"{accuracies.mean():.3f} [")


def test_table_1_takes_the_most_harmful_layer_and_says_when_the_rank_tells_nothing():
    random = np.linspace(0.5, 0.9, 10)
    rows = [
        {"variable": name, "layer": layer, "method": method, "rank": rank * (method != "intact")}
        | {"length": length, "exact_match": value * share, "draw": draw}
        for name, rank in (("narrow", 4), ("wide", 60))
        for layer, erased in ((0, 0.6), (1, 0.2))
        for method, values in (("intact", [1.0]), ("probe", [erased]), ("random", random))
        for draw, value in enumerate(values)
        for length, share in ((10, 1), (20, 0.5))
    ]
    table = views.table_1(pd.DataFrame(rows).assign(task="t", whole=True, width=64))
    assert table["note"].tolist() == ["", views.NOTHING_TOLD]
    assert table.loc[0, ["layer", "baseline", "erased", "random", "SEM"]].tolist() == pytest.approx(
        [1, 0.75, 0.15, 0.525, sem(0.75 * random)]
    )
