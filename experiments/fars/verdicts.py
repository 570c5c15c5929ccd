"""The tables of verdicts: on each claim, on each form, and the checks behind them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from experiments.fars.claims import BEST_LAYER, Claim, claims_by_form, claims_on
from experiments.fars.geometry.spelling import confounds
from experiments.fars.published import published
from experiments.fars.settings import Settings
from experiments.method.checks import (
    Check,
    CheckResult,
    Evidence,
    run_check,
    unit_interval,
    verdict,
)
from experiments.method.findings import Findings
from experiments.method.vocabulary import CONFOUNDED, INCONCLUSIVE, NOT_SUPPORTED, NOT_TESTED, RULES

# With four concepts, the smallest p that flipping their signs can give is 1/16.
FEWEST_CONCEPTS = 5
_SPELLING = {True: "beats chance", False: "at chance", None: "not scored"}

Row = dict[str, Any]


def _is_untrained(check: Check) -> bool:
    return str(check.rival).startswith("untrained/")


def _is_testable(claim: Claim, evidence: Evidence, confounded: bool | None) -> bool:
    """An untrained model sees only spelling, so it may be missing where spelling was scored."""
    absent = [check for check in claim.checks if not check.can_run(evidence)]
    is_excused = confounded is not None and all(map(_is_untrained, absent))
    return claim.measure in evidence and (not absent or is_excused)


def _verdict(results: Sequence[CheckResult], evidence: Evidence, settings: Settings) -> str:
    """A mean over layers dilutes an effect that only a few have. So a claim is denied only if its
    best layer denies it too. That layer is picked by its result, and can support nothing."""
    if (found := verdict(results)) != NOT_SUPPORTED:
        return found
    at_best = dict(evidence) | {
        name.removeprefix(BEST_LAYER): measure
        for name, measure in evidence.items()
        if name.startswith(BEST_LAYER)
    }
    rerun = partial(run_check, evidence=at_best, resamples=settings.resamples, seed=settings.seed)
    again = [rerun(result.check) for result in results if result.refutes]
    return NOT_SUPPORTED if verdict(again) == NOT_SUPPORTED else INCONCLUSIVE


def _test(
    claim: Claim, evidence: Evidence, settings: Settings, confounded: bool | None
) -> tuple[Row, Sequence[Row]]:
    """The claim's controlled value and verdict, and a row for each check."""
    row: Row = dict.fromkeys(("value", "low", "high", "null", "p"), np.nan)
    row |= {"verdict": NOT_TESTED, "not_shown_to_beat": ""}
    if not _is_testable(claim, evidence, confounded):
        return row, []
    resamples, seed, values = settings.resamples, settings.seed, evidence[claim.measure].values
    present = [check for check in claim.checks if check.can_run(evidence)]
    results = [run_check(check, evidence, resamples=resamples, seed=seed) for check in present]
    interval = unit_interval(values, resamples=resamples, seed=seed)
    low, high = np.clip([interval.low, interval.high], *claim.bounds)
    row |= {"value": interval.estimate, "low": low, "high": high}
    if present[0].measure == claim.measure:
        row["null"] = results[0].baseline
    if len(values) < FEWEST_CONCEPTS:
        return row, []
    failed = [result.check.label for result in results if not result.passed]
    failed += [f"{check.label} (not run)" for check in claim.checks if check not in present]
    row |= {
        "p": max(result.p for result in results),
        "verdict": CONFOUNDED if confounded else _verdict(results, evidence, settings),
        "not_shown_to_beat": "; ".join(failed),
    }
    checks = [
        {
            "claim": claim.name,
            "against": result.check.label,
            **result.columns,
            "smallest": result.check.smallest,
            "passed": result.passed,
        }
        for result in results
    ]
    return row, checks


def judge(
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
        claims.append(described | tested | context | {"rules": RULES})
        checks += rows
    for form, claim in claims_by_form(evidence):
        tested, _ = _test(claim, evidence, settings, confounds(spelling))
        forms.append({"claim": claim.name, "form": form} | tested)
    tables = {"claims": claims, "checks": checks, "form_verdicts": forms}
    return Findings(
        {name: pd.DataFrame(rows).assign(model=model) for name, rows in tables.items() if rows}
    )
