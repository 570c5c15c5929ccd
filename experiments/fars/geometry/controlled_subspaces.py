"""The controlled subspace analysis: by layer, and with the layer and k chosen inside each fold."""

from dataclasses import asdict

import numpy as np
import pandas as pd

import stats
from experiments.fars.design import Activations, Design
from experiments.fars.geometry import fold_scores
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import Score
from experiments.fars.geometry.folds import (
    Choice,
    Fold,
    centred_within_forms,
    choose_in_folds,
    concept_coordinates,
    folds,
)
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, unit_interval
from experiments.method.findings import Findings
from experiments.workers import each
from stats.checks import Matrix, group_means
from stats.geometry.correlation import Rho
from stats.inference import p_value

_EVERY_RANK_UP_TO = 20


def score_row(score: Score, settings: Settings) -> dict[str, float]:
    """A score's table columns: its mean and interval over concepts, null, p and ceiling."""
    interval = unit_interval(score.values, resamples=settings.resamples, seed=settings.seed)
    return {
        "value": interval.estimate,
        "low": np.maximum(interval.low, -1),
        "high": np.minimum(interval.high, 1),
        "null": score.null.mean(),
        "p": float(p_value(interval.estimate, score.null)),
        "ceiling": score.ceiling,
    }


def _space_views(
    x: Matrix, design: Design, space: str, k: int, *, hide_form: bool = False
) -> list[tuple[Fold, Matrix]]:
    def features(fold: Fold) -> Matrix:
        fitted = fold.fitted(design)
        if space == "form":
            return stats.centroid_pca(x[fitted], design.form[fitted]).project(x)
        return concept_coordinates(x, design, fitted, k) if space == "fars" else x

    return [(fold, features(fold)) for fold in folds(design, hide_form=hide_form)]


def _at_layer(
    neurons: Matrix, x: Matrix, design: Design, settings: Settings
) -> tuple[dict[str, Rho], dict[tuple[str, str], Score]]:
    """Form RSA by space, and the other scores by space and metric."""
    x, form_rsa, scores = x.astype(np.float64), {}, {}
    for space in ("full", "fars", "form"):
        views = _space_views(x, design, space, settings.k)
        rdm = fold_scores.held_out_rdm(design, views)
        form_rsa[space] = fold_scores.form_rsa(design, rdm)
        scores[space, "concept_rsa"] = fold_scores.concept_rsa(design, rdm, settings)
        probed = [(fold, neurons) for fold, _ in views] if space == "full" else views
        scores[space, "probe"] = fold_scores.probe(design, probed, settings)
        if space == "fars":
            hidden = _space_views(x, design, space, settings.k, hide_form=True)
            for metric, score in fold_scores.score_views(design, hidden, settings).items():
                scores[space, f"new_form_{metric}"] = score
    return form_rsa, scores


def by_layer(features: Features, design: Design, settings: Settings) -> pd.DataFrame:
    """The `held_out` rows of subspace.csv. `p_max` and `null_high` are of the best layer's null."""
    series: dict[tuple[str, str], list[Score]] = {}
    rows = []
    found = each(_at_layer, ((*x, design, settings) for x in features.layers()))
    for layer, (form_rsa, scores) in enumerate(found):
        for space, form in form_rsa.items():
            scored = {"metric": "form_rsa", "value": form.rho, "ceiling": form.ceiling}
            rows.append({"layer": layer, "space": space, **scored})
        for key, score in scores.items():
            series.setdefault(key, []).append(score)
    for (space, metric), layers in series.items():
        peaks = np.max([score.null for score in layers], axis=0)
        rows += [
            {"layer": layer, "space": space, "metric": metric, **score_row(score, settings)}
            | {"p_max": p_value(score.values.mean(), peaks), "null_high": np.quantile(peaks, 0.95)}
            for layer, score in enumerate(layers)
        ]
    return pd.DataFrame(rows).assign(protocol="held_out")


def fars_views(
    activations: Activations, design: Design, choices: dict[Fold, Choice], k: int | None = None
) -> list[tuple[Fold, Matrix]]:
    """Each fold's concept coordinates at its chosen layer, with its chosen rank unless `k`."""
    views = []
    for fold, choice in choices.items():
        x = activations[:, choice.layer]
        views.append((fold, concept_coordinates(x, design, fold.fitted(design), k or choice.k)))
    return views


