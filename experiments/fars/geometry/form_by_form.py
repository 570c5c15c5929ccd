"""The concept subspace, form by form: which hidden forms it finds, and how much form it keeps."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

import stats
from experiments.fars.design import Design
from experiments.fars.geometry.controlled_subspaces import centred_views, fars_views
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import (
    crossing_pairs,
    directed_distances,
    from_both_ends,
    held_out_rdm,
    pair_rsa,
)
from experiments.fars.geometry.folds import Choices, Views
from experiments.fars.settings import Settings
from experiments.method.checks import Measure
from experiments.method.findings import Findings
from stats.errors import InputError
from stats.geometry.correlation import unit_ranks

IN_FORM = "in_form/"  # in the name of a measure, before the form that was hidden


def hidden_forms(
    features: Features, design: Design, choices: Choices, settings: Settings, name: str
) -> Findings:
    """Concept RSA from each hidden form to all the others, and to each one of them. Pairs that
    cannot be ranked, or are all of one kind, get no row."""
    distances = directed_distances(design, fars_views(features.rotated, design, choices))
    crossing, unpermuted = crossing_pairs(design), replace(settings, permutations=0)
    by_form, by_pair, evidence = [], [], {}
    for code, form in enumerate(design.forms):
        labels, pairs = {"features": name, "form": form}, crossing & (design.form == code)[:, None]
        with suppress(InputError):
            score = pair_rsa(design, distances, pairs, settings)
            by_form.append({**labels, **score.columns(settings)})
            evidence[f"{name}/{IN_FORM}{form}"] = score.measure(0.0)
        for other_code, other in enumerate(design.forms):
            with suppress(InputError):  # as for the form itself, with which no pair crosses
                score = pair_rsa(design, distances, pairs & (design.form == other_code), unpermuted)
                value = {"value": score.values.mean(), "ceiling": score.ceiling}
                by_pair.append({**labels, "other_form": other, **value})
    tables = {"hidden_forms": pd.DataFrame(by_form), "form_pairs": pd.DataFrame(by_pair)}
    return Findings(tables, evidence)


def _form_rsa(design: Design, views: Views) -> Float[np.ndarray, " concept"]:
    """Held out, and split into one value a concept."""
    pairs = design.part[:, None] != design.part
    first, _ = pairs.nonzero()
    distances = unit_ranks(held_out_rdm(design, views)[pairs], "An RDM")
    forms_differ = unit_ranks(stats.label_rdm(design.form)[pairs], "The form RDM")
    return from_both_ends(np.bincount(design.concept[first], distances * forms_differ))


def form_suppression(
    features: Features, design: Design, choices: Choices, settings: Settings
) -> Findings:
    """How far form RSA falls from the full space to FARS, and to a random subspace of its rank."""
    rng = np.random.default_rng(settings.seed)
    full = centred_views(features.neurons, design, choices)
    fars = fars_views(features.rotated, design, choices)
    random = {
        fold: x @ stats.random_basis(fars[fold].shape[1], x.shape[1], seed=rng).T
        for fold, x in full.items()
    }
    in_full = _form_rsa(design, full)
    evidence = {
        "form_drop": Measure(in_full - _form_rsa(design, fars), null=0.0),
        "form_drop_random": Measure(in_full - _form_rsa(design, random)),
    }
    return Findings(evidence=evidence)
