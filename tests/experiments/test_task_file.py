"""Users' own tasks: the tutorial, the examples, and what can be wrong with a file."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from experiments.rasp.plan import make_plan
from jax_rasp.rasp import EOS, generate
from jax_rasp.tasks import data
from jax_rasp.tasks.task import prompt
from tests.command_line import subspan, succeed
from tests.manual import DOCS, TUTORIAL, TUTORIAL_FILE


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(old="", new=""):
    assert old in TUTORIAL_FILE
    Path("gaps.py").write_text(TUTORIAL_FILE.replace(old, new, 1))
    return "gaps.py"


def test_a_wrong_program_gets_the_counterexample_that_the_tutorial_shows():
    result = subspan("rasp-check", write("minimum(", "maximum("))
    assert (result.status, result.out) == (2, "")
    assert f"```text\n{result.err}```" in TUTORIAL.read_text(encoding="utf-8")
    assert "right answer" in succeed("rasp-run", "gaps.py", 5, 2).out


def test_the_counterexample_is_a_shortest_one():
    result = subspan("rasp-check", write("cumsum(in_output))", "cumsum(in_output).clip(0, 4))"))
    assert len(re.search("found: (.*)", result.err)[1].split()) == 4


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("minimum(mask(x, (x >= 0) & ~in_output, 9))", "full(x, x.max())", "not causal.*'lowest'"),
        ("item - lowest)", "item - lowest + 0 * x[1])", "not causal: it fails on the prefix BOS"),
        (
            "range(10)}",
            'range(10), "plus": 9}',
            "collide in TOKENS: 'digit' and 'plus' both have 9",
        ),
        ("range(10)}", 'range(10), "plus": -1}', "collide in TOKENS: 'BOS' and 'plus'"),
        ("range(10)}", "range(9)}", "token 9, whose id collides with EOS"),
        ("range(10)}", "range(10**12)}", "from 0 to 9999"),
        ("TOKENS", "BOS = 0\nTOKENS", "sets BOS to 0"),
        ("TOKENS", 'SETTINGS = {"vocab_size": 10}\nTOKENS', "at least 12"),
        ("TOKENS", 'SETTINGS = {"colour": 1}\nTOKENS', "Unknown setting 'colour'"),
        ("item - min(inputs)", "min(inputs) - item", "answer returned the token -"),
        ("item - min(inputs)", "item / 2", "answer must return a list of whole numbers"),
        ("size=size)", "size=size * 99)", "Even at size 1"),
        ("return rng.", "return __import__('numpy').random.default_rng().", "randomness from rng"),
        ("size=size)", "size=[1, 2][size - 1])", "line 8, in sample at size 3: IndexError"),
        ("def answer", "def reply", r"define the function answer\(inputs\)"),
        ("def answer(inputs):", "def answer(inputs)", "gaps.py, line 11"),
        ("from jax_rasp.rasp", "from nowhere", "line 1, on loading: ModuleNotFoundError"),
        ('named("item"', 'named("lowest"', "line 20, in program: .* two intermediates"),
        ("return where", "where", "in program: it returned nothing"),
    ],
)
def test_a_faulty_file_gets_a_short_message_before_anything_is_trained(old, new, cause):
    result = subspan("rasp-study", write(old, new), "--set", "steps=1")
    assert (result.status, result.out) == (2, "")
    assert re.search(cause, result.err), result.err
    assert len(result.err.removeprefix("Checking gaps\n").splitlines()) <= 2
    assert not Path("runs").exists()


def test_a_file_reads_the_same_however_it_is_saved():
    clean = make_plan(write())
    saved = "# naïve\n" + TUTORIAL_FILE.replace("    ", "\t")
    Path("gaps.py").write_bytes(saved.replace("\n", "\r\n").encode("utf-8-sig"))
    assert make_plan("gaps.py").hashes == clean.hashes
    renamed, resampled = (
        make_plan(write(*change)) for change in [('"item"', '"it"'), ("(9)", "(8)")]
    )
    assert renamed.hashes["train"] == clean.hashes["train"] != resampled.hashes["train"]
    assert renamed.hashes["probe"] != clean.hashes["probe"]
    assert make_plan(write("TOKENS", "UNUSED")).settings.data.vocab_size == 12


@pytest.mark.parametrize(
    ("name", "inputs", "output"),
    [
        ("mode", [4, 9, 9, 1], [9]),
        ("parity", [4, 1, 5, 0, 6, 1], [2, 4, 3, 6, 2]),
        ("reverse_addition", [11, 0, 12, 9, 13, 4, 10, 11, 0, 12, 0, 13, 7], [13, 1, 12, 0, 11, 1]),
    ],
)
def test_an_example_passes_the_check_and_trains_on_other_sequences(name, inputs, output):
    path = str(DOCS / "examples" / f"{name}.py")
    assert "agrees with the task" in succeed("rasp-check", path).out
    plan = make_plan(path, "smoke")
    task, settings = plan.task, plan.settings
    written = generate(task.program, prompt(inputs), eos=EOS, max_length=60).tolist()
    assert written == [*prompt(inputs), *output, EOS]
    fitting = data.fitting_rows(task, settings.data, 200)
    assert len(fitting) > 100 and not data.is_held_out(fitting, settings.data).any()


@pytest.mark.parametrize(
    ("task", "sources"),
    [("copy", ["next_token"]), ("count", [None, None, "next_token"]), ("dedup", [None, "step"])],
)
def test_the_check_marks_what_a_lookup_predicts(task, sources):
    tables = json.loads(succeed("rasp-check", task, "--json").out)["tables"]
    rows = tables["Accuracy without a model"]
    assert [row["trivial by"] for row in rows] == sources
    assert np.max([row["majority"] for row in rows]) < 0.95
