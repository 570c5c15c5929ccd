"""`bench`: run the contests, and write their table and report."""

import gc
import os
import platform
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module, metadata
from pathlib import Path

import jax
import pandas as pd
import torch

from experiments.bench.contest import Setup, run_contest
from experiments.console import Outcome, note
from experiments.pages.report import draw_report
from experiments.pages.timings import PRESENTATION, opening, summary
from experiments.run_folder.folder import RUNS, Stage, open_run
from jax_rasp.runtime.devices import choose_device, using
from llm_bridge.loading import models
from stats.errors import require_choice

# Each contest's module. One is imported only when it runs.
_EVERYWHERE = {
    "patching": "language",
    "extraction": "language",
    "rsa": "statistics",
    "ridge": "statistics",
    "probes": "decoders",
    "training": "decoders",
    "labels": "decoders",
}
_CONTESTS = _EVERYWHERE | {"paper_training": "decoders", "study": "language"}
_DISTRIBUTIONS = {"TransformerLens": "transformer-lens", "a SciPy loop": "scipy"}


def _hardware(device: str) -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = [torch.cuda.get_device_name(device)] if device.startswith("cuda") else []
    return ", ".join([name, f"{cores} cores", *gpus])


def _version(peer: str | None) -> str | None:
    found = metadata.distributions(name=_DISTRIBUTIONS.get(peer or "", peer))
    return next((distribution.version for distribution in found), None) if peer else None


def bench_command(
    only: Sequence[str],
    *,
    preset: str,
    device: str,
    repeats: int,
    seed: int,
    model: str | None,
    out: Path | None,
) -> Outcome:
    only = [name.replace("-", "_") for name in only]
    for name in only:
        require_choice("benchmark", name, _CONTESTS)
    setup = Setup(
        small=preset == "smoke",
        device=str(models.choose_device(device)),
        repeats=repeats,
        seed=seed,
        model=model,
    )
    names = only or list(_EVERYWHERE if setup.on_cpu else _CONTESTS)
    in_jax = any(_CONTESTS[name] == "decoders" for name in names)
    place = choose_device(setup.device if in_jax else "cpu")
    hardware = _hardware(setup.device)

    # Importing scikit-bio would switch JAX to float64.
    with open_run(out or RUNS / "bench", "bench") as run, using([place]), jax.enable_x64(False):

        def compute() -> None:
            rows = []
            for name in dict.fromkeys(names):
                note(f"Timing {name}")
                contest = getattr(import_module(f"{__package__}.{_CONTESTS[name]}"), name)
                rows += [{"work": name} | row for row in run_contest(contest(setup), setup.repeats)]
                gc.collect()
            table = pd.DataFrame(row | {"version": _version(row.get("peer"))} for row in rows)
            if setup.small:
                table["result"] = table["result"].replace(["met", "missed"], "too small to judge")
            run.write_table("bench", table.assign(hardware=hardware, repeats=setup.repeats))

        # A measurement is never reused: the time makes each one a new stage.
        settings = {"only": names, "preset": preset, "model": setup.model, "time": time.time()}
        outputs = ["tables/bench.csv"]
        stage = Stage(
            name="bench", settings=settings, seed=setup.seed, outputs=outputs, device=setup.device
        )
        run.ensure(stage, compute)
        run.describe({"preset": preset})
        report = run.ensure_derived(lambda: draw_report(run, PRESENTATION))
        table = run.table("bench")
    title = f"Median seconds [least, most] on {hardware}"
    status = int(table["result"].eq("answers differ").any())
    answer = opening({"bench": table}).answer
    return Outcome({title: summary(table)}, {"report": report}, status, answer)
