"""How far a model's response to swaps of a variable is the program's."""

from collections.abc import Mapping

import pandas as pd

from experiments.method.checks import Check
from experiments.method.together import NOT_NEEDED, TOGETHER, sites_in_words
from experiments.method.verdicts import (
    CANNOT_DO_TASK,
    INCONCLUSIVE,
    NOT_DECODABLE,
    NOT_TESTED,
    ONLY_OUTPUT,
    READ_OUT,
    UNABLE,
    Verdict,
    judge,
    not_shown,
)
from experiments.rasp.method.verdicts import COMPETENT, judge_variables
from experiments.run_folder.files import where

_AGREES = 0.9

WRONG_SOURCE = {"learned": "wrong_source", "means": "means_wrong_source"}
"""The conditions that a verdict may rest on, and the control of each for mere damage."""
CONTROLS = ("random", "untrained", "wrong_source")
_HALFWAY = Check("covers half the way from the best control", "best", "halfway", 0)
_FROM_LABELS = Check("so does the subspace fitted from the labels", "means", "halfway", 0)
_READABLE = Check("the variable can be read from the subspace", "readable", "halfway_readable", 0)
CHECKS = (
    Check("beats random subspaces", "best", "random"),
    Check("beats the search on an untrained model", "best", "untrained"),
    Check("beats a wrong source", "best", "wrong_source"),
    _HALFWAY,
    _FROM_LABELS,
    _READABLE,
)
FOLLOWS, ACTS_AS, IN_PART = "follows the program", "acts as the variable", "follows in part"
FOLLOWING = (FOLLOWS, ACTS_AS, IN_PART)
NOT_FOLLOWING = "does not follow"
_AT_ODDS = not_shown("no erasure hurts, although a swap works")
SWAP_RULE = (
    "Validation pairs choose between a learned subspace and the one fitted from the labels. A swap "
    "follows in part if, before the last block, both the chosen one and the one from the labels "
    "cover half the way from the best control to full agreement with the program, or if the "
    "one from the labels does when it is swapped in a span of layers together. "
    "The subspace acts as the variable if the variable can be read from it, 90% of the tokens that "
    "should change do so, and 90% of the others stay. The model follows the program if that also "
    "holds for swaps at one position, and it agrees with the program on 90% of corrupted sequences."
)


def _rows(checks: pd.DataFrame, check: Check) -> pd.DataFrame:
    return where(checks, measure=check.measure, rival=check.rival)


def _passed(checks: pd.DataFrame, check: Check) -> bool:
    return bool(_rows(checks, check)["passed"].any())


def _covers_half(checks: pd.DataFrame) -> bool:
    return not checks.empty and bool(where(checks, measure="best")["passed"].all())


def _why_not_the_program(scores: pd.Series, corruptions: pd.DataFrame | None) -> str | None:
    if corruptions is None:
        return "the program could not be run on corrupted sequences"
    worst = corruptions.loc[corruptions["agreement"].idxmin()]
    if worst["agreement"] < _AGREES:
        return (
            f"after a wrong {worst['corrupted']} token, the model agrees with the program on "
            f"{worst['agreement']:.0%} of sequences"
        )
    if pd.isna(scores["single_accuracy"]):
        return "no swap at one position changes the output"
    if min(scores["single_accuracy"], scores["single_kept"]) < _AGREES:
        return f"below {_AGREES:.0%} for swaps at one position"
    return None


def _before_the_last_block(checks: pd.DataFrame, corruptions: pd.DataFrame | None) -> Verdict:
    controls = checks.loc[checks["rival"].isin(CONTROLS), "baseline"]
    if controls.max() >= _AGREES and not _covers_half(checks):
        why = "a control scores so well that no swap could stand out"
        return Verdict(INCONCLUSIVE, "strong_control", why)
    if verdict := judge(
        where(checks, measure="best"),
        Verdict(INCONCLUSIVE, "too_few", "more pairs would tell whether it covers half the way"),
        Verdict(
            NOT_FOLLOWING, "below_half", "it covers less than half the way from the best control"
        ),
        refuting=_rows(checks, _HALFWAY),
    ) or judge(
        _rows(checks, _FROM_LABELS),
        Verdict(
            INCONCLUSIVE,
            "only_learned",
            "only a learned subspace works, and one can be found by illusion",
        ),
        Verdict(NOT_FOLLOWING, "not_held", "the subspace that works does not hold the variable"),
        refuting=_rows(checks, _READABLE),
    ):
        return verdict
    scores = checks.iloc[0]
    if min(scores["value"], scores["kept"]) < _AGREES:
        return Verdict(IN_PART, "imperfect", f"below {_AGREES:.0%}")
    if not _passed(checks, _READABLE):
        why = "the variable is not shown to be readable from the subspace"
        return Verdict(IN_PART, "unread", why)
    if reason := _why_not_the_program(scores, corruptions):
        return Verdict(ACTS_AS, "not_the_program", reason)
    return Verdict(FOLLOWS, "follows")


