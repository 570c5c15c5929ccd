"""Leave-K-out: does a subspace fitted to some concepts separate the others?"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import stats
from experiments.fars.design import Activations, Design, RowMask
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.fold_scores import score_views
from experiments.fars.geometry.folds import Choices, Views, centroid_mean, coordinates, folds
from experiments.fars.geometry.paper_subspaces import probe_accuracy, sorted_rdm
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from experiments.run_folder.files import where
from stats.checks import Matrix, encode_classes
from stats.errors import InputError

_PAPER_CONCEPTS = 18
_SPACES = ("fars", "random")


class _Split(NamedTuple):
    left_out: int
    number: int
    left: Design
    """Of the concepts that are left out."""
    is_left: RowMask

    def labels(self, protocol: str, space: str) -> dict[str, Any]:
        return {
            "left_out": self.left_out,
            "split": self.number,
            "protocol": protocol,
            "space": space,
        }


def _splits(design: Design, settings: Settings) -> Iterator[_Split]:
    """The paper's numbers of concepts to leave out are scaled from its 18 to the design's."""
    concepts = len(design.concepts)
    counts = {count * concepts // _PAPER_CONCEPTS for count in settings.left_out} - {0, 1}
    if not counts:
        raise InputError("it needs at least four concepts")
    for count in sorted(counts):
        rng = np.random.default_rng([settings.seed, count])
        for number in range(settings.splits):
            yield _Split(count, number, *design.only(rng.choice(concepts, count, replace=False)))


def paper_leave_out(x: np.ndarray, design: Design, settings: Settings) -> Findings:
    """Table 11, at the layer that was best for all the concepts."""
    rows = []
    for split in _splits(design, settings):
        features = coordinates(x, design.concept, settings.k, ~split.is_left)[split.is_left]
        rho = sorted_rdm(features).rho(split.left.concept)
        concept = encode_classes(split.left.concept, len(features))
        (accuracy,) = probe_accuracy(features, [concept], split.left.form, settings)
        labels = split.labels("paper", "fars")
        rows.append(labels | {"metric": "concept_rsa", "value": rho.rho, "ceiling": rho.ceiling})
        rows.append(labels | {"metric": "probe", "value": accuracy})
    table = pd.DataFrame(rows).assign(features="trained")
    most = where(table, left_out=table["left_out"].max(), metric="concept_rsa")
    return Findings({"leave_out": table}, {"paper/left_out_rsa": single(most["value"].mean())})


def _views(
    activations: Activations,
    design: Design,
    is_left: RowMask,
    choices: Choices,
    random: Mapping[int, Matrix],
) -> dict[str, Views]:
    """The left-out rows in a subspace that has seen neither their concepts nor the hidden form.

    `random` has every row's coordinates in a random subspace, for each chosen layer.
    """

    @cache  # folds that hide one form often choose one layer too
    def in_spaces(layer: int, hidden_form: int) -> dict[str, Matrix]:
        x, drawn = activations[:, layer], random[layer]
        fitted = ~is_left & (design.form != hidden_form)
        fars = stats.centroid_pca(x[fitted], design.concept[fitted]).project(x[is_left])
        centred = drawn[is_left] - centroid_mean(drawn, design, fitted)
        rank = min(fars.shape[1], drawn.shape[1])
        return {"fars": fars[:, :rank], "random": centred[:, :rank]}

    found = {fold: in_spaces(at.layer, fold.hidden_form) for fold, at in choices.items()}
    return {space: {fold: found[fold][space] for fold in found} for space in _SPACES}


def controlled_leave_out(
    features: Features, design: Design, choices: Choices, settings: Settings, name: str
) -> Findings:
    """Each fold reads the layer that it chose, and only pairs across instances are scored."""
    splits, width = list(_splits(design, settings)), features.neurons.shape[2]
    rng, rank = np.random.default_rng(settings.seed), min(settings.k, width)
    bases = np.concatenate([stats.random_basis(rank, width, seed=rng) for _ in splits])
    drawn = {
        layer: np.split(features.neurons[:, layer] @ bases.T, len(splits), axis=1)
        for layer in {choice.layer for choice in choices.values()}
    }
    rows, by_concept, unpermuted = [], [], replace(settings, permutations=0)
    for at, split in enumerate(splits):
        scored = {fold: choices[fold] for fold in folds(split.left, hide_form=True)}
        random = {layer: parts[at] for layer, parts in drawn.items()}
        for space, views in _views(features.rotated, design, split.is_left, scored, random).items():
            scores = score_views(split.left, views, unpermuted)
            for metric, score in scores.items():
                found = {"metric": metric, "value": score.values.mean(), "ceiling": score.ceiling}
                rows.append(split.labels("held_out", space) | found)
            if split.left_out == splits[-1].left_out:
                values = zip(split.left.concepts, scores["concept_rsa"].values, strict=True)
                by_concept += [(space, concept, value) for concept, value in values]
    means = pd.DataFrame(by_concept, columns=["space", "concept", "value"])
    means = means.groupby(["space", "concept"])["value"].mean()
    evidence = {
        f"{name}/left_out_{space}": Measure(means[space].to_numpy(), null=0.0) for space in _SPACES
    }
    return Findings({"leave_out": pd.DataFrame(rows).assign(features=name)}, evidence)
