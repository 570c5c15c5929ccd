"""The benchmark's bookkeeping, with a made-up clock. Nothing here depends on speed."""

from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch

from experiments.run_folder.folder import Stage, open_run
from experiments.tools.bench import contest, gpu_check, processes, turns
from experiments.tools.bench.agreement import agreement_table
from experiments.tools.bench.contest import Contest, Entry, Peer, run_contest
from tests.command_line import subspan, succeed
from tests.experiments.tools.turn_stand_ins import behave_as_named, never_end


def test_medians_ratios_and_verdicts(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(contest.time, "perf_counter", lambda: clock[0])

    def taking(seconds, answer=(1.0, 2.0), **options):
        calls = count()

        def run():
            clock[0] += seconds[next(calls)]
            return np.array(answer)

        return Entry(run, **options)

    def absent():
        raise ModuleNotFoundError(name="rival")

    peers = [
        Peer("slow", lambda: taking([9, 20, 30, 10]), 10),
        Peer("close", lambda: taking([9, 4, 4, 4]), 3),
        Peer("partial", lambda: taking([1, 1, 1, 1], [1.0], share=0.01), 3),
        Peer("wrong", lambda: taking([9, 90, 90, 90], [1.0, np.nan]), 3),
        Peer("absent", absent, 3),
    ]
    trial = Contest(size="", ours=taking([50, 1, 2, 7]), peers=peers, flops=6, rate=lambda: 4)
    table = pd.DataFrame(run_contest(trial, 3))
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
    peers = [Peer(name, lambda name=name: Entry(lambda: name)) for name in ("worse", "better")]
    scores = {"ours": 0.5, "worse": 0.1, "better": 0.6}
    trial = Contest(size="", ours=Entry(lambda: "ours"), peers=peers, score=scores.get, repeats=2)
    table = pd.DataFrame(run_contest(trial, None))
    assert table["result"].tolist() == ["no target", "answers differ"]
    assert table[["peer_score", "repeats"]].to_numpy().tolist() == [[0.1, 2], [0.6, 2]]


def test_a_command_runs_the_code_that_it_is_given_in_a_copy_of_its_folder(tmp_path):
    start = tmp_path / "start"
    (start / "tables").mkdir(parents=True)
    (start / "tables" / "count").write_text("1")
    (tmp_path / "cli.py").write_text(
        "import pathlib, sys, time\n"
        "count = pathlib.Path(sys.argv[-1], 'tables', 'count')\n"
        "count.write_text(count.read_text() + '1')\n"
        "held = b'x' * 200_000_000\n"
        "time.sleep(0.5)\n"
        "sys.exit('It broke.' if sys.argv[1] == 'break' else 0)\n"
    )

    def entry(word):
        return processes.command_entry(
            tmp_path, [word], lambda tables: (tables / "count").read_text(), start
        )

    counting = entry("count")
    assert [counting.run(), counting.run()] == ["11", "11"]
    assert 2e8 < counting.peak_bytes() < 3e8
    with pytest.raises(RuntimeError, match="status 1: It broke"):
        entry("break").run()
    with pytest.raises(contest.UnavailableError, match="needs a clone"):
        processes.code_of("0" * 40, tmp_path)


def test_the_largest_table_of_agreement_has_distinct_texts():
    assert agreement_table(20_000, 0)["text"].nunique() == 20_000


@pytest.mark.usefixtures("without_figures")
def test_gpu_check_resumes_and_goes_on_after_a_failure(monkeypatch, tmp_path):
    names = ["short", "long", "broken", "crashed", "stuck", "last"]
    monkeypatch.setattr(gpu_check, "_pieces", lambda setup: dict.fromkeys(names, behave_as_named))
    ends = [subspan("gpu-check", "--device=cpu", "--out", tmp_path / "run") for _ in range(5)]
    assert [end.status for end in ends] == [3, 3, 3, 1, 1]
    calls = (tmp_path / "run/work/calls").read_text().split()
    assert calls == ["short", *["long"] * 3, "broken", "crashed", "stuck", "stuck", "last"]
    results = pd.read_csv(tmp_path / "run/tables/bench.csv").set_index("work")["result"]
    assert results[results == "ran"].index.tolist() == ["short", "long", "last"]
    assert "CUDA error" in results["broken"] and "saved nothing" in results["stuck"]
    assert "It failed in broken, crashed and stuck." in ends[-1].out

    (tmp_path / "run/tables/parts/broken.csv").unlink()
    monkeypatch.setattr(turns._Turn, "_outcome", lambda *_: "mended")
    again = subspan("gpu-check", "--device=cpu", "--out", tmp_path / "run")
    assert "It failed in crashed and stuck." in again.out


def test_a_turn_stops_a_piece_that_would_never_end(tmp_path):
    pieces = dict.fromkeys(["first", "second"], never_end)
    stage = Stage(name="", settings={}, seed=0, outputs=[])
    with open_run(tmp_path, "gpu check") as run:
        assert turns.take_turn(run, pieces, stage, seconds=0.2) == 1
        assert "saved nothing" in run.table("parts/first")["result"].item()


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_the_language_benchmarks_agree_on_a_gpu(tmp_path):
    only = [f"--only={name}" for name in ("patching", "extraction", "study")]
    succeed("bench", "--device=cuda", "--preset=smoke", "--repeats=1", *only, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "tables/bench.csv")["difference"].count() >= 2
