"""The stages that fill a language model's run folder."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from experiments.fars import array_stages
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.donors import find_donors
from experiments.fars.causal.effects import Measured
from experiments.fars.causal.patch import SHARED_ENDING, patch_pair, replace_whole
from experiments.fars.design import Activations, Design, DesignError
from experiments.fars.geometry.full_space import surface_features
from experiments.fars.settings import PAPER_PAIRS, Settings, load_design
from experiments.fars.subject import LoadedSubject, Subject
from experiments.pages.console import note
from experiments.resources.language_model import choose_layers
from experiments.resources.memory import require_memory
from experiments.run_folder.files import write_arrays
from experiments.run_folder.folder import RunFolder, Stage, unique_slug
from experiments.run_folder.pieces import Keep
from llm_bridge.stimuli.stimulus import digest


def choose_pairs(design: Design, settings: Settings) -> tuple[str, ...]:
    """The pairs asked for. By default the paper's, or else the first form into a few others."""
    if settings.pairs is not PAPER_PAIRS:
        for pair in settings.pairs:
            find_donors(design, pair, settings)
        return settings.pairs
    if {"en", "zh", "code", "math"} <= set(design.forms):
        return PAPER_PAIRS
    return tuple(f"{design.forms[0]}-{form}" for form in design.forms[1 : 1 + len(PAPER_PAIRS)])


def stage_name(kind: str, label: str) -> str:
    return f"{kind}-{unique_slug(label)}"


class ModelStages:
    """Checks the model, texts, pairs and layers when made, so before any folder is touched."""

    def __init__(
        self, model: str | Subject, settings: Settings, design: Design | None = None
    ) -> None:
        self.design = design or load_design(settings)
        self.settings = settings = replace(settings, pairs=choose_pairs(self.design, settings))
        self.targets = [self.design.split_pair(pair)[1] for pair in settings.pairs]
        self.subject = Subject(model, settings) if isinstance(model, str) else model
        self.layers = choose_layers(settings.layers, self.subject.depth, settings.patch_layers)
        self._stage = partial(Stage, seed=settings.seed, device=str(self.subject.device))
        self._texts = [stimulus.text for stimulus in self.design.stimuli]
        self._ended: dict[str, Activations] = {}
        self.values_a_row = self.subject.depth * self.subject.width
        # Saving the activations takes two more copies of them.
        needed = 3 * 4 * len(self._texts) * self.values_a_row
        require_memory(needed, f"Extracting {len(self._texts)} stimuli", "Give fewer.")
        self._prompts = self.subject.tokenize(self._texts)

    def extract(self, run: RunFolder) -> None:
        def compute() -> Mapping[str, Any]:
            activations = self.subject.extract(self._texts, keep=run.pieces("extract"))
            write_arrays(run.path / array_stages.ARRAYS["trained"], {"activations": activations})
            table = pd.DataFrame(map(vars, self.design.stimuli)).join(
                surface_features(self._prompts)
            )
            run.write_table("stimuli", table.assign(model=self.subject.name))
            bos = self.subject.tokenizer.bos_token_id
            return {
                "shape": list(activations.shape),
                "adds_bos": all(ids[0] == bos for ids in self._prompts),
            }

        settings = {"model": self.subject.name, "dtype": self.subject.dtype}
        if isinstance(self.subject, LoadedSubject):
            settings["source"] = "loaded"
        # Listed only when set, so that a folder which never recorded them stays reusable.
        given = self.settings.pick("bos", "chat_template", "suffix")
        if self.settings.stimuli is None:
            given |= self.settings.pick("instances")
        stage = self._stage(
            name="extract",
            settings=settings | {name: value for name, value in given.items() if value},
            inputs={"model": self.subject.version, "stimuli": digest(self.design.stimuli)},
            outputs=[array_stages.ARRAYS["trained"], "tables/stimuli.csv"],
        )
        run.ensure(stage, compute)
        array_stages.ensure_bases(run, self.settings)

    def extract_untrained(self, run: RunFolder) -> None:
        def compute() -> None:
            activations = self.subject.extract(
                self._texts, trained=False, keep=run.pieces("untrained")
            )
            write_arrays(run.path / array_stages.ARRAYS["untrained"], {"activations": activations})

        if self.settings.controlled and not self.design.why_no_controls:
            outputs = [array_stages.ARRAYS["untrained"]]
            run.ensure(
                self._stage(name="untrained", settings={}, needs=["extract"], outputs=outputs),
                compute,
            )

    def intervene(self, run: RunFolder, forms: Sequence[str]) -> None:
        """Patch each pair and ablate in each of `forms`. Every one is a stage of its own."""
        if self.settings.controlled and (reason := self.design.why_no_controls):
            note(f"Skipping the held-out controls: {reason}.")
        variants = len(self.layers) * 2 * (8 + self.settings.random_draws)
        largest = np.bincount(self.design.form).max()
        needed = 4 * largest * variants * self.subject.width
        require_memory(needed, f"Patching {largest} texts of one form", "Give fewer --layers.")
        # All of them hang on this stage, so that one table never mixes different settings.
        shared = self.settings.pick("k", "random_draws", "protocol", "resamples")
        plan = self._stage(
            name="plan", settings={"layers": self.layers, **shared}, needs=["extract"], outputs=[]
        )
        run.ensure(plan, lambda: None)
        activations = array_stages.activations(run)
        jobs: list[tuple[str, Callable[[Activations, str, Keep], Measured], str]]
        jobs = [("patch", self._patch, pair) for pair in self.settings.pairs]
        if self.settings.controlled:
            jobs += [("ending", self._patch_shared_ending, pair) for pair in self.settings.pairs]
        jobs += [("ablate", self._ablate, form) for form in forms]
        for kind, compute, label in dict.fromkeys(jobs):
            name = stage_name(kind, label)
            stage = self._stage(
                name=name, settings={}, needs=["plan"], outputs=[f"tables/parts/{name}.csv"]
            )
            run.ensure(
                stage, partial(self._write_part, run, name, partial(compute, activations, label))
            )

    def _write_part(
        self, run: RunFolder, name: str, compute: Callable[[Keep], Measured]
    ) -> Mapping[str, Any]:
        try:
            table, path = compute(run.pieces(name))
        except DesignError as error:
            note(f"  Skipped: {error}")
            return {"skipped": str(error)}
        for rejected, reason in path.rejected.items():
            note(f"  Not on the {rejected} path: {reason}")
        run.write_table(f"parts/{name}", table.assign(model=self.subject.name))
        return {"path": path.name, "check_error": path.error, "rejected": path.rejected}

    def _patch(self, activations: Activations, pair: str, keep: Keep) -> Measured:
        return patch_pair(
            self.subject.patch, activations, self.design, pair, self.layers, self.settings, keep
        )

    def _ablate(self, activations: Activations, form: str, keep: Keep) -> Measured:
        return ablate_form(
            self.subject.patch, activations, self.design, form, self.layers, self.settings, keep
        )

    def _patch_shared_ending(self, activations: Activations, pair: str, keep: Keep) -> Measured:
        stimuli = [replace(row, text=row.text + SHARED_ENDING) for row in self.design.stimuli]
        design, ended = replace(self.design, stimuli=stimuli), np.full_like(activations, np.nan)
        for form in design.split_pair(pair):
            rows = design.rows_of(form)
            if form not in self._ended:
                self._ended[form] = self.subject.extract([stimuli[row].text for row in rows])
            ended[rows] = self._ended[form]
        return replace_whole(
            self.subject.patch, ended, design, pair, self.layers, self.settings, keep
        )
