"""Whether a variable is trivial, not decodable, decodable, or decodable and used."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from experiments.method.checks import Check, Evidence, run_check
from experiments.run_folder.files import where
from stats.lookup import LOOKUPS, trivial_by

_RESAMPLES = 2000
COMPETENT = 0.5
LEAST_MARGIN = 0.05
SHUFFLES = 19
_LEAST_LEFT = 0.1

DECODABLE = (
    Check("beats the majority class", "trained", "majority"),
    Check("beats the best lookup", "trained", "lookup"),
    Check("beats shuffled labels", "trained", "shuffled"),
    Check("beats an untrained model", "trained", "untrained"),
)
USED = (
    Check("erasing hurts", "intact", "erased"),
    Check("hurts more than random subspaces", "random", "erased"),
    Check("hurts more than equal variance", "variance_matched", "erased"),
)
BEATS_SHUFFLES = "does better than the same choice under shuffled labels"
RISING = "rising"  # of a probe that a wider grid of penalties might improve
UNTESTED = "use not tested: "
OUTDATED = "these tables are from an earlier revision of the method"
RULE = (
    "Each variable is studied at the positions where the program reads it. Trivial: a lookup from "
    "one or two of the token, the step and the next token predicts it. Decodable: a probe beats "
    "the majority class and shuffled labels. Not decodable: the interval rules out a probe 0.05 "
    "above the majority class. Inconclusive: the data cannot tell. Used: erasing it, apart from "
    "what changes together with it, lowers exact match by more than random erasures of the same "
    "rank or variance do. Layer and rank are chosen on validation sequences, and the result must "
    f"beat all of {SHUFFLES} repeats of that choice under shuffled labels. Every other check needs "
    "p ≤ 0.05 and a 95% interval above zero on other, unseen sequences."
)
_TIES = {"untrained": "also without training", "lookup": "a lookup does as well"}


def near_width(rank: Any, width: Any) -> Any:
    """Erasing this much breaks any model, whichever directions go."""
    return rank >= 0.75 * width


def check_table(checks: Sequence[Check], evidence: Evidence, seed: int) -> pd.DataFrame:
    results = [run_check(check, evidence, resamples=_RESAMPLES, seed=seed) for check in checks]
    return pd.DataFrame(
        {
            "check": result.check.label,
            "measure": result.check.measure,
            "rival": result.check.rival,
            "value": evidence[result.check.measure].estimate,
            **result.columns,
            "passed": result.passed,
        }
        for result in results
    )


def narrowing_needed(chance: pd.Series, least: float = LEAST_MARGIN) -> float:
    """How many times as many units would make an interval exclude either 0 or `least`."""
    reach = (chance["high"] - chance["low"]) / 2
    room = max(chance["margin"], least - chance["margin"])
    return 0 if pd.isna(reach) else (reach / room) ** 2


def why_erasure_fails(checks: pd.DataFrame) -> str | None:
    """Why one variable's erasure checks do not show that it is used."""
    left = checks.set_index("measure")["value"]
    if left["random"] < _LEAST_LEFT * left["intact"]:
        return UNTESTED + "random erasure breaks the model too"
    if len(failed := checks.loc[~checks["passed"], "check"]):
        return f"use is not shown: it fails the check “{failed.iloc[0]}”"
    if BEATS_SHUFFLES not in set(checks["check"]):
        return f"{UNTESTED}{OUTDATED}, so run rasp-erase again"
    return None


def _why_not_used(checks: pd.DataFrame | None, exact_match: float) -> str | None:
    if exact_match < COMPETENT:
        return UNTESTED + "the model cannot do the task"
    if checks is None or checks.empty:
        return UNTESTED + ("run rasp-erase" if checks is None else "nothing to erase")
    return why_erasure_fails(checks)


def _unread(checks: pd.DataFrame) -> tuple[str, str] | None:
    """The verdict and its reason, if a probe does not beat chance. `checks` are by rival."""
    chance = checks.loc["majority"]
    if chance["passed"] and checks.loc["shuffled", "passed"]:
        return None
    least = min(LEAST_MARGIN, (1 - chance["baseline"]) / 2)  # a rare flag leaves less room
    if chance["high"] < least:
        return "not decodable", ""
    times = max(2, math.ceil(narrowing_needed(chance, least)))
    return "inconclusive", f"about {times} times as many test sequences would tell"


def _verdict(
    probes: pd.DataFrame, checks: pd.DataFrame, erased: pd.DataFrame | None, exact_match: float
) -> tuple[str, str]:
    accuracy = probes.groupby("condition", sort=False)["accuracy"].first()
    if source := trivial_by(accuracy.filter(["majority", *LOOKUPS]).to_dict()):
        reason = "constant" if source == "majority" else f"follows from the {source}"
        return "trivial", reason.replace("_", " ")
    by_rival = checks.set_index("rival")
    if unread := _unread(by_rival):
        return unread
    notes = [note for rival, note in _TIES.items() if not by_rival["passed"].get(rival, True)]
    if unused := _why_not_used(erased, exact_match):
        return "decodable", "; ".join([unused, *notes])
    assert erased is not None
    tied = erased["inseparable_from"].iloc[0]
    if pd.notna(tied) and tied:
        notes.append(f"it never disagrees with {tied}, which may be what is used")
    return "decodable and used", "; ".join(notes)


def judge_variables(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of one model, from its probes and any erasures. `exact_match` is
    over the training lengths."""
    nothing_to_erase = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
    erasure_checks, rows = tables.get("erasure_checks", nothing_to_erase), []
    for name, probes in tables["probes"].groupby("variable", sort=False):
        checks = where(tables["probe_checks"], variable=name)
        erased = None if erasure_checks is None else where(erasure_checks, variable=name)
        rows.append((name, *_verdict(probes, checks, erased, exact_match)))
    return pd.DataFrame(rows, columns=["variable", "verdict", "reason"])
