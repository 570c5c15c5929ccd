"""The `rasp-` commands with `--model`: the same steps on a pretrained model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.console import Outcome, note
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Layers, Loading, choose_layers
from experiments.method.findings import Findings
from experiments.method.interchange.verdicts import COMPETENT
from experiments.rasp.commands.check import check_plan
from experiments.rasp.commands.options import Options
from experiments.rasp.examples.as_text import AsText, render, worked_examples
from experiments.rasp.method.budget import Budget
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import Plan, make_plan
from experiments.rasp.plans.presets import PRETRAINED_SETTINGS, pretrained_sizes
from experiments.rasp.report.sections import PRESENTATION
from experiments.rasp.report.terminal import headlines
from experiments.rasp.results import Results, task_source
from experiments.report.presentation import outcome_of
from experiments.run_folder.folder import Stage, open_run
from jax_rasp.runtime.guest import beside_model, started
from jax_rasp.tasks.data import fitting_rows
from stats.errors import require_choice


def _prompt_stage(plan: Plan, source: ModelSource, examples: str, shots: int) -> Stage:
    data = plan.settings.data
    return Stage(
        name="prompt",
        title="prompt with worked examples",
        settings={
            "task": plan.task.name,
            "model": source.name,
            "dtype": source.dtype,
            "shots": shots,
            "train_length": data.train_length,
            "vocab_size": data.vocab_size,
            "holdout": data.holdout,
        },
        seed=data.seed,
        inputs={
            "model": source.version,
            "examples": sha256(examples.encode()).hexdigest(),
            **plan.hashes.get("train", {}),
        },
        tables=["prompt"],
    )


def pretrained_command(
    task: str,
    steps: Sequence[str],
    model: str,
    layers: Layers | None,
    shots: int,
    stop_if_unable: bool,
    dtype: str,
    device_map: str | None,
    options: Options,
) -> Outcome:
    preset, overrides = options.preset, dict(options.overrides)
    loading = Loading(device=options.device, dtype=dtype, device_map=device_map)
    for name in overrides:
        require_choice("setting for a pretrained model", name, PRETRAINED_SETTINGS)
    plan = make_plan(task, preset, pretrained_sizes(task, preset) | overrides)
    data = plan.settings.data
    source = ModelSource(model, loading, data.seed)
    # The first and last blocks say least: they hold the token, and the next one.
    inner = np.unique(source.depth * np.arange(1, 4) // 4).tolist()
    chosen = choose_layers(layers, source.depth, inner)
    check_plan(plan, for_probing=True)
    examples = worked_examples(plan.task, data, shots)
    budget = Budget(rank_step=plan.sizes.rank_step, cut_draws=3, pairs_a_step=8)
    subject = Subject(plan, source, AsText(source, examples), chosen, budget)
    folder = options.folder(task, Path(model).resolve().name)

    with (
        open_run(folder, "prompted task") as run,
        beside_model(loading.device, source.free_memory),
        started(),
    ):
        results = Results(run, {"task": plan.task.name, "model": model})

        def show_prompt() -> Findings:
            text = examples + render(fitting_rows(plan.task, data, plan.sizes.probe_tokens)[0])[0]
            return Findings({"prompt": pd.DataFrame({"text": text.splitlines()})})

        def evaluate() -> Findings:
            findings, path = subject.evaluate(), source.trained().path
            return replace(findings, details={"packed": path is not None and path.is_packed})

        def stage(name: str) -> Stage:
            planned = plan.stage(name, str(source.device))
            if name == "probe":
                planned = replace(planned, settings={**planned.settings, "layers": chosen})
            return replace(planned, needs=["prompt"]) if planned.needs == ["train"] else planned

        source.adopt_dtype(run, "prompt")
        if "probe" in steps and "probe" not in run.finished:
            source.expect_control()
        results.ensure(_prompt_stage(plan, source, examples, shots), show_prompt)
        results.ensure(stage("evaluate"), evaluate)
        run.describe({"input": task_source(plan), "preset": preset})
        if stop_if_unable and results.exact_match() < COMPETENT:
            note(f"{results.inability()}. Stopping here, as --stop-if-unable asks.")
            steps = []
        for name in results.possible(steps):
            results.ensure(stage(name), partial(results.measure, name, subject))
        results.report(plan)
    return outcome_of(run, PRESENTATION, *headlines(run.tables(), steps))
