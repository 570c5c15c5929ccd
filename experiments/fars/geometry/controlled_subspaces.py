"""The controlled subspace analysis: by layer, and with the layer and k chosen inside each fold."""

from dataclasses import asdict

import numpy as np
import pandas as pd

from experiments.fars.design import Activations, Design
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import (
    Score,
    concept_rsa,
    form_rsa,
    held_out_rdm,
    probe,
    score_views,
    views_rsa,
)
from experiments.fars.geometry.folds import (
    Choice,
    Choices,
    Fold,
    Views,
    centred_within_forms,
    centroid_mean,
    choose_in_folds,
    coordinates,
    folds,
)
from experiments.fars.settings import Settings
from experiments.method.checks import Measure
from experiments.method.findings import Findings
from experiments.workers import each
from stats.geometry.correlation import Rho
from stats.inference import p_value

_EVERY_RANK_UP_TO = 20


def fars_views(
    activations: Activations, design: Design, choices: Choices, k: int | None = None
) -> Views:
    """Each fold's concept coordinates at its chosen layer, with its chosen rank unless `k`."""
    return {
        fold: coordinates(activations[:, at.layer], design.concept, k or at.k, fold.fitted(design))
        for fold, at in choices.items()
    }


def centred_views(activations: Activations, design: Design, choices: Choices) -> Views:
    """Every dimension of the layer where each fold has FARS, centred as FARS's coordinates are."""
    views = {}
    for fold, choice in choices.items():
        x = activations[:, choice.layer].astype(np.float64)
        views[fold] = x - centroid_mean(x, design, fold.fitted(design))
    return views


def _at_layer(
    features: Features, layer: int, design: Design, settings: Settings
) -> tuple[dict[str, Rho], dict[tuple[str, str], Score]]:
    """Form RSA by space, and the other scores by space and metric."""
    (neurons, x), form_rhos, scores = features.at(layer), {}, {}

    def in_fars(*, hide_form: bool) -> Views:
        choices = dict.fromkeys(folds(design, hide_form=hide_form), Choice(0, settings.k, 0))
        return fars_views(x[:, None], design, choices)

    fars = in_fars(hide_form=False)
    form = {at: coordinates(x, design.form, len(x), at.fitted(design)) for at in fars}
    for space, views in {"full": dict.fromkeys(fars, x), "fars": fars, "form": form}.items():
        rdm = held_out_rdm(design, views)
        form_rhos[space] = form_rsa(design, rdm)
        scores[space, "concept_rsa"] = concept_rsa(design, rdm, settings)
        probed = dict.fromkeys(views, neurons) if space == "full" else views
        scores[space, "probe"] = probe(design, probed, settings)
        if space == "fars":
            for metric, score in score_views(design, in_fars(hide_form=True), settings).items():
                scores[space, f"new_form_{metric}"] = score
    return form_rhos, scores


def by_layer(features: Features, design: Design, settings: Settings) -> pd.DataFrame:
    """The `held_out` rows of subspace.csv. `p_max` and `null_high` are of the best layer's null."""
    series: dict[tuple[str, str], list[Score]] = {}
    rows = []
    found = each(
        _at_layer, ((features, layer, design, settings) for layer in range(features.depth))
    )
    for layer, (form_rhos, scores) in enumerate(found):
        for space, form in form_rhos.items():
            scored = {"metric": "form_rsa", "value": form.rho, "ceiling": form.ceiling}
            rows.append({"layer": layer, "space": space, **scored})
        for key, score in scores.items():
            series.setdefault(key, []).append(score)
    for (space, metric), layers in series.items():
        peaks = np.max([score.null for score in layers], axis=0)
        rows += [
            {"layer": layer, "space": space, "metric": metric, **score.columns(settings)}
            | {"p_max": p_value(score.values.mean(), peaks), "null_high": np.quantile(peaks, 0.95)}
            for layer, score in enumerate(layers)
        ]
    return pd.DataFrame(rows).assign(protocol="held_out")


