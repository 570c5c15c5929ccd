"""The stages that score a model on the stimuli's answers: without a patch, and then with one."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import pandas as pd

from experiments.console import progress
from experiments.fars.causal.answer_patch import patch_answers
from experiments.fars.causal.answer_summary import LEAST_ACCURACY, accuracy_by_form, default_pairs
from experiments.fars.causal.answers import Questions, score_answers
from experiments.fars.design import Activations, DesignError
from experiments.fars.settings import Settings
from experiments.fars.stages import array_stages
from experiments.method.findings import Findings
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
        stage = partial(Stage, device=str(source.device))
        answers = json.dumps(
            [
                answer and [answer, self.questions.prompts[row], self.questions.tokens(row, answer)]
                for row, answer in enumerate(map(design.answers.get, design.stimuli))
            ]
        )
        scoring = stage(
            name="answers",
            title="test of the model's answers",
            inputs={"answers": hashlib.sha256(answers.encode()).hexdigest()},
            needs=["extract"],
            tables=["answers"],
        )
        if not array_stages.ensure_part(self.run, scoring, self._score):
            return
        accuracy = accuracy_by_form(self.run.table("answers"))
        for pair in dict.fromkeys(pairs or default_pairs(accuracy)):
            name, title = (
                array_stages.stage_name("answer", pair),
                f"patches of the answer in {pair}",
            )
            patching = stage(
                name=name, title=title, needs=["plan", "answers"], tables=[f"parts/{name}"]
            )
            array_stages.ensure_part(self.run, patching, partial(self._patch, name, pair, accuracy))

    def _score(self) -> Findings:
        return Findings({"answers": score_answers(self.questions.source.trained(), self.questions)})

    def _patch(self, stage: str, pair: str, accuracy: pd.Series) -> Findings:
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
        table = patch_answers(
            model, self.questions, self._activations, pair, self.layers, self.settings, keep
        )
        return Findings({f"parts/{stage}": table})

    @cached_property
    def _activations(self) -> Activations:
        """At the end of each question. The saved ones serve where that is the text's last token."""
        questions, activations = self.questions, array_stages.activations(self.run).copy()
        if rows := list(questions.moved):
            prompts = [questions.prompts[row] for row in rows]
            with progress("Extracting", len(rows)) as advance:
                activations[rows] = read_last_tokens(questions.source.trained(), prompts, advance)
        return activations
