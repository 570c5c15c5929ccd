"""The test of use, at one site or at several. Each rule is a function that gives rows of checks."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from experiments.ask.method.choices import Choices
from experiments.ask.method.effects import LEAST_EFFECT, effect_of
from experiments.ask.method.shifts import Shifts, shares_answer
from experiments.ask.method.supplied.checks import earns_its_effect, sides_with_label
from experiments.ask.method.targets import CONTROLS, Candidate, Place
from experiments.language_models.answers import Member, members_of
from experiments.method.checks import Check
from experiments.method.correlates import Rival
from experiments.method.examples import Rows
from experiments.method.fit import fit_subspace
from experiments.method.intervene import intervene
from experiments.method.pairs import PairedExamples
from stats.checks import Matrix, one_hot
from stats.edits import EMBEDDING, Edit, Intervention, Site, at_marks

_BYSTANDERS_TRIED = 20
_SHUFFLES = 3
_SHAPE = Check("beat a shuffled order of the values", "shift", "shuffled_order")


def beats_controls(tested: Candidate) -> pd.DataFrame:
    """Each control must be beaten both here and at its own best site. Damage lowers the margin
    whichever way the shift points, so the opposite shift is a control too."""
    checks = [
        Check("move the answer", "shift", smallest=LEAST_EFFECT),
        Check("beat the opposite shift", "shift", "opposite"),
    ]
    checks += [Check(f"beat {words}", "shift", control) for control, words in CONTROLS.items()]
    found = [tested.checks("use", checks, tested.evidence)]
    if (moves(found[0]) or tested.place.is_exhaustive) and (edits := tested.controls_elsewhere()):
        at_best = tested.effects({f"best_{control}": edit for control, edit in edits.items()})
        checks = [
            Check(f"beat {CONTROLS[at]} at its best site", "shift", f"best_{at}") for at in edits
        ]
        found.append(tested.checks("use", checks, tested.evidence | at_best))
    whole = [Check("the whole vector moves the answer", "whole")]
    return pd.concat([*found, tested.checks("whole", whole, tested.evidence)])


def _bystanders(choices: Choices, rows: Rows, seed: int) -> dict[int, Member]:
    """For each row that can have one, another of the table's answers. It is no longer than the
    row's own, so it fits the context."""
    rng, found, known = np.random.default_rng(seed), {}, choices.options
    for row in rows:
        own = [*members_of(choices.answers[row]), *members_of(choices.foils[row])]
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
    choices, examples = replace(tested.choices, signs=None), tested.examples
    is_signed = tested.choices.signs is not None
    applies = ~(is_signed & shares_answer(choices, examples, tested.rows))
    if applies.mean() < 0.5:
        return pd.DataFrame()
    rows = tested.rows[applies]
    shift = tested.edit("shift", rows)
    conditions = {"shifted": shift, "before": tested.baseline(shift, rows)}
    found = intervene(tested.place.model, choices.of_foils(rows), conditions)
    evidence = {"foil": examples.mean_over(found["shifted"] - found["before"], rows)}
    checks = [Check("move toward the foil", "foil")]
    others = _bystanders(choices, rows, examples.seed)
    has_other = np.isin(rows, list(others))
    if tested.place.foils_are_stated and has_other.mean() >= 0.5:
        answers = [others.get(row, ()) for row in range(len(examples.labels))]
        against = replace(choices, answers=answers)
        shifted = {"shifted": at_marks(shift, np.flatnonzero(has_other))}
        _, gains = replace(tested, choices=against).drops(shifted, rows[has_other])
        evidence["foil_over_others"] = examples.mean_over(gains["shifted"], rows[has_other])
        checks.append(Check("move toward the foil more than other answers", "foil_over_others"))
    return tested.checks("use", checks, evidence)


def _parting(examples: PairedExamples, rows: Rows) -> float:
    """How far a shift would take these rows to their sources, if each value had its own code."""
    shifts = fit_subspace(one_hot(examples.labels), examples).shifts(examples, rows)
    own, wanted = examples.labels[rows], examples.labels[examples.sources[rows]]
    return float((shifts[range(len(rows)), wanted] - shifts[range(len(rows)), own]).mean())


def beats_shuffled_order(tested: Candidate) -> pd.DataFrame:
    """Smooth functions in any order tell a few values apart to some degree. So a model that only
    looks each value up would follow their shift too. If the pairs lie far apart in the true order,
    that tells them apart better, and the control is scaled up to match."""
    examples, rng = tested.examples, np.random.default_rng(tested.examples.seed)
    orders = [rng.permutation(examples.labels.max() + 1) for _ in range(_SHUFFLES)]
    shuffles = [replace(examples, labels=order[examples.labels]) for order in orders]
    refitted = [
        replace(tested.fitted_by(partial(fit_subspace, examples=each)), examples=each)
        for each in shuffles
    ]
    clean, drops = tested.drops(dict(enumerate(each.edit("shift") for each in refitted)))
    parting = np.mean([_parting(each, tested.rows) for each in shuffles]).clip(1e-9)
    scale = max(1, _parting(examples, tested.rows) / parting)
    scaled = scale * np.mean(list(drops.values()), axis=0)
    evidence = tested.evidence | {"shuffled_order": effect_of(scaled, clean, examples)}
    return tested.checks("use", [_SHAPE], evidence)


