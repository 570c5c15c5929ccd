"""Concept RSA and cross-form probing on rows that no fitted thing has seen.

The null shuffles concept labels among the blocks of each part. That leaves the centroids of a part,
and so every fitted basis, probe and choice of layer, the same but for their names: scoring again
under the shuffle equals refitting under it.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from experiments.fars.design import PARTS, Design
from experiments.fars.geometry.folds import Views
from experiments.fars.settings import Settings
from experiments.method.checks import Measure, unit_interval
from stats.errors import InputError
from stats.geometry.correlation import Rho, SortedRDM, label_ceiling, require_varying, unit_ranks
from stats.geometry.distances import cosine_distances, unit_rows
from stats.geometry.probes import Ridges
from stats.inference import p_value, shuffles

BlockSums = Float[np.ndarray, "block block"]


@dataclass(frozen=True)
class Score:
    """One value a concept, whose mean is the score, and the score under each permutation."""

    values: Float[np.ndarray, " concept"]
    null: Float[np.ndarray, " permutation"]
    ceiling: float = np.nan

    def measure(self, chance: float) -> Measure:
        """As evidence against `chance`, with the permutation test's p."""
        return Measure(self.values, chance, float(p_value(self.values.mean(), self.null)))

    def columns(self, settings: Settings) -> dict[str, float]:
        """For a table: the mean and its interval over concepts, the null, p and the ceiling."""
        interval = unit_interval(self.values, resamples=settings.resamples, seed=settings.seed)
        return {
            "value": interval.estimate,
            "low": np.maximum(interval.low, -1),
            "high": np.minimum(interval.high, 1),
            "null": self.null.mean(),
            "p": float(p_value(interval.estimate, self.null)),
            "ceiling": self.ceiling,
        }


def crossing_pairs(design: Design) -> Bool[np.ndarray, "row row"]:
    """Pairs that share neither a part (so no instance) nor a form (so no wording)."""
    return (design.part[:, None] != design.part) & (design.form[:, None] != design.form)


def directed_distances(design: Design, views: Views) -> Float[np.ndarray, "row row"]:
    """From each scored row to the rows of another part, in its fit on the third part."""
    cosines = np.ones((len(design.part),) * 2)
    for fold, features in views.items():
        others = np.flatnonzero(design.part != fold.part)
        directions, scored = unit_rows(features[others]), fold.scored(design)[others]
        is_next = design.part[others] == (fold.part + 1) % PARTS
        for side in (is_next, ~is_next):  # each of the other two parts, against the other
            queries = scored & side
            cosines[others[queries, None], others[~side]] = (
                directions[queries] @ directions[~side].T
            )
    return cosine_distances(cosines)


def held_out_rdm(design: Design, views: Views) -> Float[np.ndarray, "row row"]:
    """Distances between rows of two parts, each measured in the fit on the third."""
    distances = directed_distances(design, views)
    return (distances + distances.T) / 2


def pair_rsa(
    design: Design,
    distances: Float[np.ndarray, "row row"],
    pairs: Bool[np.ndarray, "row row"],
    settings: Settings,
) -> Score:
    """Spearman's rho between the distances of some ordered `pairs` and their concepts' RDM.

    Against a binary model, rho is a scaled sum of the ranks of the same-concept pairs. So a shuffle
    needs only the sums and the counts for each two blocks.
    """
    first, second = pairs.nonzero()
    blocks, total = len(design.concepts) * PARTS, len(first)
    same_count = int(np.count_nonzero(design.concept[first] == design.concept[second]))
    require_varying(0 < same_count < total, "model")
    cells, ranks = design.block[first] * blocks + design.block[second], distances[pairs]
    sums, counts = (
        same_concept_sum(design, np.bincount(cells, of, blocks**2).reshape(blocks, -1), settings)
        for of in (unit_ranks(ranks, "An RDM"), None)
    )

    def scale(same: Any) -> Any:
        spread = np.sqrt(same * (1 - same / total))
        return -1 / np.where(spread > 0, spread, np.inf)

    ceiling = label_ceiling(same_count, total)
    return Score(sums.values * scale(same_count), sums.null * scale(counts.null), ceiling)


