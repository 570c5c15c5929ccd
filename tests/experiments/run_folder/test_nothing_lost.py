"""Kills, a full disk and damaged files."""

import resource
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from experiments.rasp.plans.plan import make_plan
from experiments.run_folder import pieces
from experiments.run_folder.folder import open_run
from jax_rasp.decoder import checkpoint
from tests.command_line import subspan, succeed
from tests.experiments.run_folder.test_runs import ensure, values

ROOT = Path(__file__).parents[3]
FORMAT_1 = ROOT / "tests/fixtures/format-1"
TINY = {"depth": "1", "steps": "400", "checkpoint_every": "20", "test_length": "8"}
TRAIN = ["rasp-train", "sort", "--preset", "smoke", "--device", "cpu"]
TRAIN += [f"--set={name}={value}" for name, value in TINY.items()]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def kill_at_a_random_moment(command, watched, seed):
    """Wait until a few new things match `watched`, and a random while longer."""
    rng, seen = np.random.default_rng(seed), set(Path().glob(watched))
    wanted = len(seen) + rng.integers(2, 5)
    arguments = [sys.executable, ROOT / "cli.py", *map(str, command)]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while len(seen) < wanted and process.poll() is None:
            seen |= set(Path().glob(watched))
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
    assert process.returncode == -9


@contextmanager
def full_disk(largest_file):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_killed_training_ends_with_the_weights_of_an_unbroken_run(without_figures):
    succeed(*TRAIN, "--out", "whole")
    kill_at_a_random_moment([*TRAIN, "--out", "broken"], "broken/checkpoints/*", seed=0)
    with full_disk(20_000):
        result = subspan(*TRAIN, "--out", "broken")
    assert (result.status, "disk full" in result.err) == (2, True)
    assert "from the checkpoint at step" in succeed(*TRAIN, "--out", "broken").err
    settings = make_plan("sort", "smoke", TINY).settings
    ends = [checkpoint.restore(Path(name, "checkpoints"), settings) for name in ("whole", "broken")]
    assert ends[0].step == 400
    jax.tree.map(np.testing.assert_array_equal, *map(vars, ends))


def test_killed_extraction_resumes_part_way_to_the_same_values(model_folders, monkeypatch):
    command = ["llm-extract", "--model", model_folders[0], "--instances", 20, "--device", "cpu"]
    succeed(*command, "--out", "whole")
    watched = "broken/.pieces/extract/*/[0-9]*"
    kill_at_a_random_moment([*command, "--out", "broken"], watched, seed=1)
    kept = sorted(Path().glob(watched))
    kept[0].write_bytes(kept[0].read_bytes()[:-4] + b"oops")
    written, write = [], pieces.write_arrays
    monkeypatch.setattr(pieces, "write_arrays", lambda *given: written.append(write(*given)))
    with full_disk(200_000):
        result = subspan(*command, "--out", "broken")
    assert (result.status, "activations.safetensors" in result.err) == (2, True)
    assert f"{kept[0]} is damaged" in result.err
    assert "Resuming extract" in succeed(*command, "--out", "broken").err
    assert len(written) == 17 - len(kept) + 1
    whole, broken = (
        load_file(f"{name}/arrays/activations.safetensors") for name in ("whole", "broken")
    )
    np.testing.assert_array_equal(whole["activations"], broken["activations"])
    assert not Path("broken/.pieces").exists()


@pytest.mark.usefixtures("without_figures")
def test_interrupted_patching_resumes_part_way_to_the_same_table(model_folders, monkeypatch):
    command = ["llm-patch", "--model", model_folders[0], "--pair", "en-fr", "--preset", "smoke"]
    command += ["--protocol", "paper", "--layers", "1"]
    succeed(*command, "--out", "whole")
    written, write = [], pieces.write_arrays

    def write_then_interrupt(path, piece):
        write(path, piece)
        if "patch-" in str(path):
            written.append(path.name)
            raise KeyboardInterrupt

    monkeypatch.setattr(pieces, "write_arrays", write_then_interrupt)
    assert [subspan(*command, "--out", "broken").status for _ in range(3)] == [130, 130, 0]
    assert written == ["0.safetensors", "27.safetensors"]
    tables = [Path(name, "tables/patching.csv").read_text() for name in ("whole", "broken")]
    assert tables[0] == tables[1]


def test_an_interrupted_move_to_superseded_is_finished(tmp_path, monkeypatch):
    ensure(tmp_path)
    ensure(tmp_path, "second", needs=["first"])
    rename = Path.rename

    def rename_then_interrupt(*arguments):
        rename(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Path, "rename", rename_then_interrupt)
        ensure(tmp_path, value=2)
    ensure(tmp_path, value=2)
    assert values(tmp_path) == {"first": 2}
    assert values(tmp_path / "superseded/first-1") == {"first": 1, "second": 1}


def test_a_second_process_cannot_write_to_a_folder_in_use():
    folder = shutil.copytree(FORMAT_1 / "task", "run")
    with open_run(Path(folder)):
        command = [sys.executable, ROOT / "cli.py", "report", folder]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (result.returncode, "Another command is using run" in result.stderr) == (2, True)


@pytest.mark.parametrize("cut", [-3, -len("1\n")])
def test_a_table_that_is_cut_short_is_named_and_not_read(tmp_path, cut):
    ensure(tmp_path)
    table = tmp_path / "tables/first.csv"
    table.write_bytes(table.read_bytes()[:cut])
    result = subspan("report", tmp_path)
    assert (result.status, f"{table} is damaged" in result.err) == (2, True)
    assert ensure(tmp_path)
