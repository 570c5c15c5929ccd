"""Whether a variable is trivial, not decodable, decodable, or decodable and used."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from experiments.method.checks import Check, Evidence, run_check
from experiments.run_folder.files import where
from stats.lookup import trivial_by

_RESAMPLES = 2000
COMPETENT = 0.5
_FOLLOWS = 0.9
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
FOLLOWED = (
    Check("beats random subspaces", "learned", "random"),
    Check("beats the search on an untrained model", "learned", "untrained"),
    Check("beats a wrong source", "learned", "wrong_source"),
)
ONLY_OUTPUT = "only the output"
RULE = (
    "Trivial: a lookup from the token, the output step or the next token predicts it. Decodable: "
    "a probe beats the majority class, the best lookup, shuffled labels and an untrained model. "
    "Used: erasing it lowers exact match, by more than random subspaces of the same rank do on "
    "average, and by more than those that also remove as much variance. Layer, method and rank "
    "are chosen on validation sequences. Each check needs p ≤ 0.05 and a 95% interval above zero "
    "on other, unseen sequences. Interchange: swapping a learned subspace gives the program's "
    "counterfactual output more often than random subspaces, the same search on an untrained "
    "model, and a wrong source do. The model follows the program if at least 90% of the tokens "
    "that should change do so, and 90% of the others stay."
)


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


def _first_failure(checks: pd.DataFrame) -> str | None:
    failed = checks.loc[~checks["passed"], "check"]
    return f"fails: {failed.iloc[0]}" if len(failed) else None


def why_erasure_fails(checks: pd.DataFrame) -> str | None:
    """Why one variable's erasure checks do not show that it is used."""
    left = checks.set_index("measure")["value"]
    if left["random"] < _LEAST_LEFT * left["intact"]:
        return "use not tested: random erasure breaks the model too"
    return _first_failure(checks)


def _why_not_used(checks: pd.DataFrame | None, exact_match: float) -> str | None:
    if exact_match < COMPETENT:
        return "use not tested: the model cannot do the task"
    if checks is None or checks.empty:
        return "use not tested: " + ("run rasp-erase" if checks is None else "nothing to erase")
    return why_erasure_fails(checks)


def verdict_table(
    probes: pd.DataFrame,
    probe_checks: pd.DataFrame,
    erasure_checks: pd.DataFrame | None,
    exact_match: float,
) -> pd.DataFrame:
    """One row for each variable of one model. `exact_match` is over the training lengths."""
    rows = []
    for name, probed in probes.groupby("variable", sort=False):
        accuracy = probed.groupby("condition", sort=False)["accuracy"].first()
        source = trivial_by(accuracy.drop(["trained", "untrained", "shuffled"]).to_dict())
        unread = _first_failure(where(probe_checks, variable=name))
        erased = None if erasure_checks is None else where(erasure_checks, variable=name)
        unused = _why_not_used(erased, exact_match)
        if source:
            reason = "constant" if source == "majority" else f"follows from the {source}"
            verdict, reason = "trivial", reason.replace("_", " ")
        elif unread:
            verdict, reason = "not decodable", unread
        else:
            verdict, reason = "decodable" if unused else "decodable and used", unused or ""
        rows.append({"variable": name, "verdict": verdict, "reason": reason})
    return pd.DataFrame(rows)


def _interchange_verdict(note: str, checks: pd.DataFrame, exact_match: float) -> tuple[str, str]:
    if note == ONLY_OUTPUT:
        return note, "a swap says nothing of the steps before it"
    if note or exact_match < COMPETENT:
        return "not tested", note or "the model cannot do the task"
    if failure := _first_failure(checks):
        return "does not follow", failure
    accuracy, kept = checks[["value", "kept"]].iloc[0]
    if accuracy < _FOLLOWS or kept < _FOLLOWS:
        return "follows in part", f"below {_FOLLOWS:.0%}"
    return "follows the program", ""


def interchange_verdicts(
    pairs: pd.DataFrame, checks: pd.DataFrame | None, exact_match: float
) -> pd.DataFrame:
    """One row for each variable. `checks` is None when no variable had pairs to score."""
    checks = pd.DataFrame(columns=["variable"]) if checks is None else checks
    rows = [
        (name, *_interchange_verdict(note, where(checks, variable=name), exact_match))
        for name, note in zip(
            pairs["variable"], pairs["note"].astype(object).fillna(""), strict=True
        )
    ]
    return pd.DataFrame(rows, columns=["variable", "interchange", "interchange_reason"])


def judge_variables(tables: Mapping[str, pd.DataFrame], exact_match: float) -> pd.DataFrame:
    """The table `verdicts`, from the tables of whichever steps have run after the probes."""
    nothing_to_erase = tables["probe_checks"].iloc[:0] if "erasure" in tables else None
    erasure_checks = tables.get("erasure_checks", nothing_to_erase)
    verdicts = verdict_table(tables["probes"], tables["probe_checks"], erasure_checks, exact_match)
    if "interchange_pairs" not in tables:
        return verdicts
    pairs, checks = tables["interchange_pairs"], tables.get("interchange_checks")
    return verdicts.merge(interchange_verdicts(pairs, checks, exact_match))
