"""The stages of the study of one of our decoders, as they fill a run folder."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from experiments.console import note, progress
from experiments.method.findings import Findings
from experiments.rasp.history import probe_history
from experiments.rasp.hosts import with_others
from experiments.rasp.method.rivals import compare_programs
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans import compiled
from experiments.rasp.plans.plan import Plan
from experiments.rasp.recovery import measure_recovery
from experiments.rasp.results import Results, task_source
from experiments.rasp.trained import snapshot_at
from experiments.run_folder.folder import RunFolder, Stage, open_run, read_run
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.precision import training_precision
from jax_rasp.decoder.train import initial_snapshot, train
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import active_devices, choose_devices, current_device, using


def _train(run: RunFolder, plan: Plan) -> Findings:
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
    loss = pd.DataFrame({"step": np.arange(1, final.step + 1), "loss": final.losses})
    parameters = sum(leaf.size for leaf in jax.tree.leaves(final.params))
    dtype, fused = training_precision(settings)
    layout = {"devices": len(active_devices()), "dtype": np.dtype(dtype).name, "fused": bool(fused)}
    return Findings(
        {"loss": loss}, details={"steps": final.step, "parameters": parameters} | layout
    )


def _measure(results: Results, plan: Plan, step: str) -> Findings:
    final = snapshot_at(results.run, plan.settings, plan.settings.steps)
    # Other hosts join only the main probes, and any later sweep would wait for them for ever.
    is_shared = step == "probe" and not plan.layout
    with with_others("probe", plan, final) if is_shared else using([current_device()]):
        if step == "history":
            return probe_history(results.run, plan)
        subject = Subject.decoder(plan, final.params)
        if step == "recovery":
            return measure_recovery(results.run, subject)
        if step == "rivals":
            return compare_programs(subject, plan.rivals)
        return results.measure(step, subject)


def _ensure_control(results: Results, control: RunFolder) -> None:
    stage = Stage(
        name="control",
        title="positive control",
        inputs={name: record["key"] for name, record in control.finished.items()},
        needs=["probe"],
        tables=["positive_control"],
    )
    verdicts = control.table("verdicts").merge(control.table("compiled"))
    results.ensure(stage, lambda: Findings({"positive_control": verdicts}))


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
        make = compiled.compile_model if plan.layout else _train
        results.ensure(plan.stage("train", kind), partial(make, run, plan))
        run.describe({"input": task_source(plan)} | ({"preset": preset} if preset else {}))
        results.ensure(plan.stage("evaluate", kind), partial(_measure, results, plan, "evaluate"))
        steps = results.possible(steps)
        if "probe" in steps and plan.layout:
            steps.append("recovery")
        if "probe" in steps and plan.settings.training.keep_every:
            steps.append("history")
        for step in steps:
            results.ensure(plan.stage(step, kind), partial(_measure, results, plan, step))
        if control:
            _ensure_control(results, read_run(control))
        results.report(plan)
    return run
