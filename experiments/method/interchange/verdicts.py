"""How far a model's response to swaps of a variable is the program's."""

from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from experiments.method.checks import FEWEST_UNITS, Check, Evidence, check_table
from experiments.method.verdicts import (
    CANNOT_DO_TASK,
    CONFOUNDED,
    INCONCLUSIVE,
    NOT_TESTED,
    ONLY_OUTPUT,
    READ_OUT,
    UNABLE,
    Verdict,
    judge,
)
from experiments.run_folder.files import where

COMPETENT = 0.5  # the share of right answers below which a model cannot do the task
AGREES = 0.9

FOLLOWS, ACTS_AS, IN_PART = "follows the program", "acts as the variable", "follows in part"
FOLLOWING = (FOLLOWS, ACTS_AS, IN_PART)
NOT_FOLLOWING = "does not follow"
NO_CHANGE, TOO_FEW_CHANGES = "no pair can change the output", "too few pairs change the output"

WRONG_SOURCE = {
    "learned": "wrong_source",
    "means": "means_wrong_source",
    "shift": "shift_wrong_source",
}
"""The conditions that a verdict may rest on, and the control of each for mere damage."""
CONTROLS = ("random", "untrained", "wrong_source")
_HALFWAY = Check("covers half the way from the best control", "best", "halfway", 0)
_FROM_LABELS = Check("so does the subspace fitted from the labels", "means", "halfway", 0)
_READABLE = Check("the variable can be read from the subspace", "readable", "halfway_readable", 0)
_KEEPS = Check("keeps most answers that should stay", "kept", "wanted_kept", 0)
_LABELS_KEEP = Check("so does the one fitted from the labels", "means_kept", "wanted_means_kept", 0)
EXCEPTIONS = {"exceptions": "into", "exceptional_sources": "from"}
"""The measures of swaps into and from the rows whose value is unusual for their answer."""
_CHECKS = (
    Check("beats random subspaces", "best", "random"),
    Check("beats the search on an untrained model", "best", "untrained"),
    Check("beats a wrong source", "best", "wrong_source"),
    _HALFWAY,
    _FROM_LABELS,
    _READABLE,
    _KEEPS,
    _LABELS_KEEP,
    *(Check(f"works {way} exceptions", at, f"wanted_{at}", 0) for at, way in EXCEPTIONS.items()),
)
_ONLY_LEARNED = Verdict(
    INCONCLUSIVE, "only_learned", "only a learned subspace works, and one can be found by illusion"
)
NOT_HELD = Verdict(NOT_FOLLOWING, "not_held", "the subspace that works does not hold the variable")

Doubt = Callable[[pd.Series], str | None]
"""From the chosen swap's scores to why the model may still not follow the whole program."""


def run_checks(evidence: Evidence, seed: int) -> pd.DataFrame:
    """Those that a study has the evidence for. Exceptions are few by their nature, and a correlate
    fails on nearly all of them, so there the estimate is enough to pass."""
    checks = check_table(_CHECKS, evidence, seed)
    is_estimate = checks["measure"].isin(EXCEPTIONS)
    are_few = checks["measure"].map(lambda name: len(evidence[name].values) < FEWEST_UNITS)
    checks.loc[is_estimate & are_few, ["low", "high"]] = np.nan
    return checks.assign(passed=checks["passed"] | (is_estimate & (checks["margin"] > 0)))


def _rows(checks: pd.DataFrame, check: Check) -> pd.DataFrame:
    return where(checks, measure=check.measure, rival=check.rival)


def _passed(checks: pd.DataFrame, check: Check) -> bool:
    return bool(_rows(checks, check)["passed"].any())


def covers_half(checks: pd.DataFrame) -> bool:
    return not checks.empty and bool(where(checks, measure="best")["passed"].all())


