"""`bench`: run the benchmarks, and write their table and report."""

import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from experiments.console import Outcome
from experiments.report.presentation import draw_report
from experiments.report.timings import PRESENTATION, has_failed, opening, summary
from experiments.run_folder.folder import RUNS, Stage, open_run
from experiments.tools.bench.benchmark import Setup
from experiments.tools.bench.catalogue import (
    BENCHMARKS,
    GPU_BENCHMARKS,
    cpu_benchmarks,
    describe_hardware,
    time_benchmark,
)
from jax_rasp.runtime.devices import choose_device
from llm_bridge.loading import models
from stats.errors import require_choice


def outcome_of(table: pd.DataFrame, paths: dict[str, Path]) -> Outcome:
    title = f"Median seconds [least, most] on {table['hardware'].iloc[0]}"
    status = int(has_failed(table).any())
    return Outcome({title: summary(table)}, paths, status, opening({"bench": table}).answer)


def bench_command(
    only: Sequence[str],
    *,
    preset: str,
    device: str,
    repeats: int | None,
    seed: int,
    model: str | None,
    out: Path | None,
) -> Outcome:
    names = list(dict.fromkeys(name.replace("-", "_") for name in only))
    for name in names:
        require_choice("benchmark", name, BENCHMARKS)
    device, small = str(models.choose_device(device)), preset == "smoke"
    names = names or (cpu_benchmarks(small=small) if device.startswith("cpu") else GPU_BENCHMARKS)
    if any(BENCHMARKS[name] == "decoders" for name in names):
        choose_device(device)  # a JAX that lacks the GPU is refused before anything is timed

    with open_run(out or RUNS / "bench", "bench") as run, TemporaryDirectory() as scratch:
        setup = Setup(small=small, device=device, seed=seed, model=model, scratch=Path(scratch))

        def compute() -> None:
            parts = []
            for name in names:
                parts.append(time_benchmark(name, setup, repeats))
                # Written as it grows, so that an interrupted hour leaves its rows.
                table = pd.concat(parts, ignore_index=True)
                run.write_table("bench", table.assign(hardware=describe_hardware(device)))

        # A measurement is never reused: the time makes each one a new stage.
        settings = {"only": names, "preset": preset, "model": model, "time": time.time()}
        outputs = ["tables/bench.csv"]
        stage = Stage(name="bench", settings=settings, seed=seed, outputs=outputs, device=device)
        run.ensure(stage, compute)
        run.describe({"preset": preset})
        report = run.ensure_derived(lambda: draw_report(run, PRESENTATION))
        return outcome_of(run.table("bench"), {"report": report})
