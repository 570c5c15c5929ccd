"""The paper's subspace analysis, fitted and scored on the same rows, and its floor."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from sklearn.manifold import TSNE

import stats
from experiments.fars.design import Design, RowCodes
from experiments.fars.geometry.features import Features
from experiments.fars.settings import Settings
from experiments.method.checks import single
from experiments.method.findings import Findings
from experiments.run_folder.files import where
from experiments.workers import each
from stats.checks import Matrix, encode_classes
from stats.errors import InputError
from stats.geometry.correlation import LabelModel, Rho, unit_ranks
from stats.geometry.probes import cross_form_accuracies


def fars_coordinates(x: Matrix, concept: RowCodes, k: int) -> Matrix:
    """Every row in the top `k` principal directions of the concept centroids."""
    return stats.centroid_pca(x, concept).project(x)[:, :k]


def with_shuffles(design: Design, settings: Settings) -> list[RowCodes]:
    """The true concepts, and under the controls each shuffle that a subspace is refitted to."""
    rng = np.random.default_rng(settings.seed)
    refits = settings.refits if settings.controlled else 0
    return [design.concept, *(design.shuffled_concepts(rng) for _ in range(refits))]


def _upper(rows: int) -> Bool[np.ndarray, "row row"]:
    return np.arange(rows)[:, None] < np.arange(rows)


def _ranked_distances(x: Matrix) -> Float[np.ndarray, " pair"]:
    return unit_ranks(stats.rdm(x)[_upper(len(x))], "An RDM")


def label_rho(x: Matrix, labels: RowCodes) -> Rho:
    """Spearman's rho between the rows' cosine distances and the labels' RDM, with no test."""
    return LabelModel(labels, _upper(len(x))).rho(_ranked_distances(x))


def probe_accuracy(
    x: Matrix, labellings: Sequence[RowCodes], form: RowCodes, settings: Settings
) -> Float[np.ndarray, " labelling"]:
    """Cross-form probe accuracy, averaged over every source and other target form."""
    forms = np.unique(form, return_inverse=True)[1]
    if not forms.any():
        raise InputError("A cross-form probe needs at least two forms and two labels.")
    return np.nanmean(cross_form_accuracies(x, labellings, forms, settings.alpha), axis=(1, 2))


def _layer_rows(
    neurons: Matrix, x: Matrix, form: RowCodes, labellings: Sequence[RowCodes], settings: Settings
) -> list[dict]:
    """Each space's scores at one layer, under the true labels (draw 0) and each shuffle."""
    x, pairs, rows = x.astype(np.float64), _upper(len(x)), []
    in_full, probed = _ranked_distances(x), probe_accuracy(neurons, labellings, form, settings)
    for draw, concept in enumerate(labellings):
        models = {"concept_rsa": LabelModel(concept, pairs)}
        subspaces = {"fars": fars_coordinates(x, concept, settings.k)}
        if not draw:
            models["form_rsa"] = LabelModel(form, pairs)
            subspaces = {"form": stats.centroid_pca(x, form).project(x)} | subspaces
        spaces = {"full": (in_full, probed[draw])}
        for space, z in subspaces.items():
            spaces[space] = _ranked_distances(z), probe_accuracy(z, [concept], form, settings)[0]
        for space, (ranks, accuracy) in spaces.items():
            scores = {metric: model.rho(ranks) for metric, model in models.items()}
            rows += [
                {"space": space, "metric": metric, "draw": draw, "value": value, "ceiling": ceiling}
                for metric, (value, ceiling) in (scores | {"probe": (accuracy, np.nan)}).items()
            ]
    return rows


def paper_subspaces(features: Features, design: Design, settings: Settings) -> Findings:
    """Tables 1 and 4 at every layer. `null` is the same analysis under shuffled labels."""
    if len(design.forms) < 2:
        raise InputError("they need two forms")
    labellings = [encode_classes(drawn, len(drawn)) for drawn in with_shuffles(design, settings)]
    layers = each(_layer_rows, ((*x, design.form, labellings, settings) for x in features.layers()))
    scores = pd.DataFrame({"layer": at, **row} for at, rows in enumerate(layers) for row in rows)
    keys = ["layer", "space", "metric"]
    refitted = scores[scores["draw"] > 0]
    floors = refitted.groupby(keys)["value"].mean().rename("null").reset_index()
    table = where(scores, draw=0).drop(columns="draw").merge(floors, on=keys, how="left")
    table.insert(2, "protocol", "paper")

    # The paper reports each score at its best layer, so each shuffle gets its best layer too.
    peaks = scores.groupby(["space", "metric", "draw"])["value"].max()
    quantities = {
        "concept_rsa": peaks["full", "concept_rsa"],
        "probe": peaks["full", "probe"],
        "fars_rsa": peaks["fars", "concept_rsa"],
        "fars_shared": peaks["fars", "concept_rsa"],
        "fars_probe": peaks["fars", "probe"],
        "rsa_gain": peaks["fars", "concept_rsa"] - peaks["full", "concept_rsa"],
    }
    evidence = {
        f"paper/{name}": single(by_draw.iloc[0], null=by_draw.iloc[1:].mean())
        for name, by_draw in quantities.items()
    }
    form_rsa = where(table, metric="form_rsa")
    in_fars = where(form_rsa, space="fars", layer=best_layer(table))["value"].item()
    evidence["paper/form_suppressed"] = single(
        where(form_rsa, space="full")["value"].max() - in_fars
    )
    return Findings({"subspace": table}, evidence)


def best_layer(subspace: pd.DataFrame) -> int:
    """The paper's best FARS layer: the one of highest concept RSA."""
    rows = where(subspace, protocol="paper", space="fars", metric="concept_rsa")
    return int(rows["layer"].iloc[rows["value"].argmax()])


def rank_sweep(x: Matrix, design: Design, settings: Settings) -> Findings:
    """Table 9, at one layer."""
    fit = stats.centroid_pca(x, design.concept)
    coordinates = fit.project(x)
    ranks = range(1, len(fit.basis) + 1)
    rhos = [label_rho(coordinates[:, :k], design.concept).rho for k in ranks]
    table = pd.DataFrame(
        {"k": ranks, "protocol": "paper", "value": rhos, "explained": fit.explained.cumsum()}
    )
    return Findings({"rank_sweep": table}, {"paper/fars_rank": single(rhos[: settings.k][-1])})


def _tsne(x: Matrix, seed: int) -> Float[np.ndarray, "row 2"]:
    return TSNE(metric="cosine", perplexity=min(30, len(x) / 4), random_state=seed).fit_transform(x)


def tsne_views(x: Matrix, design: Design, settings: Settings) -> Findings:
    """Figure 5, at one layer, and the same picture for a subspace fitted to shuffled labels."""
    views = {
        "full": (x, design.concept),
        "fars": (fars_coordinates(x, design.concept, settings.k), design.concept),
    }
    if settings.controlled:
        shuffled = design.shuffled_concepts(np.random.default_rng(settings.seed))
        views["fars_shuffled"] = fars_coordinates(x, shuffled, settings.k), shuffled
    if min(features.shape[1] for features, _ in views.values()) < 2:
        raise InputError("the subspace has only one dimension")
    maps = each(_tsne, ((features, settings.seed) for features, _ in views.values()))
    forms, tables = np.take(design.forms, design.form), []
    for (space, (_, concept)), points in zip(views.items(), maps, strict=True):
        labels = {"concept": np.take(design.concepts, concept), "form": forms}
        tables.append(pd.DataFrame(points, columns=["x", "y"]).assign(space=space, **labels))
    return Findings({"tsne": pd.concat(tables, ignore_index=True)})
