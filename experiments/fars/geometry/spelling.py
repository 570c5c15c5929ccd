"""Whether spelling alone passes the study's own test: a concept subspace that finds a new form."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from experiments.fars.design import Activations, Design
from experiments.fars.geometry.controlled_subspaces import fars_views
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import score_views
from experiments.fars.geometry.folds import centred_within_forms, choose_in_folds
from experiments.fars.geometry.full_space import cross_instance_cka
from experiments.fars.settings import Settings
from experiments.method.checks import ALPHA, Check, run_check
from llm_bridge.stimuli.spelling import SPELLINGS
from llm_bridge.stimuli.stimulus import Stimulus
from stats.errors import InputError

CKA = "cka"
COLUMNS = ["baseline", "centred", "metric", "value", "low", "high", "null", "p", "beats_chance"]

# The outcome belongs to the stimuli, so no preset or seed may change it.
_SETTINGS = Settings(permutations=999, resamples=2000)
_CLEAR_MARGIN = 0.03
_MOST_ROWS = 1500
_MOST_FORMS = 8
_MOST_INSTANCES = 12
_LAST_CHARACTERS = 2000


def _quick_part(design: Design) -> Design:
    """The first forms, instances and concepts of a set that is too large to test quickly."""
    if len(design.stimuli) <= _MOST_ROWS:
        return design
    kept = (design.form < _MOST_FORMS) & (design.instance < _MOST_INSTANCES)
    concepts_fit = np.bincount(design.concept[kept]).cumsum() <= _MOST_ROWS
    kept[kept] = concepts_fit[design.concept[kept]]
    return Design.of(list(compress(design.stimuli, kept))).core[0]


def _cka_row(features: Activations, design: Design) -> dict[str, float]:
    evidence = {CKA: cross_instance_cka(features, design)}
    result = run_check(Check("chance", CKA), evidence, resamples=_SETTINGS.resamples, seed=0)
    value, low, high = np.clip([result.margin, result.low, result.high], -1, 1)
    return {"value": value, "low": low, "high": high, "null": 0.0, "p": result.p}


def _baseline_rows(baseline: str, design: Design) -> list[dict[str, Any]]:
    try:
        spelled = SPELLINGS[baseline]([row.text[-_LAST_CHARACTERS:] for row in design.stimuli])
    except InputError:  # these features do not vary, so they give nothing away
        return []
    features, rows = Features.of(spelled).rotated, []
    for centred in (False, True):
        labels = {"baseline": baseline, "centred": centred}
        x = centred_within_forms(features, design.form) if centred else features
        with suppress(InputError):  # as the study scores FARS
            views = fars_views(x, design, choose_in_folds(x, design, hide_form=True))
            for metric, score in score_views(design, views, _SETTINGS).items():
                rows.append(labels | {"metric": metric} | score.columns(_SETTINGS))
    with suppress(InputError):  # CKA always centres each form
        rows.append(labels | {"metric": CKA} | _cka_row(features, design))
    return rows


@lru_cache(maxsize=4)
def _scores(stimuli: Sequence[Stimulus]) -> pd.DataFrame:
    design = _quick_part(Design.of(stimuli))
    rows = [row for baseline in SPELLINGS for row in _baseline_rows(baseline, design)]
    table = pd.DataFrame(rows).reindex(columns=COLUMNS)
    passes = (table["p"] <= ALPHA) & (table["low"] > table["null"])
    # Among a dozen tests, a slight lead counts only if it survives Bonferroni's correction.
    is_clear = (table["value"] - table["null"] >= _CLEAR_MARGIN) | (
        table["p"] * len(table) <= ALPHA
    )
    return table.assign(beats_chance=passes & is_clear)


def spelling_scores(design: Design) -> pd.DataFrame:
    """A row for each baseline and metric, on the concepts that the held-out analyses use."""
    if design.why_no_controls:
        return pd.DataFrame(columns=COLUMNS)
    return _scores(tuple(design.core[0].stimuli)).copy()


def confounds(scores: pd.DataFrame, *, arrangement: bool = False) -> bool | None:
    """None if spelling could not be scored.

    Forms that share no sign may still spell related concepts alike, as "ten more" and "ten times"
    share a word in every language. That finds no concept in a new form, but it does confound a
    measure of whether two forms have the same `arrangement` of the concepts.
    """
    rows = scores if arrangement else scores[scores["metric"] != CKA]
    return bool(rows["beats_chance"].any()) if len(rows) else None


def best_spelling(scores: pd.DataFrame) -> str:
    """The score that beats chance by most, as a clause."""
    beating = scores[scores["beats_chance"] & (scores["metric"] != CKA)]
    by_rsa = beating[beating["metric"] == "concept_rsa"]
    rows = by_rsa if len(by_rsa) else beating
    best = rows.iloc[rows["value"].argmax()]
    metric = "a concept RSA" if len(by_rsa) else "a probe accuracy"
    centred = ", centred within each form," if best["centred"] else ""
    return (
        f"{best['baseline']}{centred} reach {metric} of {best['value']:.2f}, "
        f"where chance is {best['null']:z.2f}"
    )
