"""The model's accuracy in each form, and what the patches do to its answers, as evidence."""

from collections.abc import Sequence

import pandas as pd

from experiments.fars.causal.summary import concept_intervals, with_totals
from experiments.fars.claims import ALL_FORMS, BEST_LAYER
from experiments.fars.geometry.form_by_form import IN_FORM
from experiments.fars.settings import Settings
from experiments.method.checks import Evidence, Measure
from experiments.method.findings import Findings

LEAST_ACCURACY = 0.5  # below it, the model cannot do a form, and use gets no verdict there


def accuracy_by_form(answers: pd.DataFrame) -> pd.Series:
    """Every concept weighs the same."""
    by_concept = answers.groupby(["form", "concept"], sort=False)["correct"].mean()
    return by_concept.groupby("form", sort=False).mean()


def default_pairs(accuracy: pd.Series) -> Sequence[str]:
    """Into each form that the model can do, from the best of the others."""
    able = accuracy.index[accuracy >= LEAST_ACCURACY] if len(accuracy) > 1 else []
    return [f"{accuracy.drop(form).idxmax()}-{form}" for form in able]


def _evidence(gains: pd.DataFrame, forms: str) -> Evidence:
    best = gains.query("method == 'fars'").groupby("layer")["gain"].mean().idxmax()
    evidence = {}
    for prefix, rows in (("", gains), (BEST_LAYER, gains[gains["layer"] == best])):
        by_concept = rows.pivot_table("gain", "donor_concept", "method", sort=False)
        for method, values in by_concept.items():
            name = f"{prefix}answer_{'gain' if method == 'fars' else method}/{forms}"
            evidence[name] = Measure(values.to_numpy(), 0.0)
    return evidence


def _with_gains(patching: pd.DataFrame) -> pd.DataFrame:
    return patching.assign(gain=patching["probability"] - patching["unpatched"])


def answer_evidence(patching: pd.DataFrame) -> Evidence:
    """For all target forms together, and for each. The unit is the donor's concept."""
    crossing = _with_gains(patching).query("source != target")
    evidence = _evidence(crossing, ALL_FORMS) if len(crossing) else {}
    for form, rows in crossing.groupby("target", sort=False):
        evidence |= _evidence(rows, IN_FORM + form)
    return evidence


def summarise_answers(
    answers: pd.DataFrame, patching: pd.DataFrame | None, settings: Settings
) -> Findings:
    accuracy = concept_intervals(answers, ["form"], ["correct"], settings).drop(columns="metric")
    if patching is None:
        return Findings({"accuracy": accuracy})
    gains = with_totals(_with_gains(patching).assign(concept=patching["donor_concept"]), "layer")
    summary = concept_intervals(
        gains, ["pair", "layer", "method"], ["gain", "probability"], settings
    )
    return Findings({"accuracy": accuracy, "answer_summary": summary}, answer_evidence(patching))
