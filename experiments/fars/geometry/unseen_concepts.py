"""Leave-K-out: does a subspace fitted to some concepts separate the others?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

import stats
from experiments.fars.design import Activations, Design, RowMask
from experiments.fars.geometry import fold_scores
from experiments.fars.geometry.folds import Choice, Fold, concept_coordinates, folds
from experiments.fars.geometry.paper_subspaces import label_rho, probe_accuracy
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, single
from experiments.method.findings import Findings
from stats.checks import Matrix
from stats.errors import InputError
from stats.subspace import Basis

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
            rho = label_rho(stats.rdm(features), left.concept)
            accuracy = float(probe_accuracy(features, left.concept, left.form, settings))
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
    random: Basis,
) -> dict[str, list[tuple[Fold, Matrix]]]:
    """The left-out rows in a subspace that has seen neither their concepts nor the hidden form."""
    views: dict[str, list[tuple[Fold, Matrix]]] = {"fars": [], "random": []}
    for fold, choice in choices.items():
        x = activations[:, choice.layer]
        fitted = ~is_left & (design.form != fold.hidden_form)
        fit = stats.centroid_pca(x[fitted], design.concept[fitted])
        centred, basis = x[is_left] - fit.mean, fit.basis[: len(random)]
        views["fars"].append((fold, centred @ basis.T))
        views["random"].append((fold, centred @ random[: len(basis)].T))
    return views


def controlled_leave_out(
    activations: Activations,
    design: Design,
    choices: dict[Fold, Choice],
    settings: Settings,
    features: str,
) -> Findings:
    """Each fold reads the layer that it chose, and only pairs across instances are scored."""
    counts, width = _counts(design, settings), activations.shape[2]
    unpermuted = replace(settings, permutations=0)
    rng = np.random.default_rng(settings.seed)
    rows = []
    by_concept = []
    for count in counts:
        for split, left, is_left in _splits(design, count, settings):
            random = stats.random_basis(min(settings.k, width), width, seed=rng)
            scored = {fold: choices[fold] for fold in folds(left, hide_form=True)}
            for space, views in _views(activations, design, is_left, scored, random).items():
                scores = fold_scores.score_views(left, views, unpermuted)
                labels = {"left_out": count, "split": split, "protocol": "held_out", "space": space}
                for metric, score in scores.items():
                    mean = score.values.mean()
                    rows.append(
                        labels | {"metric": metric, "value": mean, "ceiling": score.ceiling}
                    )
                if count == counts[-1]:
                    values = zip(left.concepts, scores["concept_rsa"].values, strict=True)
                    by_concept += [(space, concept, value) for concept, value in values]
    means = pd.DataFrame(by_concept, columns=["space", "concept", "value"])
    means = means.groupby(["space", "concept"])["value"].mean()
    evidence = {
        f"{features}/left_out_{space}": Measure(means[space].to_numpy(), null=0.0)
        for space in ("fars", "random")
    }
    return Findings({"leave_out": pd.DataFrame(rows).assign(features=features)}, evidence)
