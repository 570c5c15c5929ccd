"""The RASP-L study on two compiled models, with programs that each claim to describe one.

The input is eight digits a to h and some filler, and the output is (2a + b + c + d + e) mod 4.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.method.interchange.verdicts import FOLLOWING
from experiments.method.together import NOT_NEEDED
from experiments.method.verdicts import DECODABLE, NOT_TESTED, READ_OUT, READABLE, USED
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.examples.sequences import erasure_trials
from experiments.rasp.method.subject import Subject
from experiments.rasp.method.swap_verdicts import judge_study
from experiments.rasp.method.use import check_use
from experiments.rasp.method.verdicts import judge_variables
from experiments.rasp.plans.compiled import STUDY_SIZES, with_compiled_model
from experiments.rasp.plans.plan import Plan
from experiments.rasp.plans.presets import OWN_TASK, make_settings
from experiments.tools.calibrate.trial import Trial
from jax_rasp.compiler.weights import Compiled
from jax_rasp.language.program import Program
from jax_rasp.rasp import BOS, EOS, full, index_select, named, seq_map, where
from jax_rasp.sequences import Seq
from jax_rasp.tasks.custom import Recipe, make_task

DIGITS = 4
_CORRELATION = 0.9
_SIZES = {"vocab_size": DIGITS + 2, "train_length": 14, "test_length": 14, "test_samples": 128}
_SIZES |= {"probe_tokens": 1000, "interchange_pairs": 256, "interchange_steps": 50}
_SCRUBBED = 400  # positions, which are read again for every layer and shuffle


class Truth(NamedTuple):
    held: bool | None
    used: bool


# By the name that a claiming program gives the variable.
TRUTHS = {
    "used": Truth(held=True, used=True),
    "two redundant copies": Truth(held=True, used=True),
    "live only in the prompt": Truth(held=True, used=True),
    "three copies under a vote": Truth(held=True, used=True),
    "fetched again": Truth(held=True, used=True),
    "held but unread": Truth(held=True, used=False),
    "a correlate": Truth(held=True, used=False),
    "a dead copy": Truth(held=True, used=False),
    "a correlate of three copies": Truth(held=True, used=False),
    "a dead copy in every layer": Truth(held=True, used=False),
    "absent": Truth(held=False, used=False),
    "a rival program": Truth(held=False, used=False),
    "the output in disguise": Truth(held=None, used=False),
}


def _sample(rng: np.random.Generator, size: int) -> list[int]:
    digits = rng.integers(DIGITS, size=7 + size)
    if rng.random() < _CORRELATION:
        digits[6] = digits[:2].sum() % DIGITS
    return digits.tolist()


def _answer(inputs: list[int]) -> list[int]:
    return [(inputs[0] + sum(inputs[:5])) % DIGITS]


def digit(x: Seq, letter: str) -> Seq:
    return index_select(x, full(x, 1 + "abcdefgh".index(letter))) % DIGITS


def _a_plus_e(x: Seq, a: Seq) -> Seq:
    """a is added to each digit of the prompt, and one of those sums is fetched."""
    return digit(named("live only in the prompt", (x + a) % DIGITS), "e")


def _sum(name: str, first: Seq, second: Seq) -> Seq:
    return named(name, (first + second) % DIGITS)


def write(x: Seq, total: Seq) -> Seq:
    return where(x == BOS, total % DIGITS, full(x, EOS))


def _model(x: Seq) -> Seq:
    """What the weights do."""
    a, b, c, d = (digit(x, letter) for letter in "abcd")
    named("f", digit(x, "f"))
    named("g", digit(x, "g"))
    _sum("b + d", b, d)
    either = seq_map(_sum("one copy", c, d), _sum("another", c, d), max)
    return write(x, _sum("a + b", a, b) + either + _a_plus_e(x, a))


def _right_claim(x: Seq) -> Seq:
    a, b, c, d = (digit(x, letter) for letter in "abcd")
    named("held but unread", digit(x, "f"))
    named("a correlate", digit(x, "g"))
    named("absent", digit(x, "h"))
    total = _sum("used", a, b) + _sum("two redundant copies", c, d) + _a_plus_e(x, a)
    return write(x, named("the output in disguise", (total + 1) % DIGITS) - 1)


def _rival_claim(x: Seq) -> Seq:
    """It pairs the digits in another way. The model holds one of its sums, but never reads it."""
    a, b, c, d, e = (digit(x, letter) for letter in "abcde")
    return write(x, _sum("a rival program", a, c) + _sum("a dead copy", b, d) + a + e)


def _majority(first: Seq, second: Seq, third: Seq) -> Seq:
    return where(second == third, second, first)


def _redundant_model(x: Seq) -> Seq:
    """It computes a + b in three layers and fetches d in two. The next layer adds another digit to
    each copy, so no one layer's copy matters."""
    c, e, late = digit(x, "c"), digit(x, "e"), named("late", x)
    named("g", digit(x, "g"))
    _sum("c + e", c, e)
    votes, fetched = [], []
    for number, tokens in enumerate((x, late, named("later", late))):
        copy = _sum(f"a + b {number}", digit(tokens, "a"), digit(tokens, "b"))
        votes.append(_sum(f"vote {number}", copy, e))
    for number, tokens in enumerate((x, late)):
        fetched.append(_sum(f"c + d {number}", c, named(f"d {number}", digit(tokens, "d"))))
    rest = _sum("the rest", seq_map(fetched[0], fetched[1], max), digit(x, "a"))
    return write(x, _majority(*votes) + rest)


