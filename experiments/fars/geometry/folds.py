"""Which rows a subspace is fitted on, and the choice of layer and k from those rows alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

import stats
from experiments.fars.design import PARTS, Activations, Design, RowCodes, RowMask
from experiments.fars.geometry.features import Features
from stats.checks import Matrix, group_means
from stats.errors import InputError

_COSINES_AT_ONCE = 2**19  # so that a group of layers stays in a processor's cache


@dataclass(frozen=True)
class Fold:
    """Fit on one part of the instances, and score the other two.

    With a `hidden_form`, that form is left out of the fit too, and it alone is scored. All
    instances of a concept share their wording within a form, so a subspace that has seen the form
    can recognise the wording without holding anything that the forms have in common.
    """

    part: int
    hidden_form: int | None = None

    def fitted(self, design: Design) -> RowMask:
        return (design.part == self.part) & (design.form != self.hidden_form)

    def scored(self, design: Design) -> RowMask:
        other_parts = design.part != self.part
        if self.hidden_form is None:
            return other_parts
        return other_parts & (design.form == self.hidden_form)


def folds(design: Design, *, hide_form: bool) -> Iterator[Fold]:
    """A fold for each part, or for each part and hidden form, that has rows to score."""
    hidden_forms = range(len(design.forms)) if hide_form else [None]
    for part in range(PARTS):
        for form in hidden_forms:
            fold = Fold(part, form)
            if fold.scored(design).any():
                yield fold


@dataclass(frozen=True)
class Choice:
    """The best layer and rank of the concept subspace, and the best layer of the full space."""

    layer: int
    k: int
    full_layer: int


Choices = dict[Fold, Choice]
Views = Mapping[Fold, Matrix]
"""Every row's features under each fold's fit."""


def coordinates(
    x: Matrix, labels: RowCodes, k: int, fitted: RowMask | slice = slice(None)
) -> Matrix:
    """Every row in the labels' subspace of the `fitted` rows, which may have a rank below `k`."""
    if not len(labels[fitted]):
        raise InputError("a part of the instances has only one form")
    return stats.centroid_pca(x[fitted], labels[fitted]).project(x)[:, :k]


def centroid_mean(x: Matrix, design: Design, fitted: RowMask) -> Float[np.ndarray, " width"]:
    """The origin of `coordinates`."""
    concept = np.unique(design.concept[fitted], return_inverse=True)[1]
    return group_means(x[fitted], concept).mean(axis=0)


def centred_within_forms(x: np.ndarray, form: RowCodes) -> np.ndarray:
    """Each row less the mean of its form, which takes no concept label."""
    form = np.unique(form, return_inverse=True)[1]
    rows = x.reshape(len(x), -1).astype(np.float64)
    return (rows - group_means(rows, form)[form]).reshape(x.shape)


def _separation(
    cosines: Float[np.ndarray, "*choice row concept"],
    same_concept: Bool[np.ndarray, "row concept"],
) -> Float[np.ndarray, "*choice"]:
    """How far a row's cosine to its own centroid exceeds the rest, in standard deviations."""
    flat = cosines.reshape(*cosines.shape[:-2], -1)
    margin = flat[..., same_concept.ravel()].mean(axis=-1) - flat.mean(axis=-1)
    return margin / np.maximum(flat.std(axis=-1), 1e-12)


def _principal_coordinates(
    queries: Float[np.ndarray, "layer row width"],
    centroids: Float[np.ndarray, "layer concept width"],
) -> tuple[Float[np.ndarray, "layer k row"], Float[np.ndarray, "layer k concept"]]:
    """Both, along the centroids' principal directions. One past a layer's rank has only zeros."""
    shifted = centroids - centroids[:, :1]
    mean = shifted.mean(axis=1, keepdims=True)
    shifted -= mean
    squares, mixtures = np.linalg.eigh(shifted @ shifted.swapaxes(1, 2))
    squares, mixtures = squares[:, :0:-1, None], mixtures.swapaxes(1, 2)[:, :0:-1]
    if not (squares[:, 0] > 0).all():
        raise InputError(f"The {shifted.shape[1]} rows are all the same, so they span no subspace.")
    is_real = squares > 1e-14 * squares[:, :1]  # as `stats.pca` counts the rank
    lengths = np.sqrt(np.where(is_real, squares, 0))
    products = shifted @ (queries - centroids[:, :1] - mean).swapaxes(1, 2)
    return mixtures @ products / np.where(is_real, lengths, np.inf), mixtures * lengths


