"""The stages of the RASP-L study, as they fill a run folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments.common.console import note, progress
from experiments.common.files import write_arrays
from experiments.common.page import Tables
from experiments.common.runs import RunFolder, open_run
from experiments.rasp.erase import erase_all
from experiments.rasp.hosts import with_others
from experiments.rasp.plan import Plan
from experiments.rasp.probe import probe_decoder
from experiments.rasp.verdicts import verdict_table
from experiments.report import draw_report
from jax_rasp import checkpoint
from jax_rasp.compiling import keep_compiled
from jax_rasp.data import lengths_up_to
from jax_rasp.devices import active_devices, choose_devices, using
from jax_rasp.evaluate import exact_match_by_length
from jax_rasp.frozen import FrozenDecoder
from jax_rasp.precision import training_precision
from jax_rasp.settings import Settings
from jax_rasp.tasks.task import Task
from jax_rasp.train import Snapshot, initial_snapshot, train
from stats.errors import InputError

_BASES = "arrays/probes.safetensors"


def _train_stage(run: RunFolder, plan: Plan) -> dict[str, Any]:
    task, settings, folder = plan.task, plan.settings, run.path / "checkpoints"
    start = checkpoint.restore(folder, settings)
    if start:
        note(f"  from the checkpoint at step {start.step}")
    start = start or initial_snapshot(settings)
    with (
        with_others("train", plan, start),
        progress("Training", settings.steps, start.step) as advance,
    ):
        final = train(
            task,
            settings,
            start,
            on_progress=lambda steps, loss: advance(steps, f"loss {loss:.4f}"),
            on_checkpoint=partial(checkpoint.save, folder),
        )
    steps = np.arange(1, final.step + 1)
    run.write_table("loss", pd.DataFrame({"step": steps, "loss": final.losses, "task": task.name}))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(final.params))
    dtype, fused = training_precision(settings)
    layout = {"devices": len(active_devices()), "dtype": np.dtype(dtype).name, "fused": bool(fused)}
    return {"steps": final.step, "parameters": parameters} | layout


def _trained(run: RunFolder, settings: Settings) -> Snapshot:
    final = checkpoint.restore(run.path / "checkpoints", settings)
    if final is None:
        raise InputError(f"{run.path / 'checkpoints'} is empty. Remove it to train afresh.")
    return final


def _evaluate_stage(run: RunFolder, plan: Plan) -> None:
    task, settings = plan.task, plan.settings
    params = _trained(run, settings).params
    lengths, rows = lengths_up_to(task, settings, settings.test_length), []
    with progress("Scoring lengths", len(lengths)) as advance:
        for score in exact_match_by_length(task, settings, params):
            advance()
            if score.n:
                rows.append((score.length, score.exact_match, score.n, score.standard_error))
    table = pd.DataFrame(rows, columns=["length", "exact_match", "n", "standard_error"])
    run.write_table("exact_match", table.assign(task=task.name, train_length=settings.train_length))


def _write(run: RunFolder, task: Task, **tables: pd.DataFrame) -> None:
    for name, table in tables.items():
        if len(table):
            run.write_table(name, table.assign(task=task.name))


def _probe_stage(run: RunFolder, plan: Plan) -> None:
    task, final = plan.task, _trained(run, plan.settings)
    with with_others("probe", plan, final):
        found = probe_decoder(task, plan.settings, final.params)
    write_arrays(run.path / _BASES, found.bases)
    _write(run, task, probes=found.probes, probe_checks=found.checks)


def _erase_stage(run: RunFolder, plan: Plan) -> None:
    task, settings = plan.task, plan.settings
    model = FrozenDecoder(settings, _trained(run, settings).params)
    found = erase_all(task, settings, model, run.arrays(_BASES))
    _write(run, task, erasure=found.erasure, refit=found.refit, erasure_checks=found.checks)


def _tables(*names: str) -> list[str]:
    return [f"tables/{name}.csv" for name in names]


_STAGES: dict[str, tuple[Callable[[RunFolder, Plan], Any], list[str]]] = {
    "train": (_train_stage, ["checkpoints", *_tables("loss")]),
    "evaluate": (_evaluate_stage, _tables("exact_match")),
    "probe": (_probe_stage, [_BASES, *_tables("probes", "probe_checks")]),
    "erase": (_erase_stage, _tables("erasure", "refit", "erasure_checks")),
}


def _judge_and_draw(run: RunFolder, task: Task) -> None:
    tables = run.tables()
    if "probes" in tables:
        scores = tables["exact_match"].query("length <= train_length")["exact_match"]
        none = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
        checks = tables["probe_checks"], tables.get("erasure_checks", none)
        verdicts = verdict_table(tables["probes"], *checks, scores.mean())
        run.write_table("verdicts", verdicts.assign(task=task.name), derived=True)
    draw_report(run)


def run_stages(plan: Plan, folder: Path, device: str, last: str) -> tuple[Tables, Path]:
    """Run or reuse the stages up to `last`. Returns the folder's tables and its report."""
    keep_compiled()
    devices = choose_devices(device)
    with open_run(folder, "task") as run, using(devices):
        for name, (compute, outputs) in _STAGES.items():
            stage = plan.stage(name, outputs, devices[0].device_kind)
            run.ensure(stage, partial(compute, run, plan))
            if name == last:
                break
        report = run.ensure_derived(partial(_judge_and_draw, run, plan.task))
        return run.tables(), report
