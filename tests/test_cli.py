import csv
import inspect
import json
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import create_autospec

import pandas as pd
import pytest

import cli
from experiments.console import Outcome
from jax_rasp.decoder import checkpoint
from llm_bridge.triform import build_triform
from tests.command_line import subspan, succeed

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], {"numpy", "jax", "torch", "rich", "pandas"}),
        (["llm-study", "--help"], {"numpy", "jax", "torch", "rich", "pandas"}),
        (["llm-stimuli"], {"jax", "torch"}),
        (["rasp-run", "copy"], {"torch", "flax"}),
    ],
)
def test_a_command_imports_only_what_it_needs(arguments, unwanted):
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert not imported & unwanted


REQUIRED = {"steer": "run --toward a", "calibrate": "", "bench": "", "gpu-check": ""}


@pytest.mark.parametrize("name", [*cli.subspan.commands, "rasp-erase --model=m"])
def test_the_options_of_a_command_fit_the_function_that_does_its_work(name, monkeypatch):
    def stand_in(target):
        found = resolve_name(target)
        return found if inspect.isclass(found) else create_autospec(found, return_value=Outcome({}))

    monkeypatch.setattr(cli, "resolve_name", stand_in)
    needs_none = name.startswith("llm-") and name != "llm-compare"
    succeed(*name.split(), *REQUIRED.get(name, "" if needs_none else "argument").split())


def test_rasp_run_prints_each_intermediate_under_the_tokens():
    assert succeed("rasp-run", "count", 0, 2).out.splitlines()[1:7] == [
        "position         0    1  2    3    4    5  6  7    8",
        "token            BOS  0  2    EOS  BOS  0  1  2    EOS",
        "count_start_num  .    0  0    0    0    0  0  0    0",
        "count_end_num    .    .  2    2    2    2  2  2    2",
        "count_is_end     0    0  1    0    0    0  0  1    0",
        "next token       .    1  EOS  BOS  0    1  2  EOS  BOS",
    ]
    result = json.loads(succeed("rasp-run", "dedup", 4, 1, 4, 0, "--json").out)
    assert result["tables"]["Result"] == [{"output": "4 1 0"}]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("rasp-train reverse", "copy, sort, count, dedup"),
        ("rasp-train", "Missing argument"),
        ("rasp-train count --preset huge", "'quick', 'standard', 'paper', 'smoke'"),
        ("rasp-train count --set colour=red", "depth, heads, width"),
        ("rasp-train count --set width=wide", "whole number"),
        ("rasp-train sort --set width=33", "multiple of heads"),
        ("rasp-train count --set learning_rate=nan", "learning_rate"),
        ("rasp-train count --set test_length=300", "positions"),
        ("rasp-train copy --set vocab_size=20", "Raise vocab_size"),
        ("rasp-train count --set train_length=3", "shortest"),
        ("rasp-train count --device abacus", "device"),
        ("rasp-study copy reverse", "or name a .py file"),
        ("rasp-study copy copy", "one name"),
        ("rasp-study copy --seeds 0", "--seeds"),
        ("rasp-probe missing.py", "does not exist"),
        ("rasp-erase copy --set probe_tokens=0", "probe_tokens"),
        ("rasp-run count 7 3", "no smaller"),
        ("rasp-run count 0 99999", "512 tokens"),
        ("rasp-run sort 3 3", "no repeats"),
        ("rasp-run sort a", "not a valid integer"),
        ("llm-patch --pair en-latin", "en, zh, fr, code, math, structured"),
        ("llm-patch --model ./no/such/folder", "neither a folder nor a hub name"),
        ("llm-patch --model .", "no config.json"),
        ("llm-patch --model MODEL --layers 0,3", "from 0 to 2"),
        ("llm-patch --model MODEL --device abacus", "device"),
        ("llm-study --model MODEL --model ./no/such/folder", "no/such/folder"),
        ("llm-analyze --model MODEL --instances 31", "up to 3240 stimuli"),
        ("llm-study --model MODEL --instances 31", "up to 3240 stimuli"),
        ("llm-stimuli --instances 0", "1 to 200"),
        ("llm-stimuli --out stimuli.xlsx", ".csv"),
        ("llm-compare one", "two or more"),
        ("llm-compare one two", "not a run folder"),
        ("report nowhere", "not a run folder"),
    ],
)
def test_a_mistake_gets_a_short_message_and_writes_nothing(command, cause, model_folders, tmp_path):
    result = subspan(*(model_folders[0] if word == "MODEL" else word for word in command.split()))
    assert (result.status, result.out) == (2, "")
    assert cause in result.err
    assert len(result.err.splitlines()) <= 2
    assert list(tmp_path.iterdir()) == []


def test_llm_stimuli_exports_the_set_and_overwrites_nothing_else():
    for _ in range(2):
        assert "432 stimuli" in succeed("llm-stimuli", "--instances", 4, "--seed", 2).out
    assert subspan("llm-stimuli").status == 2
    with Path("triform.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.DictReader(file)) == [asdict(row) for row in build_triform(4, 2)]


def test_rasp_train_resumes_reuses_and_keeps_what_it_replaces(monkeypatch):
    command = ["rasp-train", "count", "--preset", "smoke", "--set", "checkpoint_every=10"]
    save = checkpoint.save

    def save_then_interrupt(folder, snapshot, keep_every):
        save(folder, snapshot)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(checkpoint, "save", save_then_interrupt)
        assert subspan(*command).status == 130
    resumed = succeed(*command)
    assert "checkpoint at step 10" in resumed.err
    assert resumed.out.splitlines()[-1] == "Report: runs/count/report.html"
    scores = pd.read_csv("runs/count/tables/exact_match.csv")
    assert list(scores)[:3] == ["length", "exact_match", "n"]
    assert scores["length"].tolist() == list(range(7, 33))
    assert pd.read_csv("runs/count/tables/loss.csv")["step"].tolist() == list(range(1, 29))
    assert {file.suffix for file in Path("runs/count/figures").iterdir()} == {".png"}
    succeed("report", "runs/count")
    assert Path("runs/count/figures/exact_match.pdf").read_bytes().startswith(b"%PDF")

    again = succeed(*command)
    assert (again.err.split("\n"), again.out) == (
        ["Reusing training", "Reusing scoring by length", ""],
        resumed.out,
    )
    longer = succeed(*command, "--set", "test_length=40")
    assert "Reusing train" in longer.err
    assert pd.read_csv("runs/count/tables/exact_match.csv")["length"].max() == 40
    assert pd.read_csv("runs/count/superseded/evaluate-1/tables/exact_match.csv").equals(scores)


def test_divergence_is_reported_not_saved():
    result = subspan("rasp-train", "copy", "--preset", "smoke", "--set", "learning_rate=1e30")
    assert (result.status, "diverged" in result.err) == (2, True)
    assert not Path("runs/copy/checkpoints").exists()


@pytest.mark.parametrize(
    "words", ["CUDA out of memory. Tried to allocate 2 GiB", "RESOURCE_EXHAUSTED: Out of memory"]
)
def test_a_full_gpu_is_a_message_and_no_traceback(words, monkeypatch):
    def fail(options, out):
        raise RuntimeError(words)

    monkeypatch.setattr("experiments.fars.commands.patch_command", fail)
    result = subspan("llm-patch")
    assert (result.status, result.err) == (2, "Error: Out of memory. Finished stages are kept.\n")
