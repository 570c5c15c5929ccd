"""Whether two models' concept subspaces agree: CCA, and RSA between their centroids."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.spatial.distance import squareform

import stats
from experiments.fars.design import PARTS, Design, RowCodes, RowMask
from experiments.fars.geometry.fold_scores import (
    Score,
    crossing_pairs,
    from_both_ends,
    same_concept_sum,
)
from experiments.fars.geometry.folds import Views, centred_within_forms, coordinates
from experiments.fars.geometry.paper_subspaces import with_shuffles
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from stats.checks import Matrix, group_means, one_hot
from stats.errors import InputError
from stats.geometry.correlation import unit_ranks
from stats.inference import shuffles


@dataclass(frozen=True)
class Side:
    """What a comparison needs of one model."""

    best: Matrix
    """The activations at its best FARS layer."""
    views: Mapping[str, Views]
    """For `trained` and `untrained`, every row in each hidden-form fold's subspace."""


def _centroid_ranks(x: Matrix, concept: RowCodes) -> Float[np.ndarray, " pair"]:
    centroids = group_means(x, concept)
    return unit_ranks(squareform(stats.rdm(centroids - centroids.mean(axis=0))), "A centroid RDM")


def _in_sample(first: Matrix, second: Matrix, concept: RowCodes, k: int) -> dict[str, float]:
    x = coordinates(first, concept, k)
    y = coordinates(second, concept, k)
    return {
        "cca": stats.cca(x, y).correlations.mean(),
        "centroid_rsa": _centroid_ranks(x, concept) @ _centroid_ranks(y, concept),
    }


def _held_out_cca(first: Views, second: Views, design: Design, settings: Settings) -> Score:
    """Canonical correlations between one model's rows and the other's rows of the same concept.

    The paired rows differ in instance and form. Two models given the very same text agree on its
    form and its words, whatever subspace they are read in.
    """

    def within_forms(x: Matrix, rows: RowMask) -> Matrix:
        return centred_within_forms(x[rows], design.form[rows])

    sums, count = np.zeros((len(design.concepts) * PARTS,) * 2), 0
    crossing, blocks = crossing_pairs(design), one_hot(design.block)
    for fold, x in first.items():
        y, fitted, others = second[fold], fold.fitted(design), design.part != fold.part
        fit = stats.cca(within_forms(x, fitted), within_forms(y, fitted))
        u, v = within_forms(x, others) @ fit.x_weights, within_forms(y, others) @ fit.y_weights
        u, v = u / u.std(axis=0), v / v.std(axis=0)
        used = crossing[np.ix_(others, others)] & fold.scored(design)[others, None]
        products = (u @ v.T + v @ u.T) / (2 * u.shape[1])
        sums += blocks[others].T @ (products * used) @ blocks[others]
        count += (used & (design.concept[others, None] == design.concept[others])).sum()
    return same_concept_sum(design, sums / count, settings)


def _held_out_centroid_rsa(
    first: Views, second: Views, design: Design, settings: Settings
) -> Score:
    """One model's centroids in the hidden form against the other's in other forms and instances."""
    cells = len(np.unique(design.block * len(design.forms) + design.form))
    if cells < len(design.concepts) * PARTS * len(design.forms) or len(design.concepts) < 4:
        raise InputError(
            "it needs four concepts, each in every form in every third of its instances"
        )
    pairs = []
    for fold in first:
        hidden = design.form == fold.hidden_form
        for x, y in permutations((first[fold], second[fold])):
            for x_part, y_part in permutations(set(range(PARTS)) - {fold.part}):
                x_rows = (design.part == x_part) & hidden
                y_rows = (design.part == y_part) & ~hidden
                x_ranks = _centroid_ranks(x[x_rows], design.concept[x_rows])
                y_ranks = _centroid_ranks(y[y_rows], design.concept[y_rows])
                pairs.append([x_ranks, y_ranks])
    left, right = np.stack(pairs, axis=1)
    products = left.T @ right / len(pairs)
    count = len(design.concepts)
    values = from_both_ends(squareform(products.diagonal()).sum(axis=1) / 2)
    index = squareform(np.arange(len(products)))
    low, high = np.triu_indices(count, k=1)
    orders = shuffles(
        np.zeros(count, int), settings.permutations, np.random.default_rng(settings.seed)
    )
    null = products[np.arange(len(products)), index[orders[:, low], orders[:, high]]].sum(axis=1)
    return Score(values, null)


_HELD_OUT = {"cca": _held_out_cca, "centroid_rsa": _held_out_centroid_rsa}


def align(first: Side, second: Side, design: Design, settings: Settings) -> Findings:
    """CCA and centroid RSA between two models: in sample as in the paper, and held out."""
    if len(design.concepts) < 3:
        raise InputError("it needs three concepts")
    labellings = with_shuffles(design, settings)
    draws = pd.DataFrame(_in_sample(first.best, second.best, at, settings.k) for at in labellings)
    rows = []
    evidence: dict[str, Measure] = {}
    for metric, by_draw in draws.items():
        value, floor = by_draw.iloc[0], by_draw.iloc[1:].mean()
        labels = {"metric": metric, "protocol": "paper", "features": "trained"}
        no_interval = {"low": np.nan, "high": np.nan}
        rows.append(labels | {"value": value, **no_interval, "null": floor, "ceiling": 1.0})
        evidence[f"paper/{metric}"] = single(value, null=floor)
    findings = Findings({"alignment": pd.DataFrame(rows)}, evidence)
    core, _ = design.core

    def held_out(features: str, metric: str) -> Findings:
        compare, sides = _HELD_OUT[metric], (first.views[features], second.views[features])
        # Other instances and forms differ even in one model, so a copy of it scores far below 1.
        with_copy = [compare(side, side, core, settings) for side in sides]
        ceiling = float(np.sqrt(np.prod([max(each.values.mean(), 0) for each in with_copy])))
        score = replace(compare(*sides, core, settings), ceiling=ceiling)
        labels = {"metric": metric, "protocol": "held_out", "features": features}
        table = pd.DataFrame([labels | score.columns(settings)])
        scores = {metric: score, f"{metric}_first": with_copy[0], f"{metric}_second": with_copy[1]}
        measures = {f"{features}/{name}": each.measure(0.0) for name, each in scores.items()}
        higher = max((each.values for each in with_copy), key=np.mean)
        measures[f"{features}/{metric}_bar"] = Measure(higher / 2)
        return Findings({"alignment": table}, measures)

    for features in [name for name in first.views if name in second.views]:
        for metric in _HELD_OUT:
            findings.attempt(f"held-out {metric} ({features})", held_out, features, metric)
    return findings
