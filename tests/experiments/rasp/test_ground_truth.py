"""Compiled models through the commands: the positive control, rival programs and `calibrate`."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from scipy.stats import beta

import subspan
from experiments.rasp.method.rival_verdicts import COLUMNS, CORRUPTED, judge_rivals
from experiments.rasp.method.rivals import compare_programs
from experiments.rasp.method.subject import Subject
from experiments.rasp.tasks.task_file import read_task_file
from experiments.run_folder.files import read_table, where
from experiments.tools.calibrate import programs, report
from jax_rasp.compiler.weights import Compiled
from tests.command_line import subspan as run_command
from tests.command_line import succeed

TASK = """
from jax_rasp.rasp import BOS, EOS, cumsum, full, index_select, mask, named, where

SETTINGS = {"train_length": 12, "test_length": 12}

def sample(rng, size):
    return rng.integers(3, size=size)

def answer(inputs):
    return [sum(inputs[: end + 1]) % 3 for end in range(len(inputs))]

def fetch(x, values):
    return index_select(values, cumsum(cumsum(x == BOS) > 1))

def recurrent(x):
    named("decoy", index_select(x, full(x, 1)))
    item = named("item", fetch(x, x))
    return where(item == EOS, item, (item + mask(x, x != BOS)) % 3)

def counting(x):
    total = named("total", fetch(x, (cumsum(x == 1) - cumsum(x == 2)) % 3))
    return where(fetch(x, x) == EOS, full(x, EOS), total)

PROGRAMS = {"recurrent": recurrent, "counting": counting}
"""
FIRST = """
from jax_rasp.rasp import BOS, EOS, full, index_select, named, where

def sample(rng, size):
    return rng.integers(3, size=size)

def answer(inputs):
    return inputs[:1]

def program(x):
    return where(x == BOS, named("first", index_select(x, full(x, 1))), full(x, EOS))
