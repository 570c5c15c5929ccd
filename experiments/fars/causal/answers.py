"""The stimuli's answers as tokens, and whether the model writes them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from experiments.fars.design import Design, DesignError
from experiments.language_models.joining import Answered
from experiments.language_models.language_model import ModelSource
from experiments.method.model import Model
from llm_bridge.loading.continuations import BY_TYPOGRAPHY, Joining, Lead, runs_on
from llm_bridge.loading.models import Tokenizer
from llm_bridge.loading.prompts import PromptFormat, why_not_runnable
from stats.edits import CLEAN
from stats.inputs import Inputs, Ragged


@dataclass(frozen=True)
class Questions:
    """The stimuli up to the token that writes the answer.

    Some tokenizers write " 24" as a space and two digits. The model then works the answer out at
    the space, so a space that starts all of a form's answers counts as part of its texts.
    """

    design: Design
    source: ModelSource
    joining: Joining
    leads: Sequence[Lead]
    prompts: Ragged
    skipped: Mapping[int, int]
    """By form, how many tokens of its answers are in its prompts."""
    moved: Sequence[int]
    """The rows whose prompt does not end on the text's own last token."""

    @classmethod
    def of(
        cls,
        design: Design,
        source: ModelSource,
        form: PromptFormat,
        prompts: Ragged,
        settle: Callable[[list[Answered]], Joining] = lambda texts: BY_TYPOGRAPHY,
    ) -> "Questions":
        """`prompts` are those of the texts by themselves."""
        tokenizer, texts = source.tokenizer, [row.text for row in design.stimuli]
        leads, led = form.leads(tokenizer, texts), prompts
        if (written := [lead.text for lead in leads]) != form.write(tokenizer, texts):
            led = form.encode_written(tokenizer, written)
        answered = {
            row: Answered(leads[row], led[row], design.answers[stimulus])
            for row, stimulus in enumerate(design.stimuli)
            if stimulus in design.answers
        }
        joining, spaces = settle(list(answered.values())), {}
        for code, name in enumerate(design.forms):
            own = [answered[row] for row in design.rows_of(name) if row in answered]
            answers = [joining.tokens(tokenizer, text.lead, text.answer) for text in own]
            spaces[code] = _shared_space(answers, tokenizer)
        longer = [[*ids, *spaces[code]] for ids, code in zip(led, design.form, strict=True)]
        moved = [row for row, ids in enumerate(prompts) if list(ids) != longer[row]]
        skipped = {code: len(tokens) for code, tokens in spaces.items()}
        return cls(design, source, joining, leads, longer, skipped, moved)

    def tokens(self, row: int, answer: str) -> list[int]:
        """Of any answer, as it would follow this row's prompt."""
        ids = self.joining.tokens(self.source.tokenizer, self.leads[row], answer)
        return ids[self.skipped[self.design.form[row]] :] or ids

    def inputs(self, rows: Sequence[int], answers: Ragged) -> Inputs:
        inputs = Inputs.continuing([self.prompts[row] for row in rows], answers)
        config = self.source.text_config
        for row, ids in zip(rows, inputs.ids, strict=True):
            if problem := why_not_runnable(ids, config):
                start = self.design.stimuli[row].text[:40]
                raise DesignError(f"With its answer, the text that starts {start!r} {problem}")
        return inputs


def _shared_space(answers: Ragged, tokenizer: Tokenizer) -> list[int]:
    firsts = list({ids[0] for ids in answers if ids})
    is_shared = len(firsts) == 1 and min(map(len, answers)) > 1
    return firsts if is_shared and not tokenizer.decode(firsts).strip() else []


def score_answers(model: Model, questions: Questions) -> pd.DataFrame:
    """A text is `correct` if greedy decoding writes its answer, and does not run on from it."""
    design, decode = questions.design, questions.source.tokenizer.decode
    rows = [row for row, stimulus in enumerate(design.stimuli) if stimulus in design.answers]
    answers = [design.answers[design.stimuli[row]] for row in rows]
    tokens = [questions.tokens(row, answer) for row, answer in zip(rows, answers, strict=True)]
    # Any token stands in for the one after the answer: only the logits there are wanted.
    inputs = questions.inputs(rows, [[*ids, 0] for ids in tokens])
    written = np.split(model.run(inputs, [CLEAN]).likeliest[0], inputs.answer_starts[1:-1])
    correct = []
    for answer, ids, (*likeliest, following) in zip(
        answers, tokens, map(np.ndarray.tolist, written), strict=True
    ):
        # A token decoded alone may lose its leading space.
        after = decode([*likeliest, following])[len(decode(likeliest)) :]
        correct.append(likeliest == ids and not runs_on(answer, after))
    labels = pd.DataFrame([design.stimuli[row] for row in rows])[["concept", "instance", "form"]]
    joins = list(map(questions.joining.name, [questions.leads[row] for row in rows], answers))
    return labels.assign(answer=answers, join=joins, correct=correct)
