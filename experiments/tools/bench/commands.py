"""The benchmarks on whole commands, each in a process of its own, with its imports and report."""

import math
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import psutil

from experiments.language_models.loading import DEFAULT_MODEL
from experiments.tools.bench.benchmark import Benchmark, Entry, Setup
from experiments.tools.bench.statistics import planted
from experiments.tools.bench.subjects import PYTHIA, agreement_table, gpt2, pythia, saved

CLI = Path(__file__).resolve().parents[3] / "cli.py"

Arguments = Sequence[str | Path]


class Ending(NamedTuple):
    status: int
    last_line: str
    peak_bytes: int
    """Of the process and its workers together."""


def run_python(arguments: Arguments, log: Path, seconds: float = math.inf, **popen: Any) -> Ending:
    """After `seconds`, the process and its workers are killed, and TimeoutError is raised."""
    deadline, peak = time.monotonic() + seconds, 0
    with log.open("wb") as output:
        process = psutil.Popen([sys.executable, *arguments], stdout=output, stderr=output, **popen)
    try:
        while process.poll() is None:
            if time.monotonic() > deadline:
                raise TimeoutError
            with suppress(psutil.Error):  # a worker may end while they are counted
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
    except BaseException:
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        raise
    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
    return Ending(process.returncode, last_line, peak)


def _subspan(arguments: Arguments) -> int:
    """Returns the peak of its memory, in bytes. JAX's cache starts empty."""
    with TemporaryDirectory() as folder:
        variables = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/cache"}
        ending = run_python([CLI, *arguments], Path(folder, "log"), env=variables)
    if ending.status:
        raise RuntimeError(f"{arguments[0]} ended with status {ending.status}: {ending.last_line}")
    return ending.peak_bytes


def _sizes(setup: Setup) -> list[str]:
    return ["--preset=smoke" if setup.small else "--preset=quick", f"--seed={setup.seed}"]


def _timing(size: str, arguments: Arguments, setup: Setup, start: Path | None = None) -> Benchmark:
    """Each run gets a new run folder, which is empty or a copy of `start`."""
    peaks = []

    def run() -> None:
        with TemporaryDirectory() as folder:
            if start:
                shutil.copytree(start, folder, dirs_exist_ok=True)
            peaks.append(_subspan([*arguments, *_sizes(setup), "--out", folder]))

    ours = Entry(run, warm_up=partial(_subspan, ["--version"]), peak_bytes=lambda: max(peaks))
    return Benchmark(size=size, ours=ours, repeats=1)


def analysis(setup: Setup) -> Benchmark:
    _, x = planted(setup)
    noise = np.random.default_rng([setup.seed, 1]).standard_normal(x.shape, dtype=np.float32)
    np.save(trained := setup.scratch / "trained.npy", x)
    np.save(untrained := setup.scratch / "untrained.npy", noise)
    size = "{} stimuli × {} layers × {:,}, with an untrained control".format(*x.shape)
    return _timing(size, ["llm-analyze", "--activations", trained, "--untrained", untrained], setup)


def _on_gpt2(command: str, setup: Setup) -> Benchmark:
    model: str | Path = setup.model or DEFAULT_MODEL
    if not setup.model and setup.has_random_weights:
        model = saved(gpt2(setup), setup.scratch / "gpt2")
    arguments = [*command.split(), f"--model={model}", f"--device={setup.device}"]
    return _timing(f"{command} on {Path(model).name}", arguments, setup)


def _on_count(command: str, earlier: str, setup: Setup) -> Benchmark:
    """It starts from the folder that `earlier` leaves."""
    start, task = setup.scratch / earlier, ["count", f"--device={setup.device}"]
    if setup.small and command == "rasp-interchange":  # so little training cannot do the task
        short = ["--set=vocab_size=8", "--set=train_length=10", "--set=test_length=10"]
        _subspan(["rasp-compile", *task, *_sizes(setup), *short, "--out", start])
    _subspan([earlier, *task, *_sizes(setup), "--out", start])
    return _timing(f"{command} count, after {earlier}", [command, *task], setup, start)


def _asking(texts: int, setup: Setup) -> Benchmark:
    table = agreement_table(40 if setup.small else texts, setup.seed)
    table.to_csv(file := setup.scratch / "agreement.csv", index=False)
    model = saved(pythia(setup), setup.scratch / "pythia") if setup.small else PYTHIA
    arguments = ["ask", str(file), f"--model={model}", "--at=last", f"--device={setup.device}"]
    return _timing(f"ask --at last on {Path(model).name}, {len(table):,} texts", arguments, setup)


llm_patch = partial(_on_gpt2, "llm-patch --pair en-math")
llm_study = partial(_on_gpt2, "llm-study")
rasp_probe = partial(_on_count, "rasp-probe", "rasp-train")
rasp_interchange = partial(_on_count, "rasp-interchange", "rasp-probe")
ask_200 = partial(_asking, 200)
ask_2000 = partial(_asking, 2000)
ask_20000 = partial(_asking, 20_000)
