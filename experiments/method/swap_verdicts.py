"""How far a model's response to swaps of a variable is the program's."""

import pandas as pd

from experiments.method.checks import Check
from experiments.method.verdicts import COMPETENT, UNABLE
from experiments.method.vocabulary import INCONCLUSIVE, NOT_TESTED, READ_OUT
from experiments.run_folder.files import where

_FOLLOWS = 0.9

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
ONLY_OUTPUT = "only the output"
FOLLOWING = ("follows the program", "acts as the variable", "follows in part")
SWAP_RULE = (
    "Validation pairs choose between a learned subspace and the one fitted from the labels. A swap "
    "follows in part if, before the last block, both the chosen one and the one from the labels "
    "cover half the way from the best control to full agreement with the program. "
    "The subspace acts as the variable if the variable can be read from it, 90% of the tokens that "
    "should change do so, and 90% of the others stay. The model follows the program if that also "
    "holds for swaps at one position, and it agrees with the program on 90% of corrupted sequences."
)

Verdict = tuple[str, str]


def _passed(checks: pd.DataFrame, check: Check) -> bool:
    return bool(where(checks, check=check.label)["passed"].any())


def _ruled_out(checks: pd.DataFrame, check: Check) -> bool:
    return bool((where(checks, check=check.label)["high"] < 0).any())


def _covers_half(checks: pd.DataFrame) -> bool:
    return not checks.empty and bool(where(checks, measure="best")["passed"].all())


def _why_not_the_program(scores: pd.Series, corruptions: pd.DataFrame | None) -> str | None:
    if corruptions is None:
        return "the program could not be run on corrupted sequences"
    worst = corruptions.loc[corruptions["agreement"].idxmin()]
    if worst["agreement"] < _FOLLOWS:
        return (
            f"after a wrong {worst['corrupted']} token, the model agrees with the program on "
            f"{worst['agreement']:.0%} of sequences"
        )
    if pd.isna(scores["single_accuracy"]):
        return "no swap at one position changes the output"
    if min(scores["single_accuracy"], scores["single_kept"]) < _FOLLOWS:
        return f"below {_FOLLOWS:.0%} for swaps at one position"
    return None


def _before_the_last_block(checks: pd.DataFrame, corruptions: pd.DataFrame | None) -> Verdict:
    controls = checks.loc[checks["rival"].isin(CONTROLS), "baseline"]
    if controls.max() >= _FOLLOWS and not _covers_half(checks):
        return INCONCLUSIVE, "a control scores so well that no swap could stand out"
    if _ruled_out(checks, _HALFWAY):
        return "does not follow", "it covers less than half the way from the best control"
    if not _covers_half(checks):
        return INCONCLUSIVE, "more pairs would tell whether it covers half the way"
    if not _passed(checks, _FROM_LABELS):
        if _ruled_out(checks, _READABLE):
            return "does not follow", "the subspace that works does not hold the variable"
        return INCONCLUSIVE, "only a learned subspace works, and one can be found by illusion"
    scores = checks.iloc[0]
    if min(scores["value"], scores["kept"]) < _FOLLOWS:
        return "follows in part", f"below {_FOLLOWS:.0%}"
    if not _passed(checks, _READABLE):
        return "follows in part", "the variable is not shown to be readable from the subspace"
    if reason := _why_not_the_program(scores, corruptions):
        return "acts as the variable", reason
    return "follows the program", ""


def _probe_swap_works(swaps: pd.DataFrame) -> bool:
    """At any layer but the last. That choice is made on the test pairs, so it earns nothing."""
    rows = where(swaps, condition="probe", read_out=False)
    return bool((rows[["accuracy", "kept"]].min(axis=1) >= _FOLLOWS).any())


def _verdict(
    note: str,
    checks: pd.DataFrame,
    swaps: pd.DataFrame,
    corruptions: pd.DataFrame | None,
    exact_match: float,
) -> Verdict:
    if note == ONLY_OUTPUT:
        return note, "a swap says nothing of the steps before it"
    if note or exact_match < COMPETENT:
        return NOT_TESTED, note or UNABLE
    earlier, last = where(checks, read_out=False), where(checks, read_out=True)
    if earlier.empty:
        return READ_OUT, "only the last block was searched"
    if not _covers_half(earlier) and (_passed(earlier, _FROM_LABELS) or _probe_swap_works(swaps)):
        return (
            INCONCLUSIVE,
            "a subspace from the labels works, but the chosen one does not stand out",
        )
    if _covers_half(last) and not _covers_half(earlier):
        return READ_OUT, "it works only after the last block, where a swap can set the output"
    return _before_the_last_block(earlier, corruptions)


def interchange_verdicts(tables: dict[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of `interchange_pairs`."""
    pairs, corruptions = tables["interchange_pairs"], tables.get("corruptions")
    checks, swaps = (
        tables.get(name, pd.DataFrame(columns=["variable"]))
        for name in ("interchange_checks", "interchange")
    )
    notes, rows = pairs["note"].astype(object).fillna(""), []
    for name, note in zip(pairs["variable"], notes, strict=True):
        found = where(checks, variable=name), where(swaps, variable=name)
        rows.append((name, *_verdict(note, *found, corruptions, exact_match)))
    return pd.DataFrame(rows, columns=["variable", "interchange", "interchange_reason"])
