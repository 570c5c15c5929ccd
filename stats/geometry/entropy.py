"""How evenly each neuron responds across forms."""

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.special import entr

from stats.checks import Labels, as_numpy, encode, finite, group_means, real_number
from stats.errors import InputError


def format_entropy(x: ArrayLike, forms: Labels) -> Float[np.ndarray, "*layer width"]:
    """−Σ p log p for each neuron, where p is its mean absolute activation by form, normalised.

    `x` is `[row, width]` or `[row, layer, width]`. A neuron that is always zero gets 0, so that it
    never counts as format-agnostic.

    >>> format_entropy([[1, 3], [-1, 0]], ["en", "code"]).round(3).tolist()
    [0.693, 0.0]
    """
    x = as_numpy(x, "x")
    axes = ("row", "layer", "column") if x.ndim == 3 else ("row", "column")
    x = finite(x, "x", *axes)
    means = group_means(np.abs(x).reshape(len(x), -1), encode(forms, len(x), "forms"))
    if len(means) < 2:
        raise InputError("Entropy across forms needs at least two forms.")
    totals = means.sum(axis=0)
    return entr(means / np.where(totals > 0, totals, 1)).sum(axis=0).reshape(x.shape[1:])


def agnostic_neurons(
    entropy: Float[np.ndarray, "layer width"], percentile: float = 90.0
) -> Bool[np.ndarray, "layer width"]:
    """The neurons above a percentile of entropy, taken over all layers pooled.

    A percentile within each layer would mark the same share of every layer.
    """
    entropy = finite(entropy, "entropy", "layer", "neuron")
    return entropy > np.percentile(entropy, real_number(percentile, "percentile", 0, 100))
