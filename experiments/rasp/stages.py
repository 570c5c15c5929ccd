"""The stages of the RASP-L study, as they fill a run folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments.pages.console import note, progress
from experiments.pages.page import Tables
from experiments.rasp.erase import erase_all
from experiments.rasp.hosts import with_others
from experiments.rasp.interchange import interchange_all
from experiments.rasp.plan import Plan
from experiments.rasp.probe import probe_decoder
from experiments.rasp.results import BASES, OUTPUTS, Results
from experiments.run_folder.folder import RunFolder, open_run
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.evaluate import exact_match_by_length
from jax_rasp.decoder.frozen import FrozenDecoder
from jax_rasp.decoder.precision import training_precision
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import Snapshot, initial_snapshot, train
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import active_devices, choose_devices, using
from stats.errors import InputError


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
    scores = exact_match_by_length(plan.task, plan.settings, _trained(run, plan.settings).params)
    Results(run, plan).write_exact_match(scores)


def _probe_stage(run: RunFolder, plan: Plan) -> None:
    final = _trained(run, plan.settings)
    with with_others("probe", plan, final):
        found = probe_decoder(plan.task, plan.settings, final.params)
    Results(run, plan).write_probes(found)


def _erase_stage(run: RunFolder, plan: Plan) -> None:
    model = FrozenDecoder(plan.settings, _trained(run, plan.settings).params)
    Results(run, plan).write_erasure(erase_all(plan.task, plan.settings, model, run.arrays(BASES)))


def _interchange_stage(run: RunFolder, plan: Plan) -> None:
    params = _trained(run, plan.settings).params
    found = interchange_all(plan.task, plan.settings, params, run.arrays(BASES))
    Results(run, plan).write_interchange(found)


_STAGES: dict[str, Callable[[RunFolder, Plan], Any]] = {
    "train": _train_stage,
    "evaluate": _evaluate_stage,
    "probe": _probe_stage,
    "erase": _erase_stage,
    "interchange": _interchange_stage,
}


def run_stages(
    plan: Plan, folder: Path, device: str, last: str, *, erase: bool = True
) -> tuple[Tables, Path]:
    """Run or reuse the stages up to `last`. Returns the folder's tables and its report."""
    keep_compiled()
    devices = choose_devices(device)
    with open_run(folder, "task") as run, using(devices):
        for name, compute in _STAGES.items():
            if erase or name != "erase":
                stage = plan.stage(name, OUTPUTS[name], devices[0].device_kind)
                run.ensure(stage, partial(compute, run, plan))
            if name == last:
                break
        return Results(run, plan).report()