def concept_rsa(design: Design, rdm: Float[np.ndarray, "row row"], settings: Settings) -> Score:
    """RSA against the concept labels, over pairs that share neither part nor form."""
    return pair_rsa(design, rdm, np.triu(crossing_pairs(design)), settings)


def views_rsa(design: Design, views: Views, settings: Settings) -> Score:
    return concept_rsa(design, held_out_rdm(design, views), settings)


def form_rsa(design: Design, rdm: Float[np.ndarray, "row row"]) -> Rho:
    """RSA against the form labels, over pairs from different parts, with no test."""
    return SortedRDM(rdm, design.part[:, None] < design.part).rho(design.form)


@lru_cache(maxsize=2)
def _same_concept_cells(count: int, draws: int, seed: int) -> Int[np.ndarray, "draw cell"]:
    """Under each shuffle, the flat indices of the pairs of blocks that are given one label."""
    part = np.arange(count * PARTS) % PARTS
    orders = shuffles(part, draws, np.random.default_rng(seed))
    members = np.argsort(orders, axis=1).reshape(draws, count, PARTS)
    cells = members[..., :, None] * len(part) + members[..., None, :]
    return cells.reshape(draws, count * PARTS**2)


def same_concept_sum(design: Design, sums: BlockSums, settings: Settings) -> Score:
    """The total of `sums` over pairs of blocks of one concept, by concept and under the null."""
    count = len(design.concepts)
    by_concept = np.einsum("cpcq->c", sums.reshape(count, PARTS, count, PARTS))
    if not settings.permutations:
        return Score(count * by_concept, np.empty(0))
    cells = _same_concept_cells(count, settings.permutations, settings.seed)
    return Score(count * by_concept, sums.take(cells).sum(axis=1))


def from_both_ends(shares: Float[np.ndarray, " concept"]) -> Float[np.ndarray, " concept"]:
    """One value a concept for a sum over pairs of concepts, given each one's share of that sum.

    A concept sits in both ends of its pairs, so it moves the sum twice as far as its share shows.
    """
    scaled = len(shares) * shares
    return 2 * scaled - scaled.mean()


def probe(design: Design, views: Views, settings: Settings) -> Score:
    """Fit on one form of the fold's part, and classify other forms of the other parts."""
    blocks = len(design.concepts) * PARTS
    votes = np.zeros((blocks, blocks))
    for fold, features in views.items():
        fitted, scored = fold.fitted(design), np.flatnonzero(fold.scored(design))
        sources = np.unique(design.form[fitted])
        if len(sources):
            trained = [np.flatnonzero(fitted & (design.form == source)) for source in sources]
            # Within a part, a concept is one block.
            named = Ridges(features, trained, scored, settings.alpha).predict(design.concept)
            cells = design.block[scored] * blocks + named * PARTS + fold.part
            crossing = cells[sources[:, None] != design.form[scored]]
            votes += np.bincount(crossing, minlength=votes.size).reshape(votes.shape)
    if not votes.any():
        raise InputError("no instance can be scored in another form than the fit's")
    # Every concept weighs the same, or always naming the largest would beat chance.
    totals = np.repeat(votes.reshape(len(design.concepts), -1).sum(axis=1), PARTS)[:, None]
    return same_concept_sum(design, votes / np.maximum(totals, 1) / len(design.concepts), settings)


def score_views(design: Design, views: Views, settings: Settings) -> dict[str, Score]:
    """Held-out concept RSA and probe accuracy, by the metric's name."""
    return {
        "concept_rsa": views_rsa(design, views, settings),
        "probe": probe(design, views, settings),
    }
