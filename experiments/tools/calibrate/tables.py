"""`ask` on a small real model. Simulated ones are too clean to show where a verdict errs."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from experiments.ask.method.behaviour import measure_behaviour
from experiments.ask.method.probes import fit_sites
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.use import use_checks
from experiments.ask.method.verdicts import Context, judge_places
from experiments.ask.question import make_question, read_study_table
from experiments.ask.reading import read_positions
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.method.verdicts import READABLE, UNABLE, USED
from experiments.tools.calibrate.sentences import CASES, Case
from experiments.tools.calibrate.trial import Trial
from llm_bridge.loading.prompts import PLAIN

MODEL = "EleutherAI/pythia-14m"


def verdict_on(source: ModelSource, case: Case, seed: int) -> pd.Series:
    """The row that `ask` gives, from only that part of its work which the verdict rests on."""
    table, across = case.table(np.random.default_rng(seed)), "context" if case.within else None
    studied = read_study_table(table, None, [case.at], None, seed, across=across)
    question = make_question(studied, source, PLAIN, ["block"], case.layers, smoke=False)
    design, sites, model = studied.design, question.sites["block"], source.trained()
    if studied.across and case.within:
        design = design.within(studied.across.values[case.within])
    x = read_positions(model, question.prompts, question.positions, question.sites_to_read)[case.at]
    probes = fit_sites({site: x[site] for site in sites}, design)
    checks = [probes.checks(question.tokens_at(case.at), design)]
    if question.choices and design.can_swap:
        names = sorted(set(table["label"]))
        if measure_behaviour(model, question.choices, {"": design}, names)["can_do_task"].item():
            checks.append(use_checks(Shifts(question.place(model, case.at, x), sites, design)))
    context = Context(UNABLE, studied.grouping.held_out, studied.grouping.not_held_out)
    return judge_places(
        pd.concat(checks).assign(position=case.at), ["position"], lambda _: context
    ).iloc[0]


def trials(seed: int) -> Iterator[Trial]:
    source = ModelSource(MODEL, Loading(device="cpu"), seed)
    for name, case in CASES.items():
        found = verdict_on(source, case, seed)
        verdict, was_swapped = found["verdict"], pd.notna(found["effect"])
        yield Trial(name, "decodable", case.held, verdict, verdict in READABLE)
        if case.used is not None:
            yield Trial(name, "used", case.used, verdict, verdict == USED, tested=was_swapped)
