"""Leave-K-out: does a subspace fitted to some concepts separate the others?"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import stats
from experiments.fars.design import Activations, Design, RowMask
from experiments.fars.geometry import fold_scores
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import Score
from experiments.fars.geometry.folds import Choice, Fold, concept_coordinates, folds
from experiments.fars.geometry.paper_subspaces import label_rho, probe_accuracy
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from experiments.workers import each
from stats.checks import Matrix, encode_classes, group_means
from stats.errors import InputError

_PAPER_CONCEPTS = 18


def _counts(design: Design, settings: Settings) -> list[int]:
    """The paper's numbers of concepts to leave out, scaled from its 18 to the design's."""
    counts = {count * len(design.concepts) // _PAPER_CONCEPTS for count in settings.left_out}
    if max(counts) < 2:
        raise InputError("it needs at least four concepts")
    return sorted(counts - {0, 1})


def _splits(
    design: Design, count: int, settings: Settings
) -> Iterator[tuple[int, Design, RowMask]]:
    rng = np.random.default_rng([settings.seed, count])
    for split in range(settings.splits):
        left, is_left = design.only(rng.choice(len(design.concepts), count, replace=False))
        yield split, left, is_left


def paper_leave_out(x: np.ndarray, design: Design, settings: Settings) -> Findings:
    """Table 11, at the layer that was best for all the concepts."""
    counts = _counts(design, settings)
    rows = []
    for count in counts:
        for split, left, is_left in _splits(design, count, settings):
            features = concept_coordinates(x, design, ~is_left, settings.k)[is_left]
            rho = label_rho(features, left.concept)
            concept = encode_classes(left.concept, len(features))
            (accuracy,) = probe_accuracy(features, [concept], left.form, settings)
            labels = {"left_out": count, "split": split, "protocol": "paper", "space": "fars"}
            rows += [
                labels | {"metric": "concept_rsa", "value": rho.rho, "ceiling": rho.ceiling},
                labels | {"metric": "probe", "value": accuracy},
            ]
    table = pd.DataFrame(rows).assign(features="trained")
    most = table[(table["left_out"] == counts[-1]) & (table["metric"] == "concept_rsa")]
    return Findings({"leave_out": table}, {"paper/left_out_rsa": single(most["value"].mean())})


def _views(
    activations: Activations,
    design: Design,
    is_left: RowMask,
    choices: dict[Fold, Choice],
    random: Mapping[int, Matrix],
) -> dict[str, list[tuple[Fold, Matrix]]]:
    """The left-out rows in a subspace that has seen neither their concepts nor the hidden form.

    `random` has every row's coordinates in a random subspace, for each chosen layer.
    """

    @cache  # folds that hide one form often choose one layer too
    def coordinates(layer: int, hidden_form: int) -> tuple[Matrix, Matrix]:
        x, drawn = activations[:, layer], random[layer]
        fitted = ~is_left & (design.form != hidden_form)
        fars = stats.centroid_pca(x[fitted], design.concept[fitted]).project(x[is_left])
        concept = np.unique(design.concept[fitted], return_inverse=True)[1]
        centred = drawn[is_left] - group_means(drawn[fitted], concept).mean(axis=0)
        rank = min(fars.shape[1], drawn.shape[1])
        return fars[:, :rank], centred[:, :rank]

    views: dict[str, list[tuple[Fold, Matrix]]] = {"fars": [], "random": []}
    for fold, choice in choices.items():
        for space, found in zip(views, coordinates(choice.layer, fold.hidden_form), strict=True):
            views[space].append((fold, found))
    return views


def _split_scores(
    activations: Activations,
    design: Design,
    split: tuple[Design, RowMask],
    choices: dict[Fold, Choice],
    random: Mapping[int, Matrix],
    settings: Settings,
) -> dict[str, dict[str, Score]]:
    """By space and metric."""
    left, is_left = split
    scored = {fold: choices[fold] for fold in folds(left, hide_form=True)}
    return {
        space: fold_scores.score_views(left, views, replace(settings, permutations=0))
        for space, views in _views(activations, design, is_left, scored, random).items()
    }


def controlled_leave_out(
    features: Features, design: Design, choices: dict[Fold, Choice], settings: Settings, name: str
) -> Findings:
    """Each fold reads the layer that it chose, and only pairs across instances are scored."""
    counts, width = _counts(design, settings), features.neurons.shape[2]
    splits = [(count, *split) for count in counts for split in _splits(design, count, settings)]
    rng, rank = np.random.default_rng(settings.seed), min(settings.k, width)
    bases = np.concatenate([stats.random_basis(rank, width, seed=rng) for _ in splits])
    drawn = {
        layer: np.split(features.neurons[:, layer] @ bases.T, len(splits), axis=1)
        for layer in {choice.layer for choice in choices.values()}
    }
    randoms = [{layer: parts[at] for layer, parts in drawn.items()} for at in range(len(splits))]
    found = each(
        _split_scores,
        (
            (features.rotated, design, split[2:], choices, random, settings)
            for split, random in zip(splits, randoms, strict=True)
        ),
    )
    rows = []
    by_concept = []
    for (count, split, left, _), spaces in zip(splits, found, strict=True):
        for space, scores in spaces.items():
            labels = {"left_out": count, "split": split, "protocol": "held_out", "space": space}
            for metric, score in scores.items():
                mean = score.values.mean()
                rows.append(labels | {"metric": metric, "value": mean, "ceiling": score.ceiling})
            if count == counts[-1]:
                values = zip(left.concepts, scores["concept_rsa"].values, strict=True)
                by_concept += [(space, concept, value) for concept, value in values]
    means = pd.DataFrame(by_concept, columns=["space", "concept", "value"])
    means = means.groupby(["space", "concept"])["value"].mean()
    evidence = {
        f"{name}/left_out_{space}": Measure(means[space].to_numpy(), null=0.0)
        for space in ("fars", "random")
    }
    return Findings({"leave_out": pd.DataFrame(rows).assign(features=name)}, evidence)
