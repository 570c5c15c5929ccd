"""The test of use at one site. Each rule is a function that gives rows of `site_checks`."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from experiments.ask.method.effects import LEAST_EFFECT, Values, effect_of
from experiments.ask.method.shifts import CONTROLS, Shifts, shares_answer
from experiments.ask.method.site_checks import site_checks
from experiments.method.checks import Check, Evidence
from experiments.method.correlates import Rival
from experiments.method.examples import TEST, Rows
from experiments.method.fit import LabelSubspace, fit_subspace
from experiments.method.intervene import Key, intervene
from experiments.method.metrics import log_probability
from stats.edits import CLEAN, EMBEDDING, Edit, Site
from stats.inputs import Ragged

_BYSTANDERS_TRIED = 20


@dataclass(frozen=True)
class Candidate:
    """A site that was chosen without the test rows, and the label's means there."""

    shifts: Shifts
    """Its examples have the test rows."""
    site: Site
    subspace: LabelSubspace

    @cached_property
    def rows(self) -> Rows:
        return self.shifts.examples.swappable(TEST)

    def edit(self, measure: str) -> Edit:
        return self.shifts.edit(measure, self.site, self.rows, self.subspace)

    def drops(self, edits: Mapping[Key, Edit]) -> tuple[Values, dict[Key, Values]]:
        return self.shifts.choices.drops(self.shifts.place.model, self.rows, edits)

    def effects(self, edits: Mapping[str, Edit]) -> Evidence:
        clean, drops = self.drops(edits)
        return {
            name: effect_of(found, clean, self.shifts.examples) for name, found in drops.items()
        }

    def checks(self, role: str, checks: list[Check], evidence: Evidence) -> pd.DataFrame:
        return site_checks(role, checks, evidence, self.site, self.shifts.examples)


def beats_controls(tested: Candidate) -> pd.DataFrame:
    """Each control must be beaten both here and at its own best site. Damage lowers the margin
    whichever way the shift points, so the opposite shift is a control too."""
    shifts = tested.shifts
    edits = {name: tested.edit(name) for name in ("shift", "opposite", "whole", *CONTROLS)}
    checks = [
        Check("move the answer", "shift", smallest=LEAST_EFFECT),
        Check("beat the opposite shift", "shift", "opposite"),
    ]
    for control, words in CONTROLS.items():
        best = shifts.best(control, read_out=tested.site.layer == shifts.place.last_block)
        edits[f"best_{control}"] = shifts.edit(control, best or tested.site, tested.rows)
        checks.append(Check(f"beat {words}", "shift", control))
        checks.append(Check(f"beat {words} at its best site", "shift", f"best_{control}"))
    evidence = tested.effects(edits)
    whole = tested.checks("whole", [Check("the whole vector moves the answer", "whole")], evidence)
    return pd.concat([tested.checks("use", checks, evidence), whole])


def _bystanders(
    answers: Ragged, foils: Ragged, rows: Rows, seed: int
) -> dict[int, tuple[int, ...]]:
    """For each row that can have one, another of the table's answers. It is no longer than the
    row's own, so it fits the context."""
    rng, found = np.random.default_rng(seed), {}
    known = sorted({tuple(ids) for ids in [*answers, *foils] if len(ids)})
    for row in rows:
        own = tuple(answers[row]), tuple(foils[row])
        for at in rng.permutation(len(known))[:_BYSTANDERS_TRIED]:
            other = known[at]
            begins = any(ids[: len(other)] == other[: len(ids)] for ids in own)
            if not begins and len(other) <= max(map(len, own)):
                found[row] = other
                break
    return found


def moves_toward_foil(tested: Candidate) -> pd.DataFrame:
    """The margin also drops when the answer merely fades. So the foil itself must get likelier,
    and by more than the table's other answers do. That does not hold where the signs say that a
    swap exchanges two degrees of one answer."""
    shifts, rows = tested.shifts, tested.rows
    model, choices, examples = shifts.place.model, shifts.place.choices, shifts.examples
    applies = ~(shifts.is_signed & shares_answer(choices, examples, rows))
    if applies.mean() < 0.5:
        return pd.DataFrame()
    rows, shift = rows[applies], tested.edit("shift").at_marks(np.flatnonzero(applies))
    of_foils = log_probability(choices.writing(rows, choices.foils))
    found = intervene(model, of_foils, {"shifted": shift, "clean": CLEAN})
    evidence = {"foil": examples.mean_over(found["shifted"] - found["clean"], rows)}
    checks = [Check("move toward the foil", "foil")]
    others = _bystanders(choices.answers, choices.foils, rows, examples.seed)
    has_other = np.isin(rows, list(others))
    if shifts.place.foils_are_stated and has_other.mean() >= 0.5:
        answers = [others.get(row, ()) for row in range(len(examples.labels))]
        against = replace(choices, answers=answers, foils=list(map(tuple, choices.foils)))
        _, gains = against.drops(model, rows[has_other], {"shifted": shift.at_marks(has_other)})
        evidence["foil_over_others"] = examples.mean_over(gains["shifted"], rows[has_other])
        checks.append(Check("move toward the foil more than other answers", "foil_over_others"))
    return tested.checks("use", checks, evidence)


