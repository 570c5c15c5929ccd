"""`rasp-train`: train a decoder on a task, and score it by length."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pandas as pd

from experiments.common.console import Outcome, note, progress
from experiments.common.runs import RunFolder, Stage, open_run
from experiments.rasp.presets import make_settings
from experiments.rasp.sections import exact_match_summary
from experiments.report import draw_report
from jax_rasp import checkpoint
from jax_rasp.data import lengths_up_to
from jax_rasp.devices import choose_device
from jax_rasp.evaluate import exact_match_by_length
from jax_rasp.settings import Settings
from jax_rasp.tasks import find_task
from jax_rasp.tasks.task import Task
from jax_rasp.train import train
from stats.errors import InputError

_SCORING_SETTINGS = ("test_length", "test_samples")
_UNLISTED = ("checkpoint_every", "seed")  # one changes no result, and the other is recorded apart


def _train(run: RunFolder, task: Task, settings: Settings) -> dict[str, int]:
    folder = run.path / "checkpoints"
    start = checkpoint.restore(folder, settings)
    if start:
        note(f"  from the checkpoint at step {start.step}")
    with progress("Training", settings.steps, start.step if start else 0) as advance:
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
    return {"steps": final.step, "parameters": parameters}


def _evaluate(run: RunFolder, task: Task, settings: Settings) -> None:
    final = checkpoint.restore(run.path / "checkpoints", settings)
    if final is None:
        raise InputError(f"{run.path / 'checkpoints'} is empty. Remove it to train afresh.")
    lengths, rows = lengths_up_to(task, settings, settings.test_length), []
    with progress("Scoring lengths", len(lengths)) as advance:
        for score in exact_match_by_length(task, settings, final.params):
            advance()
            if score.n:
                rows.append((score.length, score.exact_match, score.n, score.standard_error))
    table = pd.DataFrame(rows, columns=["length", "exact_match", "n", "standard_error"])
    run.write_table("exact_match", table.assign(task=task.name, train_length=settings.train_length))


def train_task(
    task_name: str, *, preset: str, overrides: Mapping[str, str], device: str, out: Path | None
) -> Outcome:
    task = find_task(task_name)
    settings = make_settings(task.name, preset, overrides)
    for longest in (settings.train_length, settings.test_length):
        lengths_up_to(task, settings, longest)  # refuse before anything is trained
    place, values = choose_device(device), asdict(settings)
    scoring = {name: values.pop(name) for name in _SCORING_SETTINGS}
    training = {name: value for name, value in values.items() if name not in _UNLISTED}
    stage = partial(Stage, seed=settings.seed, device=place.device_kind)
    with open_run(out or Path("runs", task.name), "task") as run, jax.default_device(place):
        outputs = ["checkpoints", "tables/loss.csv"]
        run.ensure(
            stage(name="train", settings={"task": task.name, **training}, outputs=outputs),
            partial(_train, run, task, settings),
        )
        outputs = ["tables/exact_match.csv"]
        run.ensure(
            stage(name="evaluate", settings=scoring, needs=["train"], outputs=outputs),
            partial(_evaluate, run, task, settings),
        )
        summary = exact_match_summary(run.table("exact_match"))
        report = run.ensure_derived(partial(draw_report, run))
        return Outcome({"Exact match on unseen sequences": summary}, {"report": report})
