"""Measure a hypothesis in one model: its answers, and each variable's swaps and probes."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache

import pandas as pd

from experiments.ask.method.probes import probe_sites
from experiments.ask.method.targets import Place
from experiments.ask.program.behaviour import measure_agreement
from experiments.ask.program.hypothesis import Hypothesis, Step
from experiments.ask.program.options import Options
from experiments.ask.program.swaps import Swaps
from experiments.ask.question import Question
from experiments.ask.reading import read_positions, require_like_tokens
from experiments.ask.saved import subspace_arrays
from experiments.console import progress
from experiments.language_models.joining import Answered
from experiments.language_models.source import Fed, Source
from experiments.method.findings import Findings
from experiments.method.model import BySite, Model
from experiments.tables.audit import word_scores
from experiments.tables.positions import MEAN, POOLED
from stats.errors import InputError

_SEARCH_STEPS, _SMOKE_STEPS = 16, 2


class ProgramStudy:
    """A hypothesis, with its texts and answers in one model's tokens. No weights are needed to make
    one."""

    def __init__(self, hypothesis: Hypothesis, question: Question, source: Source) -> None:
        self.hypothesis, self.question, self._source = hypothesis, question, source
        answers = (at for each in hypothesis.programs.values() for at in each.possible_answers)
        self.options = Options(set(answers), question, source)
        self._read = cache(self._activations)

    def answered(self) -> Iterator[Answered]:
        answers = self.hypothesis.steps[0].traced.answers
        for prompt, answer in zip(self.question.written, answers, strict=True):
            mask = prompt.last if self._source.is_encoder else None
            yield from (Answered(prompt.lead, prompt.ids, at, mask) for at in sorted(answer))

    def fed(self) -> Iterator[Fed]:
        for at, row in enumerate(self.hypothesis.texts.table.index):
            yield Fed(row, self.question.prompts[at], self.options.longest(at))

    def _model(self, *, trained: bool) -> Model:
        return self._source.trained() if trained else self._source.untrained()

    def _activations(self, *, trained: bool) -> dict[str, BySite]:
        question = self.question
        sites = [site for of_part in question.sites.values() for site in of_part]
        read = read_positions(
            self._model(trained=trained), question.prompts, question.positions, sites
        )
        if trained:
            require_like_tokens(read, question.positions, self.hypothesis.texts.table.index)
        return read

    def _place(self, position: str, *, trained: bool) -> Place:
        choices = replace(self.options.choices, positions=self.question.positions[position])
        x, model = self._read(trained=trained)[position], self._model(trained=trained)
        return Place(model, choices, x, lambda _: [], is_pooled=position in POOLED)

    def behaviour(self) -> Findings:
        if not self._source.has_head:
            raise InputError(f"{self._source.name} has no head, so it gives no answers to test.")
        return measure_agreement(self._source.trained(), self.hypothesis, self.options)

    def _swap(self, steps: Sequence[Step], position: str, part: str) -> Findings:
        search_steps = _SMOKE_STEPS if self.question.is_smoke else _SEARCH_STEPS
        swaps, findings = [Swaps(step, self.options, search_steps) for step in steps], Findings()
        with progress("Swapping", 2 * len(steps)) as advance:
            for step, each in zip(steps, swaps, strict=True):
                each.on_trained(self._place(position, trained=True), self.question.sites[part])
                advance(status=step.name)
            for step, each in zip(steps, swaps, strict=True):
                each.on_untrained(self._place(position, trained=False))
                findings.add(each.findings(), **step.labels)
                advance(status=step.name)
        return findings

    def measure(self, behaviour: pd.DataFrame, position: str, part: str) -> Findings:
        """The swaps and the probes of every variable."""
        is_able = behaviour.set_index("program")["can_do_task"]
        steps, sites = self.hypothesis.steps, self.question.sites[part]
        able = [at for at in steps if at.sets and is_able[at.labels["program"]]]
        findings = self._swap(able, position, part) if able and position != MEAN else Findings()
        both = [self._read(trained=trained)[position] for trained in (True, False)]
        trained, untrained = ({site: x[site] for site in sites} for x in both)
        for number, step in enumerate(steps):
            design, tokens = step.table.design, self.question.tokens_at(position)
            words = word_scores(step.table.texts.wording, design)
            probes = probe_sites(trained, untrained, words, tokens, design)
            del probes.tables["shape"]
            for site, x in trained.items():
                arrays = subspace_arrays(site, step.fit(x))
                probes.arrays |= {f"{number}/{key}": array for key, array in arrays.items()}
            findings.add(probes, **step.labels)
        return findings

    @property
    def details(self) -> list[dict[str, object]]:
        """What the verdicts and the saved subspaces need to know of each variable."""
        return [
            step.labels | {"leaks": step.table.leaks, "kind": asdict(step.table.texts.kind)}
            for step in self.hypothesis.steps
        ]
