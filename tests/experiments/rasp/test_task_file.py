"""Users' own tasks: the tutorial, the examples, and what can be wrong with a file."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from experiments.rasp.plans.plan import make_plan
from experiments.rasp.plans.presets import FIELDS
from experiments.rasp.tasks import task_file
from experiments.run_folder.folder import open_run
from experiments.user_code import guard, python_file
from jax_rasp.rasp import EOS, generate
from jax_rasp.tasks import data
from jax_rasp.tasks.task import prompt
from stats.errors import InputError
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
        ("return where", "return item, where", r"output must be one sequence.*shape \(2, "),
        ("return where", "return {}, where", "output is no RASP-L sequence"),
        ("    item =", '    named("pair", [x, x])\n    item =', "'pair' must be one sequence"),
        ("item - lowest", "item * 2**30 * 4", "line 21, in program: .* 32 bits"),
        ("return [item", "return range(10**15) or [item", "answer returned more than 100,000"),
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


@pytest.mark.parametrize("preset", ["quick", "standard", "paper"])
def test_a_files_lengths_hold_under_every_preset(preset):
    lengths = make_plan(str(DOCS / "examples" / "reverse_addition.py"), preset).settings.data
    assert (lengths.train_length, lengths.test_length) == (41, 83)


@pytest.mark.parametrize(
    ("task", "sources"),
    [
        ("copy", ["next_token"]),
        # The start is read only for the first output, where it is the next token.
        ("count", ["next_token", None, "next_token"]),
        ("dedup", [None, "step"]),
    ],
)
def test_the_check_marks_what_a_lookup_predicts(task, sources):
    tables = json.loads(succeed("rasp-check", task, "--json").out)["tables"]
    rows = tables["Accuracy without a model"]
    assert [row["trivial by"] for row in rows] == sources
    assert np.max([row["majority"] for row in rows]) < 0.95


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("steps=1e12", "steps can be at most 10,000,000"),
        ("steps=1e308", "steps can be at most"),
        ("dataset_size=1e15", "steps that dataset_size gives"),
        ("seed=1e30", "seed is a whole number from 0 to 2147483647"),
        ("depth=100000", "depth can be at most 128"),
        ("width=8192", "weights, and the limit is 1,000,000,000"),
        ("holdout=0.9999999", "holdout must lie"),
        *(
            (f"{name}=1e12", f"{name} can be at most")
            for name in FIELDS
            if FIELDS[name].type is int
            and name not in ("seed", "heads", "dataset_size", "checkpoint_every", "keep_every")
        ),
    ],
)
def test_a_setting_past_its_limit_is_refused(setting, cause):
    name, value = setting.split("=")
    with pytest.raises(InputError, match=cause):
        make_plan("dedup", "paper", {name: value})


@pytest.fixture
def stopped(monkeypatch):
    """In place of ending the process, the message goes to a list, which a task file can wait on."""
    monkeypatch.setattr(sys, "stopped", [], raising=False)
    monkeypatch.setattr(guard, "_end_process", sys.stopped.append)
    return sys.stopped


WAIT = "while not __import__('sys').stopped"


@pytest.mark.parametrize(
    ("old", "endless", "place"),
    [
        ("    return rng", f"    {WAIT} and size == 2: pass\n", "line 8, in sample at size 2"),
        ("    return [item", f"    {WAIT}: __import__('time').sleep(1)\n", "line 13, in answer"),
        ("    in_output =", f"    {WAIT}: x = x + 0\n", "line 18, in program"),
        ("TOKENS", f"{WAIT}: pass\n", "line 3, on loading"),
    ],
)
def test_code_that_never_returns_is_named(old, endless, place, stopped, monkeypatch):
    limit = (python_file, "LOAD_SECONDS") if "loading" in place else (task_file, "CALL_SECONDS")
    monkeypatch.setattr(*limit, 0.25)
    succeed("rasp-run", write(old, endless + old))
    assert f"{place}: it did not finish within the limit" in stopped[0]


def test_a_sampler_that_never_returns_in_the_thread_that_feeds_training_ends_the_command():
    in_thread = "__import__('threading').current_thread().name != 'MainThread'"
    path = write("    return rng", f"    while {in_thread}: pass\n    return rng")
    program = "import cli; from experiments.rasp.tasks import task_file as t; t.CALL_SECONDS = 1"
    command = [sys.executable, "-c", f"{program}; cli.main()", "rasp-train", path, "--preset=smoke"]
    environment = os.environ | {"PYTHONPATH": str(DOCS.parent)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 2
    assert re.match("Error: gaps.py, line 8, in sample .* not finish", done.stderr.splitlines()[-1])


def task_with_helpers(folder, top, inside, files):
    """A task that runs `top` on loading, and `inside` in `answer`, which returns `[LOW]`."""
    source = TUTORIAL_FILE.replace("return [item", f"{inside}\n    return [LOW] or [item")
    for name, text in {"task.py": f"{top}\n{source}", **files}.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)
    return task_file.read_task_file(Path(folder, "task.py"))


ADD_LIB = "import sys, pathlib; sys.path.insert(0, str(pathlib.Path(__file__).parent / 'lib'))"
IMPORTS = {
    "at the top": ("from helpers import LOW", "", "helpers.py", {}),
    "in a function": ("", "import helpers; LOW = helpers.LOW", "helpers.py", {}),
    "through a helper": (
        "from first import low",
        "LOW = low()",
        "helpers.py",
        {"first.py": "def low():\n    from helpers import LOW\n    return LOW"},
    ),
    "in a package": (
        "",
        "import kit.first; LOW = kit.first.LOW",
        "kit/second.py",
        {"kit/__init__.py": "", "kit/first.py": "from .second import LOW"},
    ),
    "in a bare folder": ("", "from kit import first; LOW = first.LOW", "kit/first.py", {}),
    "by importlib": ("import importlib; LOW = importlib.import_module('h').LOW", "", "h.py", {}),
    "on its own path": (ADD_LIB, "from helpers import LOW", "lib/helpers.py", {}),
    "named as one of ours": ("from stats import LOW", "", "stats.py", {}),
}


@pytest.mark.parametrize(("top", "inside", "helper", "others"), IMPORTS.values(), ids=IMPORTS)
def test_each_task_file_has_its_own_helpers(top, inside, helper, others):
    path_before = list(sys.path)
    first, second = (
        task_with_helpers(folder, top, inside, others | {helper: f"LOW = {low}"})
        for folder, low in (("a", 1), ("b", 7))
    )
    assert [file.recipe.answer([0]) for file in (first, second, first)] == [[1], [7], [1]]
    assert sys.path == path_before and not {"helpers", "kit", "h"} & set(sys.modules)

    # No sample shows this edit.
    edited = task_with_helpers("a", top, inside, others | {helper: "LOW = 1; HIGH = 2"})
    assert edited.data_hash != first.data_hash and edited.source_hash != first.source_hash
    commented = task_with_helpers("a", top, inside, others | {helper: "LOW = 1  # the least"})
    assert (commented.data_hash, commented.source_hash) == (first.data_hash, first.source_hash)


def test_a_helper_is_read_again_after_an_edit_of_the_same_size():
    for low in (1, 2):
        file = task_with_helpers("a", "from helpers import LOW", "", {"helpers.py": f"LOW = {low}"})
        assert file.recipe.answer([0]) == [low]


def test_editing_a_helper_of_the_program_alone_keeps_the_model():
    path, hashes = write("    in_output =", "    import hints\n    in_output ="), []
    for text in ("A = 1", "A = 2"):
        Path("hints.py").write_text(text)
        hashes.append(make_plan(path).hashes)
    assert hashes[0]["train"] == hashes[1]["train"] and hashes[0]["probe"] != hashes[1]["probe"]


def test_a_syntax_error_in_a_helper_names_the_helper():
    with pytest.raises(InputError, match=r"helpers\.py, line 2"):
        task_with_helpers("a", "import helpers", "", {"helpers.py": "\nLOW ="})


def test_a_data_file_that_changes_what_the_task_gives_is_noticed(tmp_path, capsys):
    """It shows only in long inputs, or only in an intermediate."""
    Path("t.py").write_text(
        "from pathlib import Path\nfrom jax_rasp.rasp import *\n"
        "TOP, SHIFT = map(int, Path('data.txt').read_text().split())\n"
        "def sample(rng, size):\n    return rng.integers(TOP if size > 5 else 4, size=size)\n"
        "def answer(inputs):\n    return []\n"
        "def program(x):\n    named('shifted', x + SHIFT)\n    return full(x, EOS)\n"
    )

    def reused(data):
        Path("data.txt").write_text(data)
        plan = make_plan("t.py", "smoke", {"vocab_size": "8"})
        with open_run(tmp_path / "run", "task") as run:
            for name in ("train", "probe"):
                run.ensure(plan.stage(name, "cpu"), lambda: None)
        return re.findall(r"Reusing (\w+)", capsys.readouterr().err)

    assert reused("4 0") == [] and reused("4 0") == ["training", "probes"]
    assert reused("4 1") == ["training"] and reused("3 1") == []
