"""The verdict on each of a program's variables, from its probes and its erasures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from experiments.method.checks import Check, Evidence, run_check
from experiments.method.vocabulary import (
    CONFOUNDED,
    DECODABLE,
    INCONCLUSIVE,
    NOT_DECODABLE,
    READ_OUT,
    RULES,
    TRIVIAL,
    USED,
)
from experiments.run_folder.files import where
from stats.lookup import LOOKUPS, trivial_by

_RESAMPLES = 2000
COMPETENT = 0.5
LEAST_MARGIN = 0.05
SHUFFLES = 19
_LEAST_LEFT = 0.1

ERASURE_CHECKS = (
    Check("erasing hurts", "intact", "erased"),
    Check("hurts more than random subspaces", "random", "erased"),
    Check("hurts more than equal variance", "variance_matched", "erased"),
)
BEATS_SHUFFLES = "does better than the same choice under shuffled labels"
RISING = "rising"  # of a probe that a wider grid of penalties might improve
UNTESTED = "use not tested: "
UNABLE = "the model cannot do the task"
RULE = (
    "Each variable is studied at the positions where the program reads it. Trivial: a lookup from "
    "one or two of the token, the step and the next token predicts it. Decodable: a probe beats "
    "the majority class and shuffled labels. Not decodable: the interval rules out a probe 0.05 "
    "above the majority class. Inconclusive: the data cannot tell. Used: erasing it, apart from "
    "what changes together with it and before the last block, lowers exact match by more than "
    "random erasures of the same rank or variance do. Read-out only: that holds only after the "
    "last block. Confounded: it holds, but another variable all but determines this one. Layer and "
    f"rank are chosen on validation sequences, and the result must beat all of {SHUFFLES} repeats "
    "of that choice under shuffled labels. Every other check needs p ≤ 0.05 and a 95% interval "
    "above zero on other, unseen sequences."
)
_TIES = {"untrained": "also without training", "lookup": "a lookup does as well"}


def least_lead(majority: float) -> float:
    """The smallest gain over the majority class that would matter. A rare flag leaves less room."""
    return min(LEAST_MARGIN, (1 - majority) / 2)


def reading_checks(majority: float) -> list[Check]:
    rivals = {
        "majority": "the majority class",
        "lookup": "the best lookup",
        "shuffled": "shuffled labels",
        "untrained": "an untrained model",
    }
    least = least_lead(majority)
    return [Check(f"beats {words}", "trained", rival, least) for rival, words in rivals.items()]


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
        return UNTESTED + "the variable is trivial"
    return None


def deciding_erasures(checks: pd.DataFrame) -> pd.DataFrame:
    """The checks before the last block, or for a variable that has none, those after it."""
    if "read_out" not in checks:
        return checks
    keys = [checks[key] for key in ("task", "seed", "variable") if key in checks]
    read_out = checks["read_out"].eq(True)
    return checks[read_out == read_out.groupby(keys).transform("min")]


def _use(checks: pd.DataFrame | None, exact_match: float) -> tuple[str, str]:
    """The verdict on a variable that can be read, and its reason."""
    if exact_match < COMPETENT:
        return DECODABLE, UNTESTED + UNABLE
    if checks is None or checks.empty:
        return DECODABLE, UNTESTED + ("run rasp-erase" if checks is None else "nothing to erase")
    last = where(checks, read_out=True)
    if len(last) and not why_erasure_fails(last):
        return READ_OUT, "erasing it is shown to work only after the last block, at the output"
    if failure := why_erasure_fails(deciding_erasures(checks)):
        return DECODABLE, failure
    tied = checks["inseparable_from"].iloc[0]
    if pd.notna(tied) and tied:
        return CONFOUNDED, (
            f"erasing it hurts, but it follows from {tied}, which may be what is used: sequences "
            "in which they disagree would tell"
        )
    return USED, ""


def _unread(checks: pd.DataFrame) -> tuple[str, str] | None:
    """The verdict and its reason, if a probe does not beat chance. `checks` are by rival."""
    chance = checks.loc["majority"]
    if chance["passed"] and checks.loc["shuffled", "passed"]:
        return None
    least = least_lead(chance["baseline"])
    if chance["high"] < least:
        return NOT_DECODABLE, ""
    times = max(2, math.ceil(narrowing_needed(chance, least)))
    return INCONCLUSIVE, f"about {times} times as many test sequences would tell"


def _verdict(
    probes: pd.DataFrame, checks: pd.DataFrame, erased: pd.DataFrame | None, exact_match: float
) -> tuple[str, str]:
    accuracy = probes.groupby("condition", sort=False)["accuracy"].first()
    if source := trivial_by(accuracy.filter(["majority", *LOOKUPS]).to_dict()):
        reason = "constant" if source == "majority" else f"follows from the {source}"
        return TRIVIAL, reason.replace("_", " ")
    by_rival = checks.set_index("rival")
    if unread := _unread(by_rival):
        fits = probes.reindex(columns=["condition", "converged", "grid_edge"])
        fits = fits[fits["condition"] == "trained"]
        is_unsettled = fits["converged"].eq(False) | fits["grid_edge"].eq(RISING)
        if unread[0] == NOT_DECODABLE and is_unsettled.any():
            return INCONCLUSIVE, "a probe was still improving when its fit ended"
        return unread
    notes = [note for rival, note in _TIES.items() if not by_rival["passed"].get(rival, True)]
    verdict, reason = _use(erased, exact_match)
    return verdict, "; ".join(filter(None, [reason, *notes]))


def judge_variables(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """One row for each variable of one model, from its probes and any erasures. `exact_match` is
    over the training lengths."""
    nothing_to_erase = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
    erasure_checks, rows = tables.get("erasure_checks", nothing_to_erase), []
    for name, probes in tables["probes"].groupby("variable", sort=False):
        checks = where(tables["probe_checks"], variable=name)
        erased = None if erasure_checks is None else where(erasure_checks, variable=name)
        rows.append((name, *_verdict(probes, checks, erased, exact_match)))
    return pd.DataFrame(rows, columns=["variable", "verdict", "reason"]).assign(rules=RULES)
