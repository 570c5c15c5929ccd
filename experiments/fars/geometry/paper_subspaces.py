"""The paper's subspace analysis, fitted and scored on the same rows, and its floor."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

import stats
from experiments.fars.design import Design, RowCodes
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.folds import coordinates
from experiments.fars.settings import Settings
from experiments.method.checks import single
from experiments.method.findings import Findings
from experiments.run_folder.files import where
from experiments.workers import each
from stats.checks import Matrix, encode_classes
from stats.errors import InputError
from stats.geometry.correlation import SortedRDM
from stats.geometry.probes import cross_form_accuracies


def with_shuffles(design: Design, settings: Settings) -> list[RowCodes]:
    """The true concepts, and under the controls each shuffle that a subspace is refitted to."""
    rng = np.random.default_rng(settings.seed)
    refits = settings.refits if settings.controlled else 0
    return [design.concept, *(design.shuffled_concepts(rng) for _ in range(refits))]


def sorted_rdm(x: Matrix) -> SortedRDM:
    """Of the cosine distances between every two rows."""
    return SortedRDM(stats.rdm(x), np.tri(len(x), k=-1, dtype=bool))


def probe_accuracy(
    x: Matrix, labellings: Sequence[RowCodes], form: RowCodes, settings: Settings
) -> Float[np.ndarray, " labelling"]:
    """Cross-form probe accuracy, averaged over every source and other target form."""
    forms = np.unique(form, return_inverse=True)[1]
    return np.nanmean(cross_form_accuracies(x, labellings, forms, settings.alpha), axis=(1, 2))


def _layer_rows(
    features: Features, layer: int, form: RowCodes, labellings: list[RowCodes], settings: Settings
) -> list[dict]:
    """Each space's scores at one layer, under the true labels (draw 0) and each shuffle."""
    (neurons, x), rows = features.at(layer), []
    in_full, probed = sorted_rdm(x), probe_accuracy(neurons, labellings, form, settings)
    for draw, concept in enumerate(labellings):
        models = {"concept_rsa": concept}
        subspaces = {"fars": coordinates(x, concept, settings.k)}
        if not draw:
            models["form_rsa"] = form
            subspaces = {"form": coordinates(x, form, len(x))} | subspaces
        spaces = {"full": (in_full, probed[draw])}
        for space, z in subspaces.items():
            spaces[space] = sorted_rdm(z), probe_accuracy(z, [concept], form, settings)[0]
        for space, (rdm, accuracy) in spaces.items():
            scores = {metric: rdm.rho(labels) for metric, labels in models.items()}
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
    jobs = [(features, at, design.form, labellings, settings) for at in range(features.depth)]
    layers = each(_layer_rows, jobs)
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
    z, ranks = fit.project(x), range(1, len(fit.basis) + 1)
    rhos = [sorted_rdm(z[:, :k]).rho(design.concept).rho for k in ranks]
    table = pd.DataFrame(
        {"k": ranks, "protocol": "paper", "value": rhos, "explained": fit.explained.cumsum()}
    )
    return Findings({"rank_sweep": table}, {"paper/fars_rank": single(rhos[: settings.k][-1])})


def _tsne(x: Matrix, seed: int) -> Float[np.ndarray, "row 2"]:
    from sklearn.manifold import TSNE  # slow to import, and only an analysis needs it

    return TSNE(metric="cosine", perplexity=min(30, len(x) / 4), random_state=seed).fit_transform(x)


def tsne_view(x: Matrix, design: Design, settings: Settings, space: str) -> Findings:
    """Figure 5, at one layer: in the `full` space, in `fars`, or in `fars_shuffled`, which is
    fitted to shuffled labels."""
    concept = design.concept
    if space == "fars_shuffled":
        concept = design.shuffled_concepts(np.random.default_rng(settings.seed))
    z = coordinates(x, concept, settings.k)
    if z.shape[1] < 2:
        raise InputError("the subspace has only one dimension")
    table = pd.DataFrame(_tsne(x if space == "full" else z, settings.seed), columns=["x", "y"])
    concepts, forms = np.take(design.concepts, concept), np.take(design.forms, design.form)
    return Findings({"tsne": table.assign(space=space, concept=concepts, form=forms)})
