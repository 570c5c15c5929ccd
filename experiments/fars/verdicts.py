"""The tables of verdicts: on each claim, on each form, and the checks behind them."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from experiments.fars.claims import BEST_LAYER, Claim, claims_by_form, claims_on
from experiments.fars.geometry.spelling import confounds
from experiments.fars.published import published
from experiments.fars.settings import Settings
from experiments.method.checks import (
    FEWEST_UNITS,
    Check,
    Evidence,
    check_table,
    unit_interval,
)
from experiments.method.findings import Findings
from experiments.method.verdicts import (
    CONFOUNDED,
    INCONCLUSIVE,
    NOT_SUPPORTED,
    NOT_TESTED,
    SUPPORTED,
    Verdict,
    judge,
)

RULE = (
    "A claim is supported when every one of its checks has a one-sided p of at most 0.05, and a "
    "margin that is large enough to matter and whose 95% interval lies above zero. It is not "
    "supported when a check's whole interval lies below the smallest margin that would matter. "
    "Otherwise it is inconclusive. The error rate is 5% a claim."
)
_CONFOUNDED = Verdict(CONFOUNDED, "spelling")
_CHECK_COLUMNS = [
    "claim",
    "against",
    "baseline",
    "margin",
    "low",
    "high",
    "p",
    "smallest",
    "passed",
]
_SPELLING = {True: "beats chance", False: "at chance", None: "not scored"}

Row = dict[str, Any]


def _is_untrained(check: Check) -> bool:
    return str(check.rival).startswith("untrained/")


def _is_testable(claim: Claim, evidence: Evidence, confounded: bool | None) -> bool:
    """An untrained model sees only spelling, so it may be missing where spelling was scored."""
    absent = [check for check in claim.checks if not check.can_run(evidence)]
    is_excused = confounded is not None and all(map(_is_untrained, absent))
    return claim.measure in evidence and (not absent or is_excused)


def _verdict(claim: Claim, checks: pd.DataFrame, evidence: Evidence, settings: Settings) -> Verdict:
    """A mean over layers dilutes an effect that only a few have. So a claim is denied only if its
    best layer denies it too. That layer is picked by its result, and can support nothing."""
    at_best = dict(evidence) | {
        name.removeprefix(BEST_LAYER): measure
        for name, measure in evidence.items()
        if name.startswith(BEST_LAYER)
    }
    present = [check for check in claim.checks if check.can_run(evidence)]
    denying = list(compress(present, checks["high"] < checks["smallest"]))
    return judge(
        checks,
        Verdict(INCONCLUSIVE, "not_shown"),
        Verdict(NOT_SUPPORTED, "refuted"),
        refuting=check_table(denying, at_best, settings.seed, settings.resamples),
    ) or Verdict(SUPPORTED, "supported")


def _test(
    claim: Claim, evidence: Evidence, settings: Settings, confounded: bool | None
) -> tuple[Row, Sequence[Row]]:
    """The claim's controlled value and verdict, and a row for each check."""
    row: Row = dict.fromkeys(("value", "low", "high", "null", "p"), np.nan)
    row |= {"verdict": NOT_TESTED, "not_shown_to_beat": "", "cause": "untested"}
    if not _is_testable(claim, evidence, confounded):
        return row, []
    resamples, seed, values = settings.resamples, settings.seed, evidence[claim.measure].values
    checks = check_table(claim.checks, evidence, seed, resamples)
    interval = unit_interval(values, resamples=resamples, seed=seed)
    low, high = np.clip([interval.low, interval.high], *claim.bounds)
    row |= {"value": interval.estimate, "low": low, "high": high}
    if checks["measure"].iloc[0] == claim.measure:
        row["null"] = checks["baseline"].iloc[0]
    if len(values) < FEWEST_UNITS:
        return row | {"cause": "too_few"}, []
    failed = checks.loc[~checks["passed"], "check"].tolist()
    failed += [f"{check.label} (not run)" for check in claim.checks if not check.can_run(evidence)]
    word, cause, _ = _CONFOUNDED if confounded else _verdict(claim, checks, evidence, settings)
    row |= {"p": checks["p"].max(), "verdict": word, "cause": cause}
    checks = checks.assign(claim=claim.name, against=checks["check"])[
        [*_CHECK_COLUMNS, "measure", "rival"]
    ]
    return row | {"not_shown_to_beat": "; ".join(failed)}, checks.to_dict("records")


def judge_claims(
    evidence: Evidence,
    model: str,
    settings: Settings,
    *,
    spelling: pd.DataFrame,
    with_published: bool = False,
    layers: str = "",
) -> Findings:
    """A row for each claim with any evidence.

    `spelling` has the stimuli's `spelling_scores`, and `layers` names those that were patched.
    """
    literature = published(model) if with_published else {}
    claims, forms = [], []
    checks: list[Row] = []
    for claim in claims_on(evidence):
        confounded = confounds(spelling, arrangement=claim.of_arrangement)
        paper = evidence.get(f"paper/{claim.name}")
        if not (paper or _is_testable(claim, evidence, confounded)):
            continue
        value, source = literature.get(claim.name, (np.nan, np.nan))
        described = {
            "claim": claim.name,
            "statement": claim.text,
            "quantity": claim.quantity,
            "published": value,
            "published_model": source,
            "paper": paper.estimate if paper else np.nan,
            "paper_null": paper.null if paper else np.nan,
        }
        tested, rows = _test(claim, evidence, settings, confounded)
        context = {"layers": layers if claim.is_causal else "", "spelling": _SPELLING[confounded]}
        claims.append(described | tested | context)
        checks += rows
    for form, claim in claims_by_form(evidence):
        tested, _ = _test(claim, evidence, settings, confounds(spelling))
        forms.append({"claim": claim.name, "form": form} | tested)
    tables = {"claims": claims, "checks": checks, "form_verdicts": forms}
    return Findings(
        {name: pd.DataFrame(rows).assign(model=model) for name, rows in tables.items() if rows}
    )
