"""The stages that score a model on the stimuli's answers: without a patch, and then with one."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pandas as pd

from experiments.console import note, progress
from experiments.fars.causal.answer_patch import patch_answers
from experiments.fars.causal.answer_summary import LEAST_ACCURACY, accuracy_by_form, default_pairs
from experiments.fars.causal.answers import Questions, score_answers
from experiments.fars.design import Activations, DesignError
from experiments.fars.settings import Settings
from experiments.fars.stages import array_stages
from experiments.run_folder.folder import RunFolder, Stage
from llm_bridge.last_token import read_last_tokens


@dataclass(frozen=True)
class AnswerStages:
    run: RunFolder
    questions: Questions
    layers: Sequence[int]
    settings: Settings

    def ensure(self, pairs: Sequence[str]) -> None:
        """With no `pairs`, each form that the model can do is patched from the best other form."""
        design, source = self.questions.design, self.questions.source
        stage = partial(Stage, settings={}, seed=0, device=str(source.device))
        answers = json.dumps(
            [
                answer and [answer, self.questions.prompts[row], self.questions.tokens(row, answer)]
                for row, answer in enumerate(map(design.answers.get, design.stimuli))
            ]
        )
        scoring = stage(
            name="answers",
            inputs={"answers": hashlib.sha256(answers.encode()).hexdigest()},
            needs=["extract"],
            outputs=["tables/answers.csv"],
        )
        if not self.run.ensure(scoring, partial(self._write, "answers", self._score))["outputs"]:
            return
        accuracy = accuracy_by_form(self.run.table("answers"))
        for pair in dict.fromkeys(pairs or default_pairs(accuracy)):
            name = array_stages.stage_name("answer", pair)
            patching = stage(
                name=name, needs=["plan", "answers"], outputs=[f"tables/parts/{name}.csv"]
            )
            compute = partial(self._patch, name, pair, accuracy)
            self.run.ensure(patching, partial(self._write, f"parts/{name}", compute))

    def _write(self, table: str, compute: Callable[[], pd.DataFrame]) -> Mapping[str, Any]:
        try:
            self.run.write_table(table, compute().assign(model=self.questions.source.name))
        except DesignError as error:
            note(f"  Skipped: {error}")
            return {"skipped": str(error)}
        return {}

    def _score(self) -> pd.DataFrame:
        return score_answers(self.questions.source.trained(), self.questions)

    def _patch(self, stage: str, pair: str, accuracy: pd.Series) -> pd.DataFrame:
        design = self.questions.design
        _, target = design.split_pair(pair)
        if reason := design.why_no_controls:
            raise DesignError(f"A patch is scored on its answer only beside controls: {reason}.")
        if target not in accuracy:
            raise DesignError(f"No text in {target} has an answer.")
        if accuracy[target] < LEAST_ACCURACY:
            raise DesignError(
                f"The model answers {accuracy[target]:.0%} of the texts in {target} rightly, and a "
                f"verdict on use needs {LEAST_ACCURACY:.0%}."
            )
        model, keep = self.questions.source.trained(), self.run.pieces(stage)
        return patch_answers(
            model, self.questions, self._activations, pair, self.layers, self.settings, keep
        )

    @cached_property
    def _activations(self) -> Activations:
        """At the end of each question. The saved ones serve where that is the text's last token."""
        questions, activations = self.questions, array_stages.activations(self.run).copy()
        if rows := list(questions.moved):
            prompts = [questions.prompts[row] for row in rows]
            with progress("Extracting", len(rows)) as advance:
                activations[rows] = read_last_tokens(questions.source.trained(), prompts, advance)
        return activations
