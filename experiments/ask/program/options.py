"""The answers that the programs can give, and which of them a model chooses."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from experiments.ask.method.choices import Choices
from experiments.ask.program.running import AnswerSet
from experiments.ask.question import Question
from experiments.language_models.answers import Answer, Member, any_of, members_of, overlap
from experiments.language_models.source import Source
from experiments.method.examples import Rows
from experiments.method.intervene import Interventions, Metric
from experiments.method.model import Model
from experiments.tables.layouts.answer_sets import MAX_MEMBERS
from experiments.tables.tokens import tokenize_answers
from stats.edits import Intervention, at_marks
from stats.errors import InputError

_ENDING = 4  # characters of a text, which decide how an answer is spelled after it

Spelling = tuple[tuple[Member, ...], ...]
"""The members of each option, as tokens."""


def _inseparable(sets: Iterable[AnswerSet]) -> list[AnswerSet]:
    """The strings in groups that no set divides.

    >>> [sorted(at) for at in _inseparable(map(frozenset, ["ab", "abc", "d"]))]
    [['a', 'b'], ['c'], ['d']]
    """
    homes: dict[str, list[int]] = {}
    for number, members in enumerate(sets):
        for member in members:
            homes.setdefault(member, []).append(number)
    groups: dict[tuple[int, ...], set[str]] = {}
    for member in sorted(homes):
        groups.setdefault(tuple(homes[member]), set()).add(member)
    return list(map(frozenset, groups.values()))


def _of_some(each: Interventions, places: Rows) -> list[Intervention]:
    return [at_marks(intervention, places) for intervention in each]


def _likeliest(
    model: Model, each: Interventions, choices: Choices, rows: Rows, spelling: Spelling
) -> Int[np.ndarray, "intervention chosen"]:
    """A member is no likelier than its first token. So its other tokens are scored only in the
    rows where it could still win."""
    members = [member for option in spelling for member in option]
    owners = np.repeat(np.arange(len(spelling)), list(map(len, spelling)))
    starts = np.searchsorted(owners, np.arange(len(spelling)))
    is_bound = np.tile([len(member) > 1 for member in members], (len(rows), 1))
    firsts = [member[:1] for member in members]
    scores = choices.of_options(rows, firsts, as_logits=not is_bound.any())(model, each)
    while True:
        chosen = np.logaddexp.reduceat(scores, starts, axis=2).argmax(axis=2)
        is_open = is_bound & (chosen[..., None] == owners).any(axis=0)
        if not is_open.any():
            return chosen
        for stem in sorted({members[at][:-1] for at in np.flatnonzero(is_open.any(axis=0))}):
            columns = [at for at, member in enumerate(members) if member[:-1] == stem]
            some = np.flatnonzero(is_open[:, columns].any(axis=1))
            metric = choices.of_options(rows[some], [members[at] for at in columns])
            scores[:, some[:, None], columns] = metric(model, _of_some(each, some))
            is_bound[some[:, None], columns] = False


class Options:
    """An *option* is one answer, or several that always come together, such as Yes and yes. Their
    probabilities add."""

    def __init__(self, sets: Iterable[AnswerSet], question: Question, source: Source) -> None:
        self.sets = _inseparable(sets)
        if (count := sum(map(len, self.sets))) > MAX_MEMBERS:
            raise InputError(
                f"The program gives {count:,} answers, and the limit is {MAX_MEMBERS:,}."
            )
        self._question, prompts = question, question.written
        alike: dict[object, list[int]] = {}
        for row, prompt in enumerate(prompts):
            alike.setdefault((prompt.lead.text[-_ENDING:], prompt.lead.gap), []).append(row)
        numbers: dict[Spelling, int] = {}
        self._spelling_of_row = np.empty(len(prompts), int)
        for rows in alike.values():
            spelling = self._spell(max(rows, key=lambda row: len(prompts[row].ids)), source)
            self._spelling_of_row[rows] = numbers.setdefault(spelling, len(numbers))
        self._spellings = list(numbers)
        last = np.array([prompt.last for prompt in prompts])
        none = [()] * len(prompts)
        self.choices = Choices(
            question.prompts, none, none, last, last if source.is_encoder else None
        )
        """Of the rows, without answers of their own."""

    def _spell(self, row: int, source: Source) -> Spelling:
        question, count = self._question, len(self.sets)
        name = question.table.texts.table.index[row]
        answers = pd.Series(list(map(sorted, self.sets)), [name] * count)
        prompts = [question.written[row]] * count
        spelled = tokenize_answers(answers, prompts, source, "possible answer", question.joining)
        members = sorted(
            (at, number) for number, own in enumerate(spelled) for at in members_of(own)
        )
        for (first, one), (second, other) in pairwise(members):
            if overlap(first, second):
                raise InputError(
                    f"After row {name}, the tokens of the answer {min(self.sets[one])!r} begin "
                    f"those of {min(self.sets[other])!r}, which is then never likelier. End every "
                    "answer with the same sign, such as a full stop."
                )
        return tuple(tuple(members_of(answer)) for answer in spelled)

    @property
    def identity(self) -> object:
        """For a stage's inputs."""
        return self._spellings, self._spelling_of_row.tolist()

    def among(self, answers: Sequence[AnswerSet]) -> Bool[np.ndarray, "answer option"]:
        return np.array([[option <= answer for option in self.sets] for answer in answers])

    def tokens(self, row: int, answer: AnswerSet) -> Answer:
        spelled = zip(self.sets, self._spellings[self._spelling_of_row[row]], strict=True)
        return any_of(at for option, members in spelled if option <= answer for at in members)

    def longest(self, row: int) -> Member:
        return max(
            (at for own in self._spellings[self._spelling_of_row[row]] for at in own), key=len
        )

    def chosen(self, choices: Choices, rows: Rows) -> Metric:
        """The number of the likeliest option after each chosen row."""

        def measure(model: Model, each: Interventions) -> Int[np.ndarray, "intervention chosen"]:
            found = np.empty((len(each), len(rows)), int)
            for number in np.unique(self._spelling_of_row[rows]):
                some = np.flatnonzero(self._spelling_of_row[rows] == number)
                spelling = self._spellings[number]
                found[:, some] = _likeliest(
                    model, _of_some(each, some), choices, rows[some], spelling
                )
            return found

        return measure
