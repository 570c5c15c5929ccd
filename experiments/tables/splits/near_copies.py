"""Keep near-copies and twins together. A probe would know one from another, whatever the label."""

from itertools import pairwise

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.neighbors import NearestNeighbors

from experiments.method.examples import Codes, joined, linked
from experiments.tables.splits.links import LARGEST_SHARE, WORD

_NEIGHBOURS = 8
_SIMILARITIES = (0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)  # cosines of words and word pairs
_SURELY_COPIES = 0.8
_STAYING_APART = 0.9  # of the clusters


def with_near_copies(texts: pd.Series, groups: Codes) -> Codes:
    """The groups, joined where their texts are nearly the same.

    The texts of one template are alike too, but in every degree. So a loose likeness counts only
    if the clusters that it forms stay apart under a still looser one.
    """
    reader = TfidfVectorizer(token_pattern=WORD, ngram_range=(1, 2), sublinear_tf=True)
    words = reader.fit_transform(texts)
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(texts) - 1), metric="cosine")
    with config_context(working_memory=64):  # in MB. The default would take 2 GB for a large table.
        distances, neighbours = search.fit(words).kneighbors()

    def clusters(similarity: float) -> Codes:
        rows, ranks = np.nonzero(1 - distances >= similarity)
        return joined(groups, linked(rows, neighbours[rows, ranks], len(texts)))

    largest = max(LARGEST_SHARE * len(texts), np.bincount(groups).max())
    for looser, similarity in pairwise(_SIMILARITIES):
        found = clusters(similarity)
        stay_apart = clusters(looser).max() >= _STAYING_APART * found.max()
        if np.bincount(found).max() <= largest and (stay_apart or similarity >= _SURELY_COPIES):
            return found
    return groups