def _probe_swap_works(swaps: pd.DataFrame) -> bool:
    """At any layer but the last. That choice is made on the test pairs, so it earns nothing."""
    rows = where(swaps, condition="probe", read_out=False)
    return bool((rows[["accuracy", "kept"]].min(axis=1) >= _AGREES).any())


def _verdict(
    note: str,
    checks: pd.DataFrame,
    swaps: pd.DataFrame,
    corruptions: pd.DataFrame | None,
    exact_match: float,
) -> Verdict:
    if note == ONLY_OUTPUT:
        return Verdict(ONLY_OUTPUT, "only_output", "a swap says nothing of the steps before it")
    if note:
        return Verdict(NOT_TESTED, "no_pairs", note)
    if exact_match < COMPETENT:
        return Verdict(NOT_TESTED, UNABLE.cause, CANNOT_DO_TASK)
    earlier, last = where(checks, read_out=False), where(checks, read_out=True)
    if earlier.empty:
        return Verdict(READ_OUT, "last_block_only", "only the last block was searched")
    if not _covers_half(earlier) and (_passed(earlier, _FROM_LABELS) or _probe_swap_works(swaps)):
        why = "a subspace from the labels works, but the chosen one does not stand out"
        return Verdict(INCONCLUSIVE, "weak_choice", why)
    if _covers_half(last) and not _covers_half(earlier):
        why = "it works only after the last block, where a swap can set the output"
        return Verdict(READ_OUT, "read_out", why)
    return _before_the_last_block(earlier, corruptions)


def _with_span(verdict: Verdict, checks: pd.DataFrame) -> Verdict:
    """A swap in a span of layers decides where none in a single layer does."""
    is_open = (
        verdict.word in (NOT_FOLLOWING, INCONCLUSIVE, READ_OUT) and verdict.cause != "not_held"
    )
    if not (is_open and _covers_half(checks)):
        return verdict
    layers = sites_in_words(checks["sites"].iloc[0])
    return Verdict(IN_PART, TOGETHER, f"it is shown by a swap in {layers} together")


def interchange_verdicts(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of `interchange_pairs`."""
    pairs, corruptions = tables["interchange_pairs"], tables.get("corruptions")
    checks, swaps, spans = (
        tables.get(name, pd.DataFrame(columns=["variable"]))
        for name in ("interchange_checks", "interchange", "span_checks")
    )
    notes, rows = pairs["note"].astype(object).fillna(""), []
    for name, note in zip(pairs["variable"], notes, strict=True):
        found = where(checks, variable=name), where(swaps, variable=name)
        verdict = _verdict(note, *found, corruptions, exact_match)
        word, cause, reason = _with_span(verdict, where(spans, variable=name))
        rows.append((name, word, reason, cause))
    columns = ["variable", "interchange", "interchange_reason", "interchange_cause"]
    return pd.DataFrame(rows, columns=columns)


def judge_study(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """All the verdicts on each variable. Those on swaps need either swaps or an unable model."""
    verdicts = judge_variables(tables, exact_match)
    if "interchange_pairs" not in tables and exact_match >= COMPETENT:
        return verdicts
    unswapped = {"interchange_pairs": verdicts[["variable"]].assign(note="")}
    tables = unswapped | dict(tables)
    if "span_checks" in tables:  # the means of what cannot be read are noise, which may carry much
        unread = verdicts["variable"][verdicts["verdict"].isin([NOT_DECODABLE, INCONCLUSIVE])]
        tables["span_checks"] = tables["span_checks"][
            ~tables["span_checks"]["variable"].isin(unread)
        ]
    both = verdicts.merge(interchange_verdicts(tables, exact_match))
    is_at_odds = (both["cause"] == NOT_NEEDED) & both["interchange"].isin(FOLLOWING)
    both.loc[is_at_odds, ["cause", "reason"]] = _AT_ODDS.cause, _AT_ODDS.reason
    return both
