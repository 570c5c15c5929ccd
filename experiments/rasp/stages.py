"""The stages of the study of one of our decoders, as they fill a run folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments.console import note, progress
from experiments.rasp.history import probe_history
from experiments.rasp.hosts import with_others
from experiments.rasp.method.rivals import compare_programs
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans import compiled
from experiments.rasp.plans.plan import Plan
from experiments.rasp.recovery import measure_recovery
from experiments.rasp.results import OUTPUTS, Results, task_source
from experiments.rasp.trained import snapshot_at
from experiments.run_folder.folder import RunFolder, Stage, open_run, read_run
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.precision import training_precision
from jax_rasp.decoder.train import initial_snapshot, train
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import active_devices, choose_devices, current_device, using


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
            on_checkpoint=partial(checkpoint.save, folder, keep_every=settings.training.keep_every),
        )
    steps = np.arange(1, final.step + 1)
    run.write_table("loss", pd.DataFrame({"step": steps, "loss": final.losses, "task": task.name}))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(final.params))
    dtype, fused = training_precision(settings)
    layout = {"devices": len(active_devices()), "dtype": np.dtype(dtype).name, "fused": bool(fused)}
    return {"steps": final.step, "parameters": parameters} | layout


def _measure_stage(results: Results, plan: Plan, stage: str) -> None:
    final = snapshot_at(results.run, plan.settings, plan.settings.steps)
    # Other hosts join only the main probes, and any later sweep would wait for them for ever.
    is_shared = stage == "probe" and not plan.layout
    with with_others("probe", plan, final) if is_shared else using([current_device()]):
        subject = Subject.decoder(plan, final.params)
        if stage == "recovery":
            measure_recovery(results.run, subject).write(results.run, results.labels)
        elif stage == "rivals":
            compare_programs(subject, plan.rivals).write(results.run, results.labels)
        else:
            results.measure(stage, subject)


def _history_stage(results: Results, plan: Plan) -> None:
    with using([current_device()]):
        probe_history(results.run, plan).write(results.run, results.labels)


def _ensure_control(run: RunFolder, control: RunFolder) -> None:
    stage = Stage(
        name="control",
        settings={},
        seed=0,
        inputs={name: record["key"] for name, record in control.finished.items()},
        needs=["probe"],
        outputs=["tables/positive_control.csv"],
    )
    verdicts = control.table("verdicts").merge(control.table("compiled"))
    run.ensure(stage, lambda: run.write_table("positive_control", verdicts))


def run_stages(
    plan: Plan,
    folder: Path,
    device: str,
    steps: Sequence[str],
    *,
    preset: str | None,
    control: Path | None = None,
) -> RunFolder:
    """Run or reuse training, scoring and `steps`.

    `preset` is None where the plan has the folder's settings, whose preset then still holds.
    `control` is the finished folder of the same study on the compiled program.
    """
    keep_compiled()
    devices = choose_devices(device)
    kind = devices[0].device_kind
    with open_run(folder, "task") as run, using(devices):
        results = Results(run, {"task": plan.task.name})
        make, outputs = _train_stage, OUTPUTS["train"]
        if plan.layout:
            make, outputs = compiled.compile_stage, compiled.OUTPUTS
            steps = [*steps, "recovery"] if "probe" in steps else steps
        run.ensure(plan.stage("train", outputs, kind), partial(make, run, plan))
        run.describe({"input": task_source(plan)})
        if preset:
            run.describe({"preset": preset})

        def measure(name: str) -> None:
            stage = plan.stage(name, OUTPUTS[name], kind)
            run.ensure(stage, partial(_measure_stage, results, plan, name))

        measure("evaluate")
        for name in results.possible(steps):
            measure(name)
        if "probe" in steps and plan.settings.training.keep_every:
            stage = plan.stage("history", OUTPUTS["history"], kind)
            run.ensure(stage, partial(_history_stage, results, plan))
        if control:
            _ensure_control(run, read_run(control))
        results.report(plan)
    return run
