"""The concept subspace, form by form: which hidden forms it finds, and how much form it keeps."""

from dataclasses import replace
from itertools import permutations

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

import stats
from experiments.fars.design import Design
from experiments.fars.geometry import fold_scores
from experiments.fars.geometry.controlled_subspaces import centred_views, fars_views, score_row
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import Score, Views
from experiments.fars.geometry.folds import Choice, Fold
from experiments.fars.settings import Settings
from experiments.method.checks import Measure
from experiments.method.findings import Findings
from stats.errors import InputError
from stats.geometry.correlation import unit_ranks

IN_FORM = "in_form/"  # in the name of a measure, before the form that was hidden


def _concept_rsa(
    distances: Float[np.ndarray, "row row"],
    pairs: Bool[np.ndarray, "row row"],
    design: Design,
    settings: Settings,
) -> Score | None:
    """Over ordered `pairs`. None if they cannot be ranked, or are all of one kind."""
    try:
        return fold_scores.pair_rsa(design, distances, pairs, settings)
    except InputError:
        return None


def hidden_forms(
    features: Features,
    design: Design,
    choices: dict[Fold, Choice],
    settings: Settings,
    name: str,
) -> Findings:
    """Concept RSA from each hidden form to all the others, and to each one of them."""
    distances = fold_scores.directed_distances(
        design, fars_views(features.rotated, design, choices)
    )
    crossing = fold_scores.crossing_pairs(design)
    by_form, by_pair, evidence = [], [], {}
    for code, form in enumerate(design.forms):
        pairs = crossing & (design.form == code)[:, None]
        if score := _concept_rsa(distances, pairs, design, settings):
            by_form.append({"features": name, "form": form} | score_row(score, settings))
            evidence[f"{name}/{IN_FORM}{form}"] = score.measure(0.0)
    unpermuted = replace(settings, permutations=0)
    for (code, form), (other_code, other) in permutations(enumerate(design.forms), 2):
        pairs = crossing & (design.form == code)[:, None] & (design.form == other_code)
        if score := _concept_rsa(distances, pairs, design, unpermuted):
            labels = {"features": name, "form": form, "other_form": other}
            by_pair.append(labels | {"value": score.values.mean(), "ceiling": score.ceiling})
    tables = {"hidden_forms": pd.DataFrame(by_form), "form_pairs": pd.DataFrame(by_pair)}
    return Findings(tables, evidence)


def _form_rsa(design: Design, views: Views) -> Float[np.ndarray, " concept"]:
    """Held out, and split into one value a concept."""
    pairs = design.part[:, None] != design.part
    first, _ = pairs.nonzero()
    distances = unit_ranks(fold_scores.held_out_rdm(design, views)[pairs], "An RDM")
    forms_differ = unit_ranks(stats.label_rdm(design.form)[pairs], "The form RDM")
    return fold_scores.from_both_ends(np.bincount(design.concept[first], distances * forms_differ))


def form_suppression(
    features: Features, design: Design, choices: dict[Fold, Choice], settings: Settings
) -> Findings:
    """How far form RSA falls from the full space to FARS, and to a random subspace of its rank."""
    rng = np.random.default_rng(settings.seed)
    full = centred_views(features.neurons, design, choices)
    fars = fars_views(features.rotated, design, choices)
    random = [
        (fold, x @ stats.random_basis(inside.shape[1], x.shape[1], seed=rng).T)
        for (fold, x), (_, inside) in zip(full, fars, strict=True)
    ]
    in_full = _form_rsa(design, full)
    evidence = {
        "form_drop": Measure(in_full - _form_rsa(design, fars), null=0.0),
        "form_drop_random": Measure(in_full - _form_rsa(design, random)),
    }
    return Findings(evidence=evidence)