"""
SMALL = ["--set=train_length=12", "--set=test_length=12", "--set=interchange_pairs=100"]


@pytest.fixture
def task(tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(tmp_path)
    Path("sums.py").write_text(TASK)
    return "sums.py"


@pytest.mark.parametrize(
    ("program", "rival"), [("recurrent", "counting"), ("counting", "recurrent")]
)
def test_a_compiled_model_is_an_ordinary_run_and_its_program_is_named(task, program, rival):
    made = succeed("rasp-compile", task, "--program", program, *SMALL)
    folder = Path(f"runs/sums-{program}-compiled")
    assert "3 items and up to 12 tokens" in made.err
    assert set(read_table(folder / "tables/exact_match.csv")["exact_match"]) == {1}
    assert "The output is right" in succeed("rasp-generate", task, 1, 2, 2, "--out", folder).out
    compared = succeed("rasp-compare", task, "--out", folder, *SMALL[2:])
    assert "Reusing compilation" in compared.err
    assert f'The model follows "{program}" and not "{rival}"' in compared.out
    assert f"def {program}" in (folder / "report.html").read_text(encoding="utf-8")

    name = {"recurrent": "item", "counting": "total"}[program]
    arrays = load_file(folder / "arrays/compiled.safetensors")
    layer = where(read_table(folder / "tables/compiled.csv"), variable=name)["layer"].item()
    stream = subspan.load(folder).decoder().run([-1, 1, 1, -2, -1, 1]).layers[layer]
    held = arrays[f"{name}/values"][(stream @ arrays[f"{name}/basis"].T).argmax(axis=1)]
    assert held[-2:].tolist() == {"item": [1, 1], "total": [1, 2]}[name]


def test_the_positive_control_stands_beside_the_trained_model(task):
    Path(task).write_text(FIRST)
    sizes = ["--preset=smoke", "--set=depth=1", "--set=test_length=12", "--set=steps=2"]
    studied = succeed("rasp-study", task, "--positive-control", *sizes)
    assert "Had the model run this very program" in studied.out
    assert "verdict if compiled" in studied.out
    assert "cannot do sums" in studied.err and "so nothing is erased or swapped" in studied.err
    assert not {"erasure", "interchange"} & set(subspan.load("runs/sums").tables)
    control = Path("runs/sums/positive-control")
    inside = read_table(control / "tables/recovery.csv").set_index("subspace")["inside"]
    assert inside["means"] > 0.99 > inside["whole"]
    again = succeed("rasp-erase", task, "--out", control, "--preset=smoke")
    assert "Running" not in again.err
    refused = run_command("rasp-probe", task, "--out", control, "--set=width=8")
    assert (refused.status, "no setting 'width'" in refused.err) == (2, True)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rasp-compare count", "takes 2 to 12 programs, and there are 1"),
        ("rasp-compare sums.py --rival sums.py", "Two programs are named 'counting'"),
        ("rasp-compare count --rival sums.py", "In the program 'recurrent': The program disagrees"),
        ("rasp-compile sums.py --program other", "recurrent, counting"),
    ],
)
def test_a_mistake_is_named_before_any_folder_is_made(task, command, cause):
    result = run_command(*command.split())
    assert (result.status, cause in result.err, Path("runs").exists()) == (2, True, False), result


def test_editing_a_rival_keeps_the_trained_model(task):
    before = read_task_file(Path(task))
    Path(task).write_text(TASK.replace('"total"', '"sum"').replace('"counting":', '"count":'))
    after = read_task_file(Path(task))
    assert (after.data_hash, list(after.programs)) == (before.data_hash, ["recurrent", "count"])
    assert after.source_hash != before.source_hash


def verdict(names, *rows, exact_match=1.0):
    scores = pd.DataFrame({"length": [1], "train_length": 1, "exact_match": exact_match})
    tables = {"rival_programs": pd.DataFrame({"program": names}), "exact_match": scores}
    return judge_rivals(tables | {"rivals": pd.DataFrame(rows, columns=COLUMNS)})[:2]


def test_a_model_may_follow_no_program_or_be_unable_to_tell_them_apart():
    def row(program, rival, agreement):
        return program, rival, CORRUPTED, "the input", None, 50, agreement, 0, 1

    assert verdict(["a", "b"], row("a", "b", 0.7), row("b", "a", 0.2)) == ("follows none", [])
    twins = row("a", "c", 1.0), row("b", "c", 1.0), row("c", "a", 0.0)
    assert verdict(["a", "b", "c"], *twins) == ("cannot be told apart", ["a", "b"])
    assert verdict(["a", "b"], row("a", "b", 1.0), exact_match=0.1)[0] == "not tested"


def test_swaps_tell_apart_programs_that_agree_on_every_sequence():
    plan = programs._plan(programs._model, 0)
    subject = Subject.decoder(plan, Compiled(plan.layout, 0).params())
    subject = replace(subject, plan=replace(plan, sizes=replace(plan.sizes, interchange_pairs=120)))
    found = compare_programs(
        subject, {"rival": programs._rival_claim, "right": programs._right_claim}
    )
    assert CORRUPTED not in set(found.tables["rivals"]["test"])
    assert verdict(["rival", "right"], *found.tables["rivals"].to_numpy()) == ("follows", ["right"])


def test_one_seed_of_every_case_is_calibrated(tmp_path, monkeypatch):
    """Those of `ask` are in test_impostors.py, and the deeper model's in test_scrubbing.py."""
    monkeypatch.delitem(programs.CLAIMS, programs._redundant_model)
    command = ["calibrate", "--only=rasp", "--only=fars", "--seeds=1", "--out", tmp_path]
    printed = succeed(*command).out
    trials = read_table(tmp_path / "tables/trials.csv")
    rasp = where(trials, study="rasp")
    assert set(rasp["case"]) < set(programs.TRUTHS) and rasp["case"].nunique() == 9
    assert where(rasp, truth="yes", question="not needed")["positive"].all()
    assert not where(rasp, truth="no")["positive"].any()
    assert where(rasp, truth="yes", question="used")["positive"].all()
    fars = where(trials, study="fars")
    assert where(fars, truth="no")["positive"].mean() <= report.MOST_FALSE
    judged = where(fars, truth="yes").query("verdict != 'confounded'")
    assert judged["positive"].mean() >= report.LEAST_FOUND
    assert set(fars.loc[fars["case"].str.contains("TriForm"), "verdict"]) == {"confounded"}
    assert "kinds of false claim in at most 0 of 1 seed" in printed.split("RASP-L affirmed")[1][:80]
    assert "Running" not in succeed(*command).err


def test_a_rate_misses_its_target_only_beyond_sampling_error():
    def rate(truth, positives):
        labels = {"study": "s", "case": "c", "question": "q", "truth": truth, "verdict": "v"}
        seeds = {"positive": np.arange(30) < positives, "tested": np.arange(30) < 20}
        return report.rates(pd.DataFrame(labels | seeds)).iloc[0]

    assert [rate("no", count)["missed"] for count in (3, 4)] == [False, True]
    assert [rate("yes", count)["missed"] for count in (15, 16)] == [True, False]
    expected = beta.ppf(0.025, 4, 17), beta.ppf(0.975, 5, 16)
    assert tuple(rate("no", 4)[["low", "high"]]) == pytest.approx(expected)