def _scores_by_rank(
    queries: Float[np.ndarray, "layer row width"],
    centroids: Float[np.ndarray, "layer concept width"],
    same_concept: Bool[np.ndarray, "row concept"],
) -> tuple[Float[np.ndarray, " layer"], Float[np.ndarray, "layer k"]]:
    """In the full space, and in the centroids' subspace of each rank."""
    lengths = (
        np.linalg.norm(queries, axis=2)[..., None] * np.linalg.norm(centroids, axis=2)[:, None]
    )
    in_full = queries @ centroids.swapaxes(1, 2) / np.maximum(lengths, 1e-300)
    rows, means = _principal_coordinates(queries, centroids)
    is_within = np.tri(rows.shape[1])[:, None]  # a product is quicker than a running sum
    by_rank = (is_within * rows.swapaxes(1, 2)[:, None]) @ means[:, None]
    by_rank /= np.sqrt(np.maximum((rows**2).cumsum(axis=1), 1e-150))[..., None]
    by_rank /= np.sqrt(np.maximum((means**2).cumsum(axis=1), 1e-150))[:, :, None]
    return _separation(in_full, same_concept), _separation(by_rank, same_concept)


def choose(activations: Activations, concept: RowCodes, form: RowCodes) -> Choice:
    """Choose by how well each form of these rows finds the centroids of the other forms.

    With no two forms to compare, the middle layer and every rank are taken unseen.
    """
    concept = np.unique(concept, return_inverse=True)[1]
    if not concept.any():
        raise InputError("a part of the instances has fewer than two concepts in some forms")
    depth = activations.shape[1]
    subspace_scores = np.zeros((depth, concept.max()))
    full_scores = np.zeros(depth)
    comparisons = []
    for held in np.unique(form):
        known, codes = np.unique(concept[form != held], return_inverse=True)
        asked = (form == held) & np.isin(concept, known)
        if len(known) > 1 and asked.any():
            comparisons.append((asked, form != held, codes, concept[asked, None] == known))
    if not comparisons:
        return Choice(depth // 2, int(concept.max()), depth // 2)
    step = max(1, _COSINES_AT_ONCE // (len(concept) * (concept.max() + 1) ** 2))
    for first in range(0, depth, step):
        layers = slice(first, first + step)
        x = np.ascontiguousarray(activations[:, layers].swapaxes(0, 1), np.float64)
        for asked, others, codes, same_concept in comparisons:
            centroids = group_means(x[:, others], codes)
            in_full, by_rank = _scores_by_rank(x[:, asked], centroids, same_concept)
            full_scores[layers] += in_full
            ranks = np.minimum(np.arange(concept.max()), by_rank.shape[1] - 1)
            subspace_scores[layers] += by_rank[:, ranks]
    best_layer, rank_index = np.unravel_index(subspace_scores.argmax(), subspace_scores.shape)
    return Choice(int(best_layer), int(rank_index) + 1, int(full_scores.argmax()))


def choose_in_folds(activations: Activations, design: Design, *, hide_form: bool) -> Choices:
    parts, choices = [design.part == part for part in range(PARTS)], {}
    # A part has a third of the rows, so a third of the coordinates hold them.
    narrow = [Features.of(activations[rows]).rotated for rows in parts]
    for fold in folds(design, hide_form=hide_form):
        fitted = fold.fitted(design)
        x = narrow[fold.part][fitted[parts[fold.part]]]
        choices[fold] = choose(x, design.concept[fitted], design.form[fitted])
    return choices