def _objections(checks: pd.DataFrame) -> Iterator[Verdict | None]:
    yield judge(
        where(checks, measure="best"),
        Verdict(INCONCLUSIVE, "too_few", "more pairs would tell whether it covers half the way"),
        Verdict(
            NOT_FOLLOWING, "below_half", "it covers less than half the way from the best control"
        ),
        refuting=_rows(checks, _HALFWAY),
    ) or judge(
        _rows(checks, _FROM_LABELS),
        _ONLY_LEARNED,
        NOT_HELD,
        refuting=_rows(checks, _READABLE),
    )
    for measure, way in EXCEPTIONS.items():
        if len(exceptions := where(checks, measure=measure)):
            share = exceptions["value"].item()
            found = f"{share:.0%} of swaps work {way} rows whose value is unusual for their answer"
            yield judge(
                exceptions,
                Verdict(CONFOUNDED, "confounded", f"{found}: add such rows"),
                Verdict(NOT_FOLLOWING, "correlate", f"{found}, as with a mere correlate"),
            )
    if len(kept := _rows(checks, _KEEPS)):
        found = f"it keeps {kept['value'].item():.0%} of the answers that are most at risk"
        yield judge(
            kept,
            Verdict(INCONCLUSIVE, "too_few", f"{found}, and more pairs would tell if that is most"),
            Verdict(NOT_FOLLOWING, "entangled", f"{found}, so it takes something else along"),
        ) or judge(_rows(checks, _LABELS_KEEP), _ONLY_LEARNED)


def _before_the_last_block(checks: pd.DataFrame, doubt: Doubt) -> Verdict:
    controls = checks.loc[checks["rival"].isin(CONTROLS), "baseline"]
    if controls.max() >= AGREES and not covers_half(checks):
        why = "a control scores so well that no swap could stand out"
        return Verdict(INCONCLUSIVE, "strong_control", why)
    if objections := list(filter(None, _objections(checks))):
        return next((at for at in objections if at.word == NOT_FOLLOWING), objections[0])
    scores = checks.iloc[0]
    if min(scores["value"], scores["kept"]) < AGREES:
        return Verdict(IN_PART, "imperfect", f"below {AGREES:.0%}")
    if not _passed(checks, _READABLE):
        why = "the variable is not shown to be readable from the subspace"
        return Verdict(IN_PART, "unread", why)
    if reason := doubt(scores):
        return Verdict(ACTS_AS, "not_the_program", reason)
    return Verdict(FOLLOWS, "follows")


def _probe_swap_works(swaps: pd.DataFrame) -> bool:
    """At any layer but the last. That choice is made on the test pairs, so it earns nothing."""
    rows = where(swaps, condition="probe", read_out=False)
    return bool((rows[["accuracy", "kept"]].min(axis=1) >= AGREES).any())


def judge_swaps(
    obstacle: str, checks: pd.DataFrame, swaps: pd.DataFrame, doubt: Doubt, *, is_able: bool
) -> Verdict:
    """`obstacle` is what stood in the way of drawing pairs, if anything."""
    if obstacle == ONLY_OUTPUT:
        return Verdict(ONLY_OUTPUT, "only_output", "a swap says nothing of the steps before it")
    if obstacle:
        return Verdict(NOT_TESTED, "no_pairs", obstacle)
    if not is_able:
        return Verdict(NOT_TESTED, UNABLE.cause, CANNOT_DO_TASK)
    earlier, last = where(checks, read_out=False), where(checks, read_out=True)
    if earlier.empty:
        return Verdict(READ_OUT, "last_block_only", "only the last block was searched")
    if not covers_half(earlier) and (_passed(earlier, _FROM_LABELS) or _probe_swap_works(swaps)):
        why = "a subspace from the labels works, but the chosen one does not stand out"
        return Verdict(INCONCLUSIVE, "weak_choice", why)
    if covers_half(last) and not covers_half(earlier):
        why = "it works only after the last block, where a swap can set the output"
        return Verdict(READ_OUT, "read_out", why)
    return _before_the_last_block(earlier, doubt)