def survives_rival(tested: Candidate, rival: Rival) -> pd.DataFrame:
    """The shift is fitted again among rows that agree in the rival. Few rows disagree, and their
    noise has an effect of its own, so it must also keep half of the plain shift's."""
    examples, x = tested.shifts.examples, tested.shifts.place.x[tested.site]
    comparable = rival.comparable(examples, tested.rows)
    if rival.may_be_label and comparable.mean() < 0.5:
        return pd.DataFrame()
    adjusted = examples.label_shifts(rival.adjusted_means(x, examples), tested.rows)
    edits = {"adjusted": Edit.steer(tested.site, adjusted), "half": tested.edit("shift")}
    clean, drops = tested.drops(edits)
    drops["half"] /= 2
    # Where no row can be compared, all count, with no effect.
    kept = comparable | ~comparable.any()
    evidence = {
        name: examples.mean_over((found * comparable)[kept] / (2 * clean.mean()), tested.rows[kept])
        for name, found in drops.items()
    }
    checks = [
        Check(f"move the answer apart from {rival.name}", "adjusted", smallest=LEAST_EFFECT),
        Check(f"keep half its effect apart from {rival.name}", "adjusted", "half", smallest=0),
    ]
    disagreeing = max(1, rival.disagreeing(examples)) if comparable.any() else 0
    return tested.checks("rival", checks, evidence).assign(
        column=rival.name, disagreeing=disagreeing
    )


def origin_sites(sites: list[Site]) -> list[Site]:
    """Those that `origin_checks` needs beside the studied ones."""
    return [Site(EMBEDDING), *(Site(at.layer, "attention") for at in sites if at.head is not None)]


def origin_checks(tested: Candidate) -> pd.DataFrame:
    """How much of the effect is there before the first block, and how much of it goes with the
    unembedding. A head is not in the unembedding's space, so its layer's attention stands in."""
    place, examples, rows = tested.shifts.place, tested.shifts.examples, tested.rows
    site = tested.site if tested.site.head is None else Site(tested.site.layer, "attention")
    early, written = (
        fit_subspace(place.x[at], examples).shifts(examples, rows) for at in (Site(EMBEDDING), site)
    )
    # The margin's gradient after the last block is the unembedding, with the final norm's gains.
    at_answer = replace(place.choices, positions=place.choices.answer_positions)
    (unembedding,) = at_answer.gradients(place.model, rows, [Site(place.last_block)]).values()
    unit = unembedding / np.linalg.norm(unembedding, axis=1, keepdims=True).clip(1e-30)
    along = (written * unit).sum(axis=1, keepdims=True) * unit
    edits = {
        "embedding": Edit.steer(Site(EMBEDDING), early),
        "written": Edit.steer(site, written),
        "without_unembedding": Edit.steer(site, written - along),
    }
    checks = [
        Check("it moves the answer from the embedding", "embedding"),
        Check("it does less without the unembedding", "written", "without_unembedding"),
    ]
    return tested.checks("origin", checks, tested.effects(edits))


def direction_checks(tested: Candidate) -> pd.DataFrame:
    """Whether the shift moves the answer as a change of the label should."""
    checks = beats_controls(tested)
    return pd.concat([checks, moves_toward_foil(tested)]) if _passes(checks) else checks


def _passes(checks: pd.DataFrame) -> bool:
    return bool(checks.loc[checks["role"] == "use", "passed"].all())


def use_checks(shifts: Shifts) -> pd.DataFrame:
    """A shift in the last block can set the output directly. So that block is tested apart, and
    only if no earlier one moves the answer."""
    found = []
    for read_out in (False, True):
        if site := shifts.best("shift", read_out=read_out):
            tested = Candidate(shifts, site, shifts.subspaces[site])
            checks = direction_checks(tested)
            if moves := _passes(checks):
                rivals = shifts.place.rivals_in(shifts.examples)
                adjusted = [survives_rival(tested, rival) for rival in rivals]
                checks = pd.concat([checks, *adjusted, origin_checks(tested)])
            found.append(checks.assign(read_out=read_out))
            if moves:
                break
    return pd.concat(found, ignore_index=True)