def survives_rival(tested: Candidate, rival: Rival) -> pd.DataFrame:
    """The shift is fitted again among rows that agree in the rival. Few rows disagree, and their
    noise has an effect of its own, so it must also keep half of the plain shift's. And if the shift
    is so large that it does damage, that is left when the rival's part is gone."""
    examples = tested.examples
    comparable = rival.comparable(examples, tested.rows)
    if rival.may_be_label and comparable.mean() < 0.5:
        return pd.DataFrame()
    adjusted = tested.fitted_by(partial(rival.adjusted, examples=examples))
    # Frozen means may lie further apart than this table's, which is no fault of the rival.
    plain = tested.fitted_by(partial(fit_subspace, examples=examples))
    edits = {"adjusted": adjusted.edit("shift"), "half": plain.edit("shift")}
    edits["adjusted_opposite"] = adjusted.edit("opposite")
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
        Check(f"beat the opposite shift apart from {rival.name}", "adjusted", "adjusted_opposite"),
    ]
    disagreeing = max(1, rival.disagreeing(examples)) if comparable.any() else 0
    return tested.checks("rival", checks, evidence).assign(
        column=rival.name, disagreeing=disagreeing
    )


def origin_sites(sites: list[Site]) -> list[Site]:
    """Those that `origin_checks` needs beside the studied ones."""
    return [Site(EMBEDDING), *(Site(at.layer, "attention") for at in sites if at.head is not None)]


def _label_shifts(tested: Candidate, place: Place, site: Site) -> Matrix:
    return place.subspace(site, tested.examples).shifts(tested.examples, tested.rows)


def embedding_shift(tested: Candidate) -> Intervention:
    """Before the first block, at each of the targets' positions."""
    site, places = Site(EMBEDDING), dict.fromkeys(target.place for target in tested.targets)
    return tuple(
        place.here_only(Edit.steer(site, _label_shifts(tested, place, site))) for place in places
    )


def _writers(tested: Candidate) -> list[tuple[Place, Site]]:
    """The sites whose shifts add up to the targets'. A block's output holds those below it. A head
    is not in the unembedding's space, so its layer's attention stands in."""
    found, top = [], max(target.site.layer for target in tested.targets)
    for target in tested.targets:
        site = target.site if target.site.head is None else Site(target.site.layer, "attention")
        if site.part != "block" or site.layer == top:
            found.append((target.place, site))
    return list(dict.fromkeys(found))


def unembedding_of(place: Place, rows: Rows) -> Matrix:
    """For each row, a unit vector. The margin's gradient after the last block is the unembedding,
    with the final norm's gains."""
    last = Site(place.last_block)
    at_answer = replace(place.choices, positions=place.choices.answer_positions)
    gradients = at_answer.gradients(place.model, rows, [last])[last]
    return gradients / np.linalg.norm(gradients, axis=1, keepdims=True).clip(1e-30)


def origin_checks(tested: Candidate) -> pd.DataFrame:
    """How much of the effect is there before the first block, and how much of it goes with the
    unembedding."""
    unit = unembedding_of(tested.place, tested.rows)
    written, without = [], []
    for place, site in _writers(tested):
        shifts = _label_shifts(tested, place, site)
        along = (shifts * unit).sum(axis=1, keepdims=True) * unit
        written.append(place.here_only(Edit.steer(site, shifts)))
        without.append(place.here_only(Edit.steer(site, shifts - along)))
    edits = {"embedding": embedding_shift(tested), "without_unembedding": tuple(without)}
    if tested.is_joint or tested.targets[0].site.head is not None:  # or else it is the shift itself
        edits["written"] = tuple(written)
    checks = [
        Check("it moves the answer from the embedding", "embedding"),
        Check("it does less without the unembedding", "written", "without_unembedding"),
    ]
    evidence = {"written": tested.evidence["shift"]} | tested.effects(edits)
    return tested.checks("origin", checks, evidence)


def direction_checks(tested: Candidate) -> pd.DataFrame:
    """Whether the shift moves the answer as a change of the label should."""
    checks = beats_controls(tested)
    if tested.examples.ordered and moves(checks):
        checks = pd.concat([checks, beats_shuffled_order(tested)])
    if tested.place.supplied and moves(checks):
        checks = pd.concat([checks, earns_its_effect(tested)])
    return pd.concat([checks, moves_toward_foil(tested)]) if moves(checks) else checks


def moves(checks: pd.DataFrame) -> bool:
    return bool(checks.loc[checks["role"] == "use", "passed"].all())


def candidate_checks(tested: Candidate) -> pd.DataFrame:
    """The rivals and the origin matter only for a shift that moves the answer."""
    checks = direction_checks(tested)
    if not moves(checks):
        return checks
    rules = [survives_rival, sides_with_label] if tested.place.supplied else [survives_rival]
    adjusted = [
        rule(tested, at) for at in tested.place.rivals_in(tested.examples) for rule in rules
    ]
    return pd.concat([checks, *adjusted, origin_checks(tested)])


def tests_of_use(shifts: Shifts) -> list[tuple[Candidate, pd.DataFrame]]:
    """A shift in the last block can set the output directly. So that block is tested apart, and
    only if no earlier one moves the answer."""
    found = []
    for read_out in (False, True):
        if site := shifts.best(read_out=read_out):
            tested = shifts.candidate(site, shifts.subspaces[site])
            checks = candidate_checks(tested)
            found.append((tested, checks.assign(read_out=read_out)))
            if moves(checks):
                break
    return found


def use_checks(shifts: Shifts) -> pd.DataFrame:
    return pd.concat([checks for _, checks in tests_of_use(shifts)], ignore_index=True)
