"""What a set of stimuli will not be able to decide, in words, before any model is run."""

import pandas as pd

from experiments.console import note
from experiments.fars.design import Design
from experiments.fars.geometry.spelling import best_spelling, confounds, spelling_scores
from experiments.method.checks import FEWEST_UNITS
from experiments.report.wording import counted

_ADVICE = (
    "To mend that, give all concepts the same numbers, names and sentence frame within an "
    "instance, let no two forms share a word stem, digit or sign for a concept, and keep any "
    "concept from being long in every form. --stimuli matched is such a set."
)


def what_spelling_does(scores: pd.DataFrame) -> list[str]:
    """`scores` are those of `spelling_scores`."""
    if confounds(scores):
        warning = (
            f"Spelling confounds these stimuli: on a new form, {best_spelling(scores)}. A model "
            'that knew only spelling could do the same, so every verdict will be "confounded".'
        )
        return [warning, _ADVICE]
    if confounds(scores) is None:
        return []
    finding = ["Spelling does not confound the search for a subspace: no baseline beats chance."]
    if confounds(scores, arrangement=True):
        finding.append(
            "But related concepts are spelled alike within each form, so the claims that rest on "
            'CKA or on centroid RSA will be "confounded".'
        )
    return finding


def too_few_concepts(design: Design) -> list[str]:
    count = len(design.concepts if design.why_no_controls else design.core[0].concepts)
    if count >= FEWEST_UNITS:
        return []
    return [
        f"A verdict here needs {FEWEST_UNITS} concepts, and these stimuli have "
        f"{counted(count, 'concept')} to test. For a variable with few labels, use subspan ask."
    ]


def forewarn(design: Design) -> None:
    warnings = too_few_concepts(design)
    if not warnings and confounds(scores := spelling_scores(design)):
        warnings = what_spelling_does(scores)
    for warning in warnings:
        note(warning)
