"""The paper's claims, the checks that each must pass, and the table of verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from experiments.fars.published import published
from experiments.fars.settings import Settings
from experiments.method.checks import Check, Evidence, run_check, unit_interval, verdict
from experiments.method.findings import Findings


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims, and the checks that it must pass."""

    name: str
    """Also names the published value, and our own under the paper's protocol."""
    text: str
    quantity: str
    measure: str
    """The controlled value."""
    checks: Sequence[Check]
    """The first is against the null."""


def _baselines(measure: str, *, ngram: bool = True) -> list[Check]:
    """Chance, and the baselines that have learned nothing."""
    trained = f"trained/{measure}"
    checks = [
        Check("chance", trained),
        Check("an untrained model", trained, f"untrained/{measure}"),
    ]
    if ngram:
        checks.append(Check("character n-grams", trained, f"ngram/{measure}"))
    return checks


def _learned(
    name: str, text: str, quantity: str, measure: str, *more: Check, ngram: bool = True
) -> Claim:
    checks = [*_baselines(measure, ngram=ngram), *more]
    return Claim(name, text, quantity, f"trained/{measure}", checks)


# A claim about what FARS is like stands only if FARS does.
_FARS_EXISTS = _baselines("fars_concept_rsa")
_CONCEPT_MATTERS = Check("a donor of another concept", "strict_overlap", "strict_overlap_other")

CLAIMS = (
    _learned(
        "concept_rsa", "Concepts shape the geometry across forms", "concept RSA", "full_concept_rsa"
    ),
    _learned("probe", "A concept probe transfers between forms", "accuracy", "full_probe"),
    _learned(
        "agnostic_share",
        "Format-agnostic neurons gather in the middle layers",
        "share at the peak; controlled, in the middle third",
        "middle_share",
        ngram=False,
    ),
    _learned("cka", "The forms are represented alike", "CKA", "cka"),
    _learned(
        "fars_rsa",
        "A small subspace, FARS, holds the concept in any form",
        "concept RSA",
        "fars_concept_rsa",
    ),
    _learned("fars_probe", "A probe in FARS transfers between forms", "accuracy", "fars_probe"),
    Claim(
        "rsa_gain",
        "FARS amplifies concept structure",
        "concept RSA, FARS − full space",
        "rsa_gain",
        [Check("the full space", "rsa_gain"), *_FARS_EXISTS],
    ),
    Claim(
        "fars_rank",
        "Ten dimensions are enough",
        "concept RSA with k = 10",
        "narrow_rsa",
        [
            Check("chance", "narrow_rsa"),
            Check("80% of the RSA with every dimension", "narrow_rsa", "most_of_widest_rsa", 0.0),
            *_FARS_EXISTS[1:],
        ],
    ),
    _learned(
        "left_out_rsa",
        "FARS generalises to concepts it was not fitted on",
        "concept RSA, half left out",
        "left_out_fars",
        Check("a random subspace", "trained/left_out_fars", "trained/left_out_random"),
    ),
    Claim(
        "fars_overlap",
        "A FARS patch keeps the output, because the concept matches",
        "top-10 overlap",
        "strict_overlap",
        [_CONCEPT_MATTERS],
    ),
    Claim(
        "over_pca",
        "FARS is more compatible across forms than PCA",
        "overlap, FARS − PCA",
        "over_pca",
        [Check("PCA", "over_pca"), _CONCEPT_MATTERS],
    ),
    Claim(
        "donor_shift",
        "A FARS patch carries the donor's concept into the output",
        "shift toward the donor, nats",
        "donor_shift",
        [
            Check("a random change of equal norm", "donor_shift", "donor_shift_equal_norm", 0.01),
            _CONCEPT_MATTERS,
        ],
    ),
    Claim(
        "fars_ablation",
        "Removing FARS does targeted damage",
        "KL, nats",
        "ablation",
        [Check("random subspaces of equal variance", "ablation", "ablation_random", 0.01)],
    ),
    Claim(
        "asymmetry",
        "Reasoning passes from prose to maths better than to code",
        "overlap, en-math ÷ en-code",
        "asymmetry",
        [
            Check("no asymmetry", "asymmetry", smallest=0.5),
            Check(
                "the gap with a donor of another concept",
                "asymmetry_gap_same",
                "asymmetry_gap_other",
            ),
        ],
    ),
    _learned("cca", "Different models find the same FARS", "mean CCA", "cca", ngram=False),
    _learned(
        "centroid_rsa",
        "Different models arrange the concepts alike",
        "centroid RSA",
        "centroid_rsa",
        ngram=False,
    ),
)


def _rival_features(checks: Sequence[Check]) -> list[str]:
    """Whose measure each check compares with: `untrained` for the rival `untrained/cka`."""
    return [str(check.rival).partition("/")[0] for check in checks]


def judge(evidence: Evidence, model: str, settings: Settings) -> Findings:
    """A row for each claim with any evidence. A claim that lacks any check is "not tested", but if
    the n-grams stand in for a missing untrained model, it can still be refuted."""
    literature = published(model)
    claims = []
    checks = []
    for claim in CLAIMS:
        paper = evidence.get(f"paper/{claim.name}")
        absent = [check for check in claim.checks if not check.can_run(evidence)]
        excused = _rival_features(absent) == ["untrained"] and "ngram" in _rival_features(
            claim.checks
        )
        testable = claim.measure in evidence and (not absent or excused)
        if not (paper or testable):
            continue
        value, source = literature.get(claim.name, (np.nan, np.nan))
        row = {
            "claim": claim.name,
            "statement": claim.text,
            "quantity": claim.quantity,
            "published": value,
            "published_model": source,
            "paper": paper.estimate if paper else np.nan,
            "paper_null": paper.null if paper else np.nan,
        } | dict.fromkeys(("value", "low", "high", "null", "p"), np.nan)
        present = [check for check in claim.checks if testable and check not in absent]
        results = [
            run_check(check, evidence, resamples=settings.resamples, seed=settings.seed)
            for check in present
        ]
        if results:
            interval = unit_interval(
                evidence[claim.measure].values, resamples=settings.resamples, seed=settings.seed
            )
            row |= {"value": interval.estimate, "low": interval.low, "high": interval.high}
            row |= {"null": results[0].baseline, "p": max(result.p for result in results)}
        failed = [result.check.label for result in results if not result.passed]
        if testable:
            failed += [f"{check.label} (not run)" for check in absent]
        outcome = verdict(results)
        if absent and outcome == "supported":
            outcome = "inconclusive"
        claims.append(row | {"verdict": outcome, "not_shown_to_beat": "; ".join(failed)})
        checks += [
            {
                "claim": claim.name,
                "against": result.check.label,
                **result.columns,
                "smallest": result.check.smallest,
                "passed": result.passed,
            }
            for result in results
        ]
    tables = {"claims": claims, "checks": checks}
    return Findings(
        {name: pd.DataFrame(rows).assign(model=model) for name, rows in tables.items() if rows}
    )