def centred_views(
    activations: Activations, design: Design, choices: dict[Fold, Choice]
) -> list[tuple[Fold, Matrix]]:
    """Every dimension of the layer where each fold has FARS, centred as FARS's coordinates are."""
    views = []
    for fold, choice in choices.items():
        x, fitted = activations[:, choice.layer].astype(np.float64), fold.fitted(design)
        concept = np.unique(design.concept[fitted], return_inverse=True)[1]
        views.append((fold, x - group_means(x[fitted], concept).mean(axis=0)))
    return views


def _scores(
    features: Features, design: Design, choices: dict[Fold, Choice], settings: Settings
) -> dict[str, dict[str, Score]]:
    """By space and metric."""
    activations, layers = features.rotated, {fold: at.full_layer for fold, at in choices.items()}
    rdm = fold_scores.held_out_rdm(
        design, ((fold, activations[:, at].astype(np.float64)) for fold, at in layers.items())
    )
    neurons = ((fold, features.neurons[:, at]) for fold, at in layers.items())
    scores = {
        "full": {
            "concept_rsa": fold_scores.concept_rsa(design, rdm, settings),
            "probe": fold_scores.probe(design, neurons, settings),
        },
        "fars": fold_scores.score_views(design, fars_views(activations, design, choices), settings),
    }
    centred = centred_views(activations, design, choices)
    form_centred = [(fold, centred_within_forms(x, design)) for fold, x in centred]
    for space, views in (("centred", centred), ("form_centred", form_centred)):
        rdm = fold_scores.held_out_rdm(design, views)
        scores[space] = {"concept_rsa": fold_scores.concept_rsa(design, rdm, settings)}
    return scores


def nested(features: Features, design: Design, settings: Settings, name: str) -> Findings:
    """One score for each space, from the layer and k that each fold chose for itself."""
    findings = Findings()
    for held, hide_form in (("instance", False), ("instance_and_form", True)):
        choices = choose_in_folds(features.rotated, design, hide_form=hide_form)
        rows = []
        evidence = {}
        for space, scores in _scores(features, design, choices, settings).items():
            for metric, score in scores.items():
                labels = {"features": name, "held_out": held, "space": space, "metric": metric}
                rows.append(labels | score_row(score, settings))
                if hide_form:
                    measure = score.measure(fold_scores.chance(metric, design))
                    evidence[f"{name}/{space}_{metric}"] = measure
        chosen = pd.DataFrame(
            {
                "features": name,
                "part": fold.part,
                "hidden_form": "" if fold.hidden_form is None else design.forms[fold.hidden_form],
                **asdict(choice),
            }
            for fold, choice in choices.items()
        )
        findings.add(Findings({"held_out": pd.DataFrame(rows), "choices": chosen}, evidence))
    return findings


def read_choices(
    table: pd.DataFrame, design: Design, features: str, *, hide_form: bool = True
) -> dict[Fold, Choice]:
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
    activations: Activations, design: Design, choices: dict[Fold, Choice], settings: Settings
) -> Findings:
    """Held-out concept RSA by rank, and the evidence that `settings.k` is enough."""
    widest = len(design.concepts) - 1
    views = fars_views(activations, design, choices, widest)
    scores = {}
    for k in swept_ranks(widest, design.rank(settings.k)):
        rdm = fold_scores.held_out_rdm(design, ((fold, x[:, :k]) for fold, x in views))
        scores[k] = fold_scores.concept_rsa(design, rdm, settings)
    rows = [
        {"k": k, "protocol": "held_out"} | score_row(score, settings) for k, score in scores.items()
    ]
    narrow, wide = scores[design.rank(settings.k)], scores[widest]
    evidence = {
        "narrow_rsa": narrow.measure(0.0),
        "most_of_widest_rsa": Measure(0.8 * wide.values),
    }
    findings = Findings({"rank_sweep": pd.DataFrame(rows)}, evidence)
    if widest <= settings.k:  # it would be compared with itself
        findings.evidence.clear()
        findings.skip("the verdict on rank", f"it needs more than {settings.k + 1} concepts")
    return findings
