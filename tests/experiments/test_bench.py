"""The benchmark's bookkeeping, with a made-up clock. Nothing here depends on speed."""

from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch

from experiments.bench import contest
from experiments.bench.contest import Contest, Entry, Peer, run_contest
from tests.command_line import succeed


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


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no GPU")
def test_the_language_benchmarks_agree_on_a_gpu(tmp_path):
    only = [f"--only={name}" for name in ("patching", "extraction", "study")]
    succeed("bench", "--device=cuda", "--preset=smoke", "--repeats=1", *only, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "tables/bench.csv")["difference"].count() >= 2
