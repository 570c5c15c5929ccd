"""The benchmark's bookkeeping, with a made-up clock. Nothing here depends on speed."""

import time
from contextlib import suppress
from itertools import count

import numpy as np
import pandas as pd
import psutil
import pytest
import torch

from experiments.tools.bench import benchmark, commands, gpu_check, maps, peers
from experiments.tools.bench.benchmark import Benchmark, Entry, Peer, Setup, run_benchmark
from experiments.tools.bench.commands import Ending
from experiments.tools.bench.subjects import agreement_table
from tests.command_line import subspan, succeed


def test_medians_ratios_and_verdicts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(benchmark.time, "perf_counter", lambda: clock[0])

    def taking(seconds, answer=(1.0, 2.0), **options):
        calls = count()

        def run():
            clock[0] += seconds[next(calls)]
            return np.array(answer)

        return Entry(run, **options)

    def absent():
        raise ModuleNotFoundError(name="rival")

    others = [
        Peer("slow", lambda: taking([9, 20, 30, 10]), 10),
        Peer("close", lambda: taking([9, 4, 4, 4]), 3),
        Peer("partial", lambda: taking([1, 1, 1, 1], [1.0], share=0.01), 3),
        Peer("wrong", lambda: taking([9, 90, 90, 90], [1.0, np.nan]), 3),
        Peer("absent", absent, 3),
    ]
    trial = Benchmark(size="", ours=taking([50, 1, 2, 7]), peers=others, flops=6, rate=lambda: 4)
    table = pd.DataFrame(run_benchmark(trial, 3))
    assert table.loc[0, ["our_first", "our_low", "our_seconds", "our_high"]].tolist() == [
        50,
        1,
        2,
        7,
    ]
    assert table["ratio"].tolist()[:3] == pytest.approx([10, 2, 50])
    assert table["rate_share"][0] == 0.75
    assert table["result"].tolist() == [
        "met",
        "missed",
        "met",
        "answers differ",
        "rival is not installed",
    ]


def test_where_answers_are_not_unique_only_a_peers_lead_is_a_difference():
    others = [Peer(name, lambda name=name: Entry(lambda: name)) for name in ("worse", "better")]
    scores = {"ours": 0.5, "worse": 0.1, "better": 0.6}
    trial = Benchmark(
        size="", ours=Entry(lambda: "ours"), peers=others, score=scores.get, repeats=2
    )
    table = pd.DataFrame(run_benchmark(trial, None))
    assert table["result"].tolist() == ["no target", "answers differ"]
    assert table[["peer_score", "repeats"]].to_numpy().tolist() == [[0.1, 2], [0.6, 2]]


def test_a_command_runs_in_a_copy_of_its_folder_and_its_memory_is_measured(tmp_path, monkeypatch):
    start = tmp_path / "start"
    start.mkdir()
    (start / "count").write_text("1")
    (tmp_path / "cli.py").write_text(
        "import pathlib, sys, time\n"
        "count = pathlib.Path(sys.argv[-1], 'count')\n"
        "assert count.read_text() == '1'\n"
        "count.write_text('2')\n"
        "held = b'x' * 200_000_000\n"
        "time.sleep(0.5)\n"
        "sys.exit('It broke.' if sys.argv[1] == 'break' else 0)\n"
    )
    monkeypatch.setattr(commands, "CLI", tmp_path / "cli.py")
    setup = Setup(small=True, device="cpu", seed=0, model=None, scratch=tmp_path)
    counting = commands._timing("", ["count"], setup, start).ours
    counting.run()
    counting.run()
    assert 2e8 < counting.peak_bytes() < 3e8
    with pytest.raises(RuntimeError, match="status 1: It broke"):
        commands._timing("", ["break"], setup, start).ours.run()


