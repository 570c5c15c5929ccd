"""The paper's subspace analysis, fitted and scored on the same rows, and its floor."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from sklearn.manifold import TSNE

import stats
from experiments.fars.design import Activations, Design, RowCodes
from experiments.fars.settings import Settings
from experiments.method.checks import single
from experiments.method.findings import Findings
from experiments.run_folder.files import where
from stats.checks import Matrix
from stats.correlation import RSAResult
from stats.errors import InputError


def fars_coordinates(x: Matrix, concept: RowCodes, k: int) -> Matrix:
    """Every row in the top `k` principal directions of the concept centroids."""
    return stats.centroid_pca(x, concept).project(x)[:, :k]


def label_rho(rdm: Matrix, labels: RowCodes) -> RSAResult:
    """Spearman's rho between `rdm` and the labels' RDM, with no test."""
    return stats.rsa(rdm, stats.label_rdm(labels), permutations=0)


def probe_accuracy(
    x: Matrix | Activations, concept: RowCodes, form: RowCodes, settings: Settings
) -> Float[np.ndarray, "*layer"]:
    """Cross-form probe accuracy, averaged over every source and other target form."""
    return np.nanmean(stats.cross_form_probe(x, concept, form, alpha=settings.alpha), axis=(-2, -1))


def _layer_rows(
    x: Matrix, design: Design, shuffled: list[RowCodes], probed: np.ndarray, settings: Settings
) -> list[dict]:
    """Each space's scores at one layer, under the true labels (draw 0) and each shuffle.

    `probed` has the full space's probe accuracy for each draw.
    """
    fixed = {"full": x, "form": stats.centroid_pca(x, design.form).project(x)}
    rdms = {space: stats.rdm(features) for space, features in fixed.items()}
    rows = []
    for draw, concept in enumerate([design.concept, *shuffled]):
        fars = fars_coordinates(x, concept, settings.k)
        rdms["fars"] = stats.rdm(fars)
        for space, features in (fixed | {"fars": fars}).items():
            if draw and space == "form":
                continue
            results = {"concept_rsa": label_rho(rdms[space], concept)}
            if not draw:
                results["form_rsa"] = label_rho(rdms[space], design.form)
            scores = {name: (result.rho, result.ceiling) for name, result in results.items()}
            accuracy = (
                probed[draw]
                if space == "full"
                else probe_accuracy(features, concept, design.form, settings)
            )
            scores["probe"] = float(accuracy), np.nan
            rows += [
                {"space": space, "metric": metric, "draw": draw, "value": value, "ceiling": ceiling}
                for metric, (value, ceiling) in scores.items()
            ]
    return rows


def paper_subspaces(activations: Activations, design: Design, settings: Settings) -> Findings:
    """Tables 1 and 4 at every layer. `null` is the same analysis under shuffled labels."""
    if len(design.forms) < 2:
        raise InputError("they need two forms")
    rng = np.random.default_rng(settings.seed)
    refits = settings.refits if settings.controlled else 0
    shuffled = [design.shuffled_concepts(rng) for _ in range(refits)]
    labellings = [design.concept, *shuffled]
    probed = np.stack(
        [probe_accuracy(activations, concept, design.form, settings) for concept in labellings]
    )
    scores = pd.DataFrame(
        {"layer": layer, **row}
        for layer, x in enumerate(activations.swapaxes(0, 1))
        for row in _layer_rows(x.astype(np.float64), design, shuffled, probed[:, layer], settings)
    )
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
    rhos = [label_rho(stats.rdm(coordinates[:, :k]), design.concept).rho for k in ranks]
    table = pd.DataFrame(
        {"k": ranks, "protocol": "paper", "value": rhos, "explained": fit.explained.cumsum()}
    )
    return Findings({"rank_sweep": table}, {"paper/fars_rank": single(rhos[: settings.k][-1])})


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
    tables = []
    for space, (features, concept) in views.items():
        tsne = TSNE(metric="cosine", perplexity=min(30, len(x) / 4), random_state=settings.seed)
        table = pd.DataFrame(tsne.fit_transform(features), columns=["x", "y"])
        tables.append(
            table.assign(
                space=space,
                concept=np.take(design.concepts, concept),
                form=np.take(design.forms, design.form),
            )
        )
    return Findings({"tsne": pd.concat(tables, ignore_index=True)})
