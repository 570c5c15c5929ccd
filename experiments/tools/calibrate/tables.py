"""`ask` on a small real model. Simulated ones are too clean to show where a verdict errs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pandas as pd

from experiments.ask.method.behaviour import measure_behaviour
from experiments.ask.method.probes import fit_sites
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.targets import Place
from experiments.ask.method.together import Known, edit_in_groups, edit_together
from experiments.ask.method.use import use_checks
from experiments.ask.method.verdicts import Context, Joint, judge_places
from experiments.ask.new_words import word_checks
from experiments.ask.question import Question, make_question, read_study_table
from experiments.ask.reading import read_positions
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.language_models.source import Source
from experiments.method.findings import Findings
from experiments.method.together import NOT_NEEDED
from experiments.method.verdicts import READABLE, UNABLE, USED
from experiments.own_models.wrapped import WrappedSource
from experiments.tables.layouts.words import WORD
from experiments.tools.calibrate.sentences import CASES, VERBS, Case
from experiments.tools.calibrate.trial import Trial
from experiments.tools.calibrate.voting import Copies, Voting
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.wrapped import WrappedTorch

MODEL = "EleutherAI/pythia-14m"


def _voting(source: ModelSource, table: pd.DataFrame, copies: Copies, seed: int) -> Source:
    said = table["text"].str.split().explode()
    words = list(dict.fromkeys([*VERBS, *said, *table["foil"]]))
    net = Voting(source.trained().module, source.tokenizer, words, copies)
    return WrappedSource(WrappedTorch(net, {"block": net.blocks}), words, MODEL, seed)


def joint_edits(
    question: Question,
    uses: Mapping[str, pd.DataFrame],
    edit: Callable[[Sequence[str], Known], Findings],
) -> list[Joint]:
    """`uses` has the checks of the single sites at each position."""
    joints = []

    def run(positions: Sequence[str], known: Known) -> pd.DataFrame:
        checks = edit(positions, known).tables.get("together_checks", pd.DataFrame())
        joints.extend([Joint(positions, "block", checks)] if len(checks) else [])
        return checks

    edit_in_groups(question.positions, "block", uses, run)
    return joints


def may_change_jointly(verdicts: pd.DataFrame) -> bool:
    return bool(verdicts["cause"].isin(["not_shown", "read_out"]).any())


def best_row(verdicts: pd.DataFrame) -> pd.Series:
    is_used = verdicts["verdict"] == USED
    return verdicts[is_used if is_used.any() else slice(None)].iloc[-1]  # a joint row comes last


class Asked:
    """What `ask` gives on a case, from only that part of its work which the verdicts rest on."""

    def __init__(self, pretrained: ModelSource, case: Case, seed: int) -> None:
        table, across = case.table(np.random.default_rng(seed)), "context" if case.within else None
        self.source = _voting(pretrained, table, case.copies, seed) if case.copies else pretrained
        studied = read_study_table(
            table, None, case.at.split(","), None, seed, across=across, kind=case.kind
        )
        question = make_question(studied, self.source, PLAIN, ["block"], case.layers, smoke=False)
        self.source.prove(question.fed())
        self.question, self.design, model = question, studied.design, self.source.trained()
        if studied.across and case.within:
            self.design = self.design.within(studied.across.values[case.within])
        self.x = read_positions(model, question.prompts, question.positions, question.sites_to_read)
        self.places = self._places()
        self.context = Context(UNABLE, **studied.leaks)
        self.verdicts = self._judge(jointly=not case.within)  # as the values of --across are not

    def _places(self) -> dict[str, Place]:
        """Those that can be swapped."""
        question, model = self.question, self.source.trained()
        if not (question.choices and self.design.can_swap):
            return {}
        names = question.table.texts.labels.names
        found = measure_behaviour(model, question.choices, {"": self.design}, names)
        able = self.x if found["can_do_task"].item() else {}
        return {at: question.place(model, at, x) for at, x in able.items()}

    def _together(self, positions: Sequence[str], known: Known) -> Findings:
        here, question = {at: self.places[at] for at in positions}, self.question
        sites, layers = question.sites["block"], question.erased_layers
        return edit_together(here, sites, layers, self.design, known)

    def _judge(self, *, jointly: bool) -> pd.DataFrame:
        question, design, checks = self.question, self.design, []
        sites, texts = question.sites["block"], question.table.texts
        uses = {at: use_checks(Shifts(place, sites, design)) for at, place in self.places.items()}
        for at, x in self.x.items():
            probes = fit_sites({site: x[site] for site in sites}, design)
            found = pd.concat([probes.checks(question.tokens_at(at), design), uses.get(at)])
            if texts.is_by_word:
                found = pd.concat([found, word_checks(found, x, texts.table[WORD], design)])
            checks.append(found.assign(position=at, part="block"))
        keys = ["position", "part"]
        judge = partial(judge_places, pd.concat(checks), keys, lambda _: self.context)
        verdicts = judge()
        if jointly and may_change_jointly(verdicts):
            return judge(joint_edits(question, uses, self._together))
        return verdicts


def verdict_on(pretrained: ModelSource, case: Case, seed: int) -> pd.Series:
    return best_row(Asked(pretrained, case, seed).verdicts)


def trials(seed: int, cases: Mapping[str, Case] | None = None) -> Iterator[Trial]:
    source = ModelSource(MODEL, Loading(device="cpu"), seed)
    for name, case in (cases or CASES).items():
        found = verdict_on(source, case, seed)
        verdict, was_swapped = found["verdict"], pd.notna(found["effect"])
        yield Trial(name, "decodable", case.held, verdict, verdict in READABLE)
        if case.used is not None:
            yield Trial(name, "used", case.used, verdict, verdict == USED, tested=was_swapped)
        if case.used or case.is_harmless:
            is_idle = found["cause"] == NOT_NEEDED
            yield Trial(name, "not needed", case.is_harmless, verdict, is_idle, tested=was_swapped)
