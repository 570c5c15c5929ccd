"""One-layer stand-ins for a model that know how a text is spelled, and nothing of what it means."""

import re
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Float

from stats.errors import InputError

Features = Float[np.ndarray, "text 1 feature"]

# Characters, words, numbers, digits, letters, signs and lines.
_COUNTED = (r"(?s).", r"\S+", r"\d+", r"\d", r"[^\W\d_]", r"[^\w\s]", r"\n")


def ngram_features(texts: Sequence[str]) -> Features:
    """Character n-grams, weighted by TF-IDF."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # slow, and a rerun needs none

    counter = TfidfVectorizer(
        analyzer="char", ngram_range=(1, 4), min_df=2, max_features=4096, sublinear_tf=True
    )
    try:
        return counter.fit_transform(texts).toarray()[:, None, :]
    except ValueError as error:
        raise InputError("no two texts share a character") from error


def digit_blind_features(texts: Sequence[str]) -> Features:
    """N-grams with every digit written 0, so that new numbers look like the old ones."""
    return ngram_features([re.sub(r"\d", "0", text) for text in texts])


def count_features(texts: Sequence[str]) -> Features:
    """The logarithms of a few counts and lengths, standardised."""
    counts = np.log1p([[len(re.findall(kind, text)) for kind in _COUNTED] for text in texts])
    varying = counts[:, np.ptp(counts, axis=0) > 0]
    if not varying.size:
        raise InputError("all texts have the same counts and lengths")
    return ((varying - varying.mean(axis=0)) / varying.std(axis=0))[:, None, :]


SPELLINGS: dict[str, Callable[[Sequence[str]], Features]] = {
    "character n-grams": ngram_features,
    "digit-blind n-grams": digit_blind_features,
    "counts and lengths": count_features,
}