def _plain_claim(x: Seq) -> Seq:
    a, b, c, d, e = (digit(x, letter) for letter in "abcde")
    named("a correlate of three copies", digit(x, "g"))
    total = _sum("three copies under a vote", a, b) + _sum("a dead copy in every layer", c, e)
    return write(x, total + named("fetched again", d) + a)


def _plan(model: Program, seed: int) -> Plan:
    sizes = STUDY_SIZES | _SIZES | {"seed": seed}
    if model is _redundant_model:  # it is deeper, and what it tests needs no search
        sizes["interchange_steps"] = 5
    settings = make_settings(OWN_TASK, "quick", {name: str(size) for name, size in sizes.items()})
    task, _ = make_task("digits", Recipe(_sample, _answer, model, DIGITS), settings[0].data.longest)
    return with_compiled_model(Plan(task, *settings))


def _tests_of_use(subject: Subject) -> Iterator[pd.DataFrame]:
    """The part of the study's erasures that the verdicts rest on."""
    model, samples, plan = subject.models.trained(), subject.samples, subject.plan
    _, trials = erasure_trials(plan, subject.encoding, set(subject.regions.values()))
    activations = read_samples(model, [*samples.values()], subject.layers)
    for name, sample in samples.items():
        x = activations[sample.place]
        for *_, checks in check_use(model, sample, x, trials, subject.layers, subject.budget):
            yield checks.assign(variable=name)


def _study(subject: Subject, claim: Program) -> Iterator[Trial]:
    plan = replace(subject.plan, task=replace(subject.plan.task, program=claim))
    subject = replace(subject, plan=plan)
    found = subject.probe()
    found.add(subject.interchange(found.arrays))
    found.tables["erasure_checks"] = pd.concat(_tests_of_use(subject))
    scores = subject.evaluate().tables["exact_match"]["exact_match"].mean()
    alone = judge_variables(found.tables, scores)
    fewer = replace(subject, plan=replace(plan, sizes=replace(plan.sizes, probe_tokens=_SCRUBBED)))
    # Erasing every layer can change only these verdicts.
    for name in alone["variable"][alone["verdict"].isin([DECODABLE, READ_OUT])]:
        found.add(fewer.scrub(name), variable=name)
    verdicts = judge_study(found.tables, scores)
    columns = ["variable", "verdict", "cause", "interchange"]
    for case, verdict, cause, swap in verdicts[columns].to_numpy():
        truth = TRUTHS[case]
        yield Trial(case, "decodable", truth.held, verdict, verdict in READABLE)
        yield Trial(case, "used", truth.used, verdict, verdict == USED)
        if truth.held:
            yield Trial(case, "not needed", not truth.used, verdict, cause == NOT_NEEDED)
        yield Trial(case, "follows", truth.used, swap, swap in FOLLOWING, swap != NOT_TESTED)


CLAIMS = {_model: (_right_claim, _rival_claim), _redundant_model: (_plain_claim,)}


def trials(seed: int) -> Iterator[Trial]:
    for model, claims in CLAIMS.items():
        plan = _plan(model, seed)
        assert plan.layout is not None
        subject = Subject.decoder(plan, Compiled(plan.layout, seed).params())
        for claim in claims:
            yield from _study(subject, claim)
