"""Which rows a subspace is fitted on, and the choice of layer and k from those rows alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

import stats
from experiments.fars.design import PARTS, Activations, Design, RowMask
from stats.checks import Matrix, group_means
from stats.errors import InputError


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


def concept_coordinates(x: Matrix, design: Design, fitted: RowMask, k: int) -> Matrix:
    """Every row in the concept subspace of the `fitted` rows, which may have a rank below `k`."""
    if not fitted.any():
        raise InputError("a part of the instances has only one form")
    return stats.centroid_pca(x[fitted], design.concept[fitted]).project(x)[:, :k]


def centred_within_forms(x: np.ndarray, design: Design) -> np.ndarray:
    """Each row less the mean of its form, which takes no concept label."""
    form = np.unique(design.form, return_inverse=True)[1]
    rows = x.reshape(len(x), -1).astype(np.float64)
    return (rows - group_means(rows, form)[form]).reshape(x.shape)


def _separation(
    cosines: Float[np.ndarray, "row concept *k"], same_concept: Bool[np.ndarray, "row concept"]
) -> Float[np.ndarray, "*k"]:
    """How far a row's cosine to its own centroid exceeds the rest, in standard deviations."""
    spread = cosines.std(axis=(0, 1))
    margin = cosines[same_concept].mean(axis=0) - cosines.mean(axis=(0, 1))
    return margin / np.maximum(spread, 1e-12)


def _cosines_by_rank(rows: Matrix, centroids: Matrix) -> Float[np.ndarray, "row concept k"]:
    products = (rows[:, None] * centroids).cumsum(axis=-1)
    squares = (rows**2).cumsum(axis=-1)[:, None] * (centroids**2).cumsum(axis=-1)
    return products / np.sqrt(np.maximum(squares, 1e-300))


def choose(activations: Activations, design: Design, fitted: RowMask) -> Choice:
    """Choose by how well each form of the `fitted` rows finds the centroids of the other forms.

    With no two forms to compare, the middle layer and every rank are taken unseen.
    """
    concept = np.unique(design.concept[fitted], return_inverse=True)[1]
    if not concept.any():
        raise InputError("a part of the instances has fewer than two concepts in some forms")
    form = design.form[fitted]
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
    for layer in range(depth):
        x = activations[fitted, layer].astype(np.float64)
        for asked, others, codes, same_concept in comparisons:
            queries = x[asked]
            centroids = group_means(x[others], codes)
            norms = np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(centroids, axis=1))
            cosines = queries @ centroids.T / np.maximum(norms, 1e-300)
            full_scores[layer] += _separation(cosines, same_concept)
            subspace = stats.pca(centroids)
            by_rank = _cosines_by_rank(subspace.project(queries), subspace.project(centroids))
            scores = _separation(by_rank, same_concept)
            subspace_scores[layer] += np.pad(scores, (0, concept.max() - len(scores)), mode="edge")
    best_layer, rank_index = np.unravel_index(subspace_scores.argmax(), subspace_scores.shape)
    return Choice(int(best_layer), int(rank_index) + 1, int(full_scores.argmax()))