def _scores(
    features: Features, design: Design, choices: Choices, settings: Settings
) -> dict[tuple[str, str], Score]:
    """By space and metric."""
    activations, layers = features.rotated, {fold: at.full_layer for fold, at in choices.items()}
    in_float64 = {at: activations[:, at].astype(np.float64) for at in set(layers.values())}
    full = {fold: in_float64[at] for fold, at in layers.items()}
    neurons = {fold: features.neurons[:, at] for fold, at in layers.items()}
    fars = fars_views(activations, design, choices)
    centred = centred_views(activations, design, choices)
    form_centred = {fold: centred_within_forms(x, design.form) for fold, x in centred.items()}
    return {
        ("full", "concept_rsa"): views_rsa(design, full, settings),
        ("full", "probe"): probe(design, neurons, settings),
        ("fars", "concept_rsa"): views_rsa(design, fars, settings),
        ("fars", "probe"): probe(design, fars, settings),
        ("centred", "concept_rsa"): views_rsa(design, centred, settings),
        ("form_centred", "concept_rsa"): views_rsa(design, form_centred, settings),
    }


def nested(features: Features, design: Design, settings: Settings, name: str) -> Findings:
    """One score for each space, from the layer and k that each fold chose for itself."""
    rows, chosen, evidence = [], [], {}
    for held, hide_form in (("instance", False), ("instance_and_form", True)):
        choices = choose_in_folds(features.rotated, design, hide_form=hide_form)
        for fold, at in choices.items():
            form = "" if fold.hidden_form is None else design.forms[fold.hidden_form]
            chosen.append({"features": name, "part": fold.part, "hidden_form": form} | asdict(at))
        for (space, metric), score in _scores(features, design, choices, settings).items():
            labels = {"features": name, "held_out": held, "space": space, "metric": metric}
            rows.append({**labels, **score.columns(settings)})
            if hide_form:
                chance = 1 / len(design.concepts) if metric == "probe" else 0.0
                evidence[f"{name}/{space}_{metric}"] = score.measure(chance)
    return Findings({"held_out": pd.DataFrame(rows), "choices": pd.DataFrame(chosen)}, evidence)


def read_choices(
    table: pd.DataFrame, design: Design, features: str, *, hide_form: bool = True
) -> Choices:
    """Read one kind of fold's choices back from the `choices` table."""
    rows = table[(table["features"] == features) & ((table["hidden_form"] != "") == hide_form)]
    return {
        Fold(row.part, design.forms.index(row.hidden_form) if hide_form else None): Choice(
            row.layer, row.k, row.full_layer
        )
        for row in rows.itertuples()
    }


def swept_ranks(widest: int, chosen: int) -> list[int]:
    """Each rank costs a ranking of all pairs of rows, and past the first few the curve is smooth.

    >>> swept_ranks(59, 10)[18:]
    [19, 20, 30, 45, 59]
    """
    ranks, rank = {chosen, widest}, 1
    while rank < widest:
        ranks.add(rank)
        rank += 1 if rank < _EVERY_RANK_UP_TO else rank // 2
    return sorted(ranks)


def rank_sweep(
    activations: Activations, design: Design, choices: Choices, settings: Settings
) -> Findings:
    """Held-out concept RSA by rank, and the evidence that `settings.k` is enough."""
    widest = len(design.concepts) - 1
    views = fars_views(activations, design, choices, widest)
    scores = {}
    for k in swept_ranks(widest, design.rank(settings.k)):
        scores[k] = views_rsa(design, {fold: x[:, :k] for fold, x in views.items()}, settings)
    rows = [
        {"k": k, "protocol": "held_out"} | score.columns(settings) for k, score in scores.items()
    ]
    findings = Findings({"rank_sweep": pd.DataFrame(rows)})
    if widest > settings.k:  # or it would be compared with itself
        findings.evidence["narrow_rsa"] = scores[settings.k].measure(0.0)
        findings.evidence["most_of_widest_rsa"] = Measure(0.8 * scores[widest].values)
    return findings