@pytest.mark.parametrize("tool", ["hooks", "nnsight", "pyvene"])
@pytest.mark.parametrize("make", [maps.joint_swap, maps.interchange])
def test_a_peer_gives_our_answers_under_edits_that_matter(make, tool, tmp_path, monkeypatch):
    if tool == "hooks":  # they stand in for a tool, so this runs without the bench extra
        tool = "nnsight"
        monkeypatch.setattr(peers, "_nnsight_forward", peers._hooks_forward)
    else:
        pytest.importorskip(tool)
    trial = make(Setup(small=True, device="cpu", seed=0, model=None, scratch=tmp_path))
    theirs = next(peer for peer in trial.peers if peer.name == tool).prepare().run()
    ours = trial.ours.run()[: len(theirs)]
    np.testing.assert_allclose(theirs, ours, atol=1e-5)
    assert np.ptp(ours, axis=1).max() > 1e-4  # small, since the weights are random


def test_the_largest_table_of_agreement_has_distinct_texts():
    assert agreement_table(20_000, 0)["text"].nunique() == 20_000


@pytest.mark.usefixtures("without_figures")
def test_gpu_check_resumes_and_goes_on_after_a_failure(monkeypatch, tmp_path):
    calls = []

    def behave_as_named(name, log, seconds, cwd):
        calls.append(name)
        if name == "long" and calls.count(name) < 3:
            (log.parent / name / f"checkpoint-{len(calls)}").mkdir(parents=True)
            raise TimeoutError
        if name == "stuck":
            raise TimeoutError
        return endings.get(name, Ending(0, "", 0))

    names = ["short", "long", "broken", "crashed", "stuck", "last"]
    endings = {"broken": Ending(1, "RuntimeError: CUDA error", 0), "crashed": Ending(-9, "", 0)}
    monkeypatch.setattr(gpu_check, "_pieces", lambda setup: {name: name for name in names})
    monkeypatch.setattr(gpu_check, "run_python", behave_as_named)
    ends = [subspan("gpu-check", "--device=cpu", "--out", tmp_path / "run") for _ in range(5)]
    assert [end.status for end in ends] == [3, 3, 3, 1, 1]
    assert calls == ["short", *["long"] * 3, "broken", "crashed", "stuck", "stuck", "last"]
    results = pd.read_csv(tmp_path / "run/tables/bench.csv").set_index("work")["result"]
    assert results[results == "ran"].index.tolist() == ["short", "long", "last"]
    assert "CUDA error" in results["broken"] and "saved nothing" in results["stuck"]
    assert "It failed in broken, crashed and stuck." in ends[-1].out

    (tmp_path / "run/tables/parts/broken.csv").unlink()
    del endings["broken"]
    again = subspan("gpu-check", "--device=cpu", "--out", tmp_path / "run")
    assert "It failed in crashed and stuck." in again.out


def test_gpu_check_runs_the_gpu_tests_of_a_clone_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "CLI", tmp_path / "cli.py")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    setup = Setup(small=True, device="cpu", seed=0, model=None, scratch=tmp_path)

    def result():
        piece = gpu_check._pieces(setup)["tests"]
        return gpu_check._attempt(piece, tmp_path / "tests", 300, is_first=True)["result"].item()

    assert result() == "needs a clone, which has the tests"
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_plain.py").write_text("1 / 0")
    marked = "import pytest\n@pytest.mark.gpu\ndef test_gpu(): pass\ndef test_cpu(): 1 / 0"
    (tmp_path / "tests/test_marked.py").write_text(marked)
    assert result().startswith("1 passed, 1 deselected")


def test_a_process_that_would_never_end_is_killed_with_its_workers(tmp_path, monkeypatch):
    log = tmp_path / "log"
    program = "import os, time\nif worker := os.fork(): print(worker, flush=True)\ntime.sleep(60)"
    # The time is up once the worker has started.
    monkeypatch.setattr(time, "monotonic", lambda: log.stat().st_size if log.exists() else 0)
    with pytest.raises(TimeoutError):
        commands.run_python(["-c", program], log, seconds=0.5)
    monkeypatch.undo()
    with suppress(psutil.NoSuchProcess):
        worker, deadline = psutil.Process(int(log.read_text())), time.monotonic() + 10
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_the_language_benchmarks_agree_on_a_gpu(tmp_path):
    only = [f"--only={name}" for name in ("patching", "extraction", "study")]
    succeed("bench", "--device=cuda", "--preset=smoke", "--repeats=1", *only, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "tables/bench.csv")["difference"].count() >= 2
