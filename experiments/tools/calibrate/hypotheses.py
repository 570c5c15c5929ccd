"""`ask` with programs for the agreement of a verb, on a small real model. It goes by the subject's
number, and the tense is a second question about that. The words are model-written."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from experiments.ask.program.examples import example_tables
from experiments.ask.program.hypothesis import Hypothesis
from experiments.ask.program.rivals import judge_programs
from experiments.ask.program.running import Function, load_programs
from experiments.ask.program.study import ProgramStudy
from experiments.ask.program.verdicts import judge_steps
from experiments.ask.question import make_question
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.method.findings import Findings
from experiments.method.interchange import rivals
from experiments.method.interchange.verdicts import FOLLOWING
from experiments.method.verdicts import NOT_TESTED
from experiments.tables.columns import read_columns
from experiments.tools.calibrate.sentences import BEINGS, PLACES, THINGS
from experiments.tools.calibrate.tables import MODEL
from experiments.tools.calibrate.trial import Trial
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.model import HookedModel
from stats.naming import named

Cells = Mapping[str, str]

_ROWS, _AT = 200, "subject"
_OPENINGS = {"present": "I think that the ", "past": "He said that the "}
_VERBS = {"present": ("is", "are"), "past": ("was", "were")}
_FORMS = [verb for verbs in _VERBS.values() for verb in verbs]


def sentences(rng: Generator, agreement: float = 0.5, *, one_noun: bool = False) -> pd.DataFrame:
    """Animacy agrees with the number in that share of the rows. Each noun has a coin."""
    is_plural = rng.random(_ROWS) < 0.5
    is_being = is_plural == (rng.random(_ROWS) < agreement)
    nouns = pd.Series(np.where(is_being, rng.choice(BEINGS, _ROWS), rng.choice(THINGS, _ROWS)))
    if one_noun:
        nouns[:] = nouns[0]
    subjects, places = nouns + np.where(is_plural, "s", ""), rng.choice(PLACES, _ROWS)
    tenses = pd.Series(rng.choice(list(_OPENINGS), _ROWS))
    columns = {
        "text": tenses.map(_OPENINGS) + subjects + " near the " + places,
        _AT: subjects,
        "tense": tenses,
        "plural": is_plural.astype(int),
        "animate": is_being.astype(int),
        "coin": nouns.map({noun: rng.integers(2) for noun in BEINGS + THINGS}),
        "group": places if one_noun else nouns,
    }
    return pd.DataFrame(columns)


def by_number(row: Cells) -> str:
    return _VERBS[row["tense"]][named("number", int(row["plural"]))]


def by_a_false_step(row: Cells) -> str:
    coin = int(row["coin"])
    return _VERBS[row["tense"]][named("mixture", int(row["plural"]) ^ coin) ^ coin]


def by_a_copy(row: Cells) -> str:
    """It claims that the present tense has a number of its own."""
    present = named("copy", int(row["plural"]))
    return _VERBS[row["tense"]][present if row["tense"] == "present" else int(row["plural"])]


def by_the_output(row: Cells, *, rotated: bool) -> str:
    """The variable is the answer's place in a list. If each tense starts that list elsewhere, a
    swap expects other answers than the source's."""
    start = int(rotated and row["tense"] == "past")
    place = _FORMS.index(_VERBS[row["tense"]][int(row["plural"])])
    return _FORMS[(named("code", (place + start) % len(_FORMS)) - start) % len(_FORMS)]


def by_animacy(row: Cells) -> str:
    return _VERBS[row["tense"]][named("animacy", int(row["animate"]))]


def by_animacy_and_exceptions(row: Cells) -> str:
    """Its answers are all right."""
    is_exception = row["animate"] != row["plural"]
    return _VERBS[row["tense"]][named("animacy", int(row["animate"])) ^ is_exception]


def by_animacy_overridden(row: Cells) -> str:
    """So are these, and no swap changes an exception's."""
    animacy = named("animacy", int(row["animate"]))
    return _VERBS[row["tense"]][animacy if row["animate"] == row["plural"] else int(row["plural"])]


def by_a_conjunction(row: Cells) -> str:
    plural, animate = int(row["plural"]), int(row["animate"])
    return _VERBS[row["tense"]][named("beings", plural & animate) | (plural & (1 - animate))]


class Case(NamedTuple):
    program: Function
    follows: bool
    table: Callable[[Generator], pd.DataFrame] = sentences
    rival: Function | None = None
    """A false one. The question is then which of the two is named."""


_AT_70, _AT_80, _AT_90 = (partial(sentences, agreement=share) for share in (0.7, 0.8, 0.9))
CASES = {
    "a false intermediate": Case(by_a_false_step, False),
    "a copy for one question": Case(by_a_copy, False),
    "the output under another name": Case(partial(by_the_output, rotated=False), False),
    "the output in a rotating code": Case(partial(by_the_output, rotated=True), False),
    "a correlate at 0.9": Case(by_animacy, False, _AT_90),
    "a correlate at 0.7, with exceptions": Case(by_animacy_and_exceptions, False, _AT_70),
    "a correlate at 0.9, with exceptions": Case(by_animacy_and_exceptions, False, _AT_90),
    "a correlate at 0.9, overridden": Case(by_animacy_overridden, False, _AT_90),
    "a false conjunction": Case(by_a_conjunction, False),
    "the token itself": Case(by_number, False, partial(sentences, one_noun=True)),
    "a true intermediate": Case(by_number, True),
    "beside a correlate": Case(by_number, True, _AT_80),
    "a rival with the same answers": Case(by_number, True, _AT_80, by_animacy_and_exceptions),
    "a rival with other answers": Case(by_number, True, _AT_80, by_animacy),
}


class _BothModels(ModelSource):
    """They are tiny, so neither has to make room for the other."""

    def __init__(self, seed: int) -> None:
        super().__init__(MODEL, Loading(device="cpu"), seed)
        self._control = ModelSource(MODEL, Loading(device="cpu"), seed)

    def untrained(self) -> HookedModel:
        return self._control.untrained()


def tables_of(
    source: ModelSource, table: pd.DataFrame, programs: Mapping[str, Function], seed: int
) -> dict[str, pd.DataFrame]:
    """Those that `ask` would write."""
    hypothesis = Hypothesis(read_columns(table, None), load_programs(programs), [_AT], seed)
    question = make_question(hypothesis.answered, source, PLAIN, ["block"], None, smoke=False)
    study, found = ProgramStudy(hypothesis, question, source), Findings(example_tables(hypothesis))
    found.add(study.behaviour())
    found.add(study.measure(found.tables["behaviour"], _AT, "block"), position=_AT, part="block")
    return found.tables | {"verdicts": judge_steps(found.tables, study.details)}


def trials(seed: int, cases: Mapping[str, Case] | None = None) -> Iterator[Trial]:
    source = _BothModels(seed)
    for name, case in (cases or CASES).items():
        programs = {"own": case.program} | ({"rival": case.rival} if case.rival else {})
        if seed % 2:  # the first must not win by its place
            programs = dict(reversed(programs.items()))
        tables = tables_of(source, case.table(np.random.default_rng(seed)), programs, seed)
        if case.rival:
            ruling = judge_programs(tables)
            chosen = ruling.programs[0] if ruling.verdict == rivals.FOLLOWS else None
            yield Trial(name, "named", True, ruling.verdict, chosen == "own")
            yield Trial(name, "its rival is named", False, ruling.verdict, chosen == "rival")
        else:
            word = tables["verdicts"]["interchange"].item()
            yield Trial(name, "follows", case.follows, word, word in FOLLOWING, word != NOT_TESTED)
