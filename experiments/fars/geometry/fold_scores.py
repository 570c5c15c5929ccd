"""Concept RSA and cross-form probing on rows that no fitted thing has seen.

The null shuffles concept labels among the blocks of each part. That leaves the centroids of a part,
and so every fitted basis, probe and choice of layer, the same but for their names: scoring again
under the shuffle equals refitting under it.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float

import stats
from experiments.fars.design import PARTS, Design
from experiments.fars.geometry.folds import Fold
from experiments.fars.settings import Settings
from experiments.method.checks import Measure
from stats.checks import Matrix
from stats.correlation import RSAResult, rsa_by_label
from stats.distances import cosine_distances
from stats.errors import InputError
from stats.inference import p_value, shuffles
from stats.probes import ridge_predict

Views = Iterable[tuple[Fold, Matrix]]  # each fold, with every row's features under its fit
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


def crossing_pairs(design: Design) -> Bool[np.ndarray, "row row"]:
    """Pairs that share neither a part (so no instance) nor a form (so no wording)."""
    return (design.part[:, None] != design.part) & (design.form[:, None] != design.form)


def directed_distances(design: Design, views: Views) -> Float[np.ndarray, "row row"]:
    """From each scored row to the rows of another part, in its fit on the third part."""
    distances = np.zeros((len(design.part),) * 2)
    for fold, features in views:
        queries = fold.scored(design)
        others = design.part != fold.part
        across = design.part[queries, None] != design.part[others]
        distances[np.ix_(queries, others)] += across * cosine_distances(
            features[queries], features[others]
        )
    return distances


def held_out_rdm(design: Design, views: Views) -> Float[np.ndarray, "row row"]:
    """Distances between rows of two parts, each measured in the fit on the third."""
    distances = directed_distances(design, views)
    return (distances + distances.T) / 2


def concept_rsa(design: Design, rdm: Float[np.ndarray, "row row"], settings: Settings) -> Score:
    """RSA against the concept labels, over pairs that share neither part nor form."""
    pairs = crossing_pairs(design)
    result = stats.rsa(
        rdm,
        stats.label_rdm(design.concept),
        permutations=settings.permutations,
        blocks=design.block,
        strata=design.part,
        mask=pairs,
        seed=settings.seed,
    )
    return Score(rsa_by_label(rdm, design.concept, pairs), result.null, result.ceiling)


def form_rsa(design: Design, rdm: Float[np.ndarray, "row row"]) -> RSAResult:
    """RSA against the form labels, over pairs from different parts, with no test."""
    pairs = design.part[:, None] != design.part
    return stats.rsa(rdm, stats.label_rdm(design.form), permutations=0, mask=pairs)


def same_concept_sum(design: Design, sums: BlockSums, settings: Settings) -> Score:
    """The total of `sums` over pairs of blocks of one concept, by concept and under the null."""
    count = len(design.concepts)
    concept, part = np.divmod(np.arange(count * PARTS), PARTS)
    by_concept = np.bincount(concept, (sums * (concept[:, None] == concept)).sum(axis=1))
    orders = shuffles(part, settings.permutations, np.random.default_rng(settings.seed))
    members = np.argsort(orders, axis=1).reshape(-1, count, PARTS)  # the blocks given each label
    null = sums[members[..., :, None], members[..., None, :]].sum(axis=(1, 2, 3))
    return Score(count * by_concept, null)


def from_both_ends(shares: Float[np.ndarray, " concept"]) -> Float[np.ndarray, " concept"]:
    """One value a concept for a sum over pairs of concepts, given each one's share of that sum.

    A concept sits in both ends of its pairs, so it moves the sum twice as far as its share shows.
    """
    scaled = len(shares) * shares
    return 2 * scaled - scaled.mean()


def probe(design: Design, views: Views, settings: Settings) -> Score:
    """Fit on one form of the fold's part, and classify other forms of the other parts."""
    votes = np.zeros((len(design.concepts) * PARTS,) * 2)
    for fold, features in views:
        for source in np.unique(design.form[fold.fitted(design)]):
            train = fold.fitted(design) & (design.form == source)
            test = fold.scored(design) & (design.form != source)
            if not test.any():
                continue
            chosen = ridge_predict(
                features[train], design.block[train], features[test], settings.alpha
            )
            np.add.at(votes, (design.block[test], chosen), 1)
    if not votes.any():
        raise InputError("no instance can be scored in another form than the fit's")
    # Every concept weighs the same, or always naming the largest would beat chance.
    totals = np.repeat(votes.reshape(len(design.concepts), -1).sum(axis=1), PARTS)[:, None]
    return same_concept_sum(design, votes / np.maximum(totals, 1) / len(design.concepts), settings)


def score_views(design: Design, views: Views, settings: Settings) -> dict[str, Score]:
    """Held-out concept RSA and probe accuracy, by the metric's name."""
    views = list(views)
    return {
        "concept_rsa": concept_rsa(design, held_out_rdm(design, views), settings),
        "probe": probe(design, views, settings),
    }


def chance(metric: str, design: Design) -> float:
    """What a metric scores without information: 1 / concepts for a probe, and 0 for RSA."""
    return 1 / len(design.concepts) if metric.endswith("probe") else 0.0
