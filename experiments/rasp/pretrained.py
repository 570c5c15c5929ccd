"""`rasp-probe` and `rasp-erase` with `--model`: the same stages on a pretrained model."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from experiments.pages.console import Outcome, note
from experiments.rasp.as_text import PromptedModel, render, worked_examples
from experiments.rasp.check import check_plan
from experiments.rasp.erase import erase_all
from experiments.rasp.plan import Plan, make_plan
from experiments.rasp.presets import PRETRAINED_SETTINGS, pretrained_sizes
from experiments.rasp.probe import probe_all
from experiments.rasp.report import views
from experiments.rasp.results import BASES, OUTPUTS, Results
from experiments.rasp.verdicts import COMPETENT
from experiments.resources.language_model import LanguageModel, Loading, choose_layers
from experiments.run_folder.folder import RUNS, Stage, open_run, slug
from jax_rasp.decoder.evaluate import LengthScore
from jax_rasp.decoder.frozen import Erasure
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import choose_devices, using
from jax_rasp.tasks.data import fitting_rows, lengths_up_to, unseen_rows
from llm_bridge.forward.fewshot import nothing_erased
from stats.errors import InputError, require_choice

# Each erasure costs a pass of the model, so the sweep over ranks is thinner.
_SWEEP = {"rank_step": 4, "cut_draws": 3}


def _scores(plan: Plan, model: PromptedModel, width: int) -> Iterator[LengthScore]:
    intact = [Erasure(*nothing_erased(width))]
    # The longest first, so that the fast path is checked once and a long prompt is refused at once.
    lengths = lengths_up_to(plan.task, plan.settings, plan.settings.test_length)
    for length in reversed(lengths):
        rows = unseen_rows(plan.task, plan.settings, length)
        correct = model.matches(rows, 0, intact).sum() if len(rows) else 0
        yield LengthScore(length, int(correct), len(rows))


def _probe_devices(device: str) -> list[Any]:
    """JAX shares the model's device if it can use it."""
    try:
        return choose_devices(device)
    except InputError:
        note(f"JAX cannot use {device}, so probes are fitted on the CPU.")
        return choose_devices("cpu")


def pretrained_command(
    task: str,
    last: str,
    *,
    model: str,
    preset: str,
    overrides: Mapping[str, str],
    layers: str | None,
    shots: int,
    out: Path | None,
    **loading: Any,
) -> Outcome:
    for name in overrides:
        require_choice("setting for a pretrained model", name, PRETRAINED_SETTINGS)
    plan = make_plan(task, preset, pretrained_sizes(task, preset) | dict(overrides))
    settings = plan.settings
    subject = LanguageModel(model, Loading(seed=settings.seed, **loading))
    # The first and last blocks say least: they hold the token, and the next one.
    inner = np.unique(subject.depth * np.arange(1, 4) // 4).tolist()
    chosen = inner if layers is None else choose_layers(layers, subject.depth, 0)
    check_plan(plan, for_probing=True)
    examples = worked_examples(plan.task, settings, shots)
    trained, untrained = (
        PromptedModel(subject, examples, chosen, trained=own) for own in (True, False)
    )
    folder = out or RUNS / slug(f"{plan.task.name}-{Path(model).resolve().name}")
    keep_compiled()

    with open_run(folder, "prompted task") as run, using(_probe_devices(loading["device"])):
        results, device = Results(run, plan, model), str(subject.device)

        def show_prompt() -> None:
            text = examples + render(fitting_rows(plan.task, settings)[0])[0]
            results.write(prompt=pd.DataFrame({"text": text.splitlines()}))

        def evaluate() -> dict[str, bool]:
            results.write_exact_match(_scores(plan, trained, subject.width))
            return {"packed": trained.check.passed}

        def probe() -> None:
            results.write_probes(probe_all(plan.task, settings, trained, untrained))

        def erase() -> None:
            results.write_erasure(
                erase_all(plan.task, settings, trained, run.arrays(BASES), **_SWEEP)
            )

        data = {name: getattr(settings, name) for name in ("train_length", "vocab_size", "holdout")}
        prompt = Stage(
            name="prompt",
            settings={
                "task": plan.task.name,
                "model": model,
                "dtype": subject.dtype,
                "shots": shots,
                **data,
            },
            seed=settings.seed,
            inputs={
                "model": subject.version,
                "examples": sha256(examples.encode()).hexdigest(),
                **plan.hashes.get("train", {}),
            },
            outputs=OUTPUTS["prompt"],
        )
        run.ensure(prompt, show_prompt)
        stage = partial(plan.stage, device=device)
        run.ensure(replace(stage("evaluate", OUTPUTS["evaluate"]), needs=["prompt"]), evaluate)
        ability = views.ability(run.table("exact_match"))["exact_match"].mean()
        if ability < COMPETENT:
            note(f"{model} cannot do {plan.task.name} (exact match {ability:.2f}).")
        probing = stage("probe", OUTPUTS["probe"])
        run.ensure(
            replace(probing, needs=["prompt"], settings={**probing.settings, "layers": chosen}),
            probe,
        )
        if last == "erase":
            run.ensure(stage("erase", OUTPUTS["erase"]), erase)
        tables, report = results.report()
    return Outcome(views.headlines(tables, erasure=last == "erase"), {"report": report})
