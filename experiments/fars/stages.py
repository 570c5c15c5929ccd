"""The stages that fill a language model's run folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from experiments.common.console import note
from experiments.common.files import write_arrays
from experiments.common.runs import RunFolder, Stage, slug
from experiments.fars import stored
from experiments.fars.ablate import ablate_form
from experiments.fars.design import Activations, Design
from experiments.fars.geometry import surface_features
from experiments.fars.interventions import Measured
from experiments.fars.patch import SHARED_ENDING, patch_pair, replace_whole
from experiments.fars.settings import Settings
from experiments.fars.subject import Subject
from llm_bridge.stimuli import digest
from llm_bridge.triform import build_triform
from stats.errors import InputError


def choose_layers(text: str | None, depth: int, count: int) -> list[int]:
    if text is None:
        return np.unique(np.linspace(0, depth - 1, count).round().astype(int)).tolist()
    if text.strip() == "all":
        return list(range(depth))
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() and int(part) < depth for part in parts):
        raise InputError(
            f"--layers takes all, or a comma list from 0 to {depth - 1}, not {text!r}."
        )
    return sorted({int(part) for part in parts})


class ModelStages:
    """Checks the model, pairs and layers when it is made, so before any folder is touched."""

    def __init__(self, model: str, settings: Settings) -> None:
        self.settings = settings
        self.design = Design.of(build_triform(settings.instances, settings.seed))
        self.targets = [self.design.split_pair(pair)[1] for pair in settings.pairs]
        self.subject = Subject(model, settings)
        self.layers = choose_layers(settings.layers, self.subject.depth, settings.patch_layers)
        self._stage = partial(Stage, seed=settings.seed, device=str(self.subject.device))
        self._texts = [stimulus.text for stimulus in self.design.stimuli]
        self._ended: dict[str, Activations] = {}

    def extract(self, run: RunFolder) -> None:
        def compute() -> Mapping[str, Any]:
            activations = self.subject.extract(self._texts)
            write_arrays(run.path / stored.ARRAYS["trained"], {"activations": activations})
            prompts = self.subject.tokenize(self._texts)
            table = pd.DataFrame(self.design.stimuli).join(surface_features(prompts))
            run.write_table("stimuli", table.assign(model=self.subject.name))
            bos = self.subject.load()[1].bos_token_id
            return {
                "shape": list(activations.shape),
                "adds_bos": all(ids[0] == bos for ids in prompts),
            }

        settings = {"model": self.subject.name, "dtype": self.subject.dtype, "bos": "tokenizer"}
        stage = self._stage(
            name="extract",
            settings=settings | self.settings.pick("instances"),
            inputs={"model": self.subject.version, "stimuli": digest(self.design.stimuli)},
            outputs=[stored.ARRAYS["trained"], "tables/stimuli.csv"],
        )
        run.ensure(stage, compute)
        stored.ensure_bases(run, self.settings)

    def extract_untrained(self, run: RunFolder) -> None:
        def compute() -> None:
            activations = self.subject.extract(self._texts, trained=False)
            write_arrays(run.path / stored.ARRAYS["untrained"], {"activations": activations})

        if self.settings.controlled and not self.design.why_no_controls:
            outputs = [stored.ARRAYS["untrained"]]
            run.ensure(
                self._stage(name="untrained", settings={}, needs=["extract"], outputs=outputs),
                compute,
            )

    def intervene(self, run: RunFolder, forms: Sequence[str]) -> None:
        """Patch each pair and ablate in each of `forms`. Every one is a stage of its own."""
        if self.settings.controlled and (reason := self.design.why_no_controls):
            note(f"Skipping the held-out controls: {reason}.")
        # All of them hang on this stage, so that one table never mixes different settings.
        shared = self.settings.pick("k", "random_draws", "protocol", "resamples")
        plan = self._stage(
            name="plan", settings={"layers": self.layers, **shared}, needs=["extract"], outputs=[]
        )
        run.ensure(plan, lambda: None)
        activations = stored.activations(run)
        jobs: list[tuple[str, Callable[[Activations, str], Measured], str]]
        jobs = [("patch", self._patch, pair) for pair in self.settings.pairs]
        if self.settings.controlled:
            jobs += [("ending", self._patch_shared_ending, pair) for pair in self.settings.pairs]
        jobs += [("ablate", self._ablate, form) for form in forms]
        for kind, compute, label in dict.fromkeys(jobs):
            name = f"{kind}-{slug(label)}"
            stage = self._stage(
                name=name, settings={}, needs=["plan"], outputs=[f"tables/parts/{name}.csv"]
            )
            run.ensure(
                stage, partial(self._write_part, run, name, partial(compute, activations, label))
            )

    def _write_part(
        self, run: RunFolder, name: str, compute: Callable[[], Measured]
    ) -> Mapping[str, Any]:
        table, path = compute()
        for rejected, reason in path.rejected.items():
            note(f"  Not on the {rejected} path: {reason}")
        run.write_table(f"parts/{name}", table.assign(model=self.subject.name))
        return {"path": path.name, "check_error": path.error, "rejected": path.rejected}

    def _patch(self, activations: Activations, pair: str) -> Measured:
        return patch_pair(
            self.subject.patch, activations, self.design, pair, self.layers, self.settings
        )

    def _ablate(self, activations: Activations, form: str) -> Measured:
        return ablate_form(
            self.subject.patch, activations, self.design, form, self.layers, self.settings
        )

    def _patch_shared_ending(self, activations: Activations, pair: str) -> Measured:
        stimuli = [replace(row, text=row.text + SHARED_ENDING) for row in self.design.stimuli]
        design, ended = replace(self.design, stimuli=stimuli), np.full_like(activations, np.nan)
        for form in design.split_pair(pair):
            rows = design.rows_of(form)
            if form not in self._ended:
                self._ended[form] = self.subject.extract([stimuli[row].text for row in rows])
            ended[rows] = self._ended[form]
        return replace_whole(self.subject.patch, ended, design, pair, self.layers, self.settings)
