"""Learn the subspace whose swap makes a model write what a program expects."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from experiments.method.fit import varying_axes
from experiments.method.model import Model
from stats.edits import Site
from stats.inputs import Inputs, Search
from stats.subspace import Basis

_HIGHEST_RANK = 128
_RATE = 0.3  # Adam's step, as a share of the size of the basis's entries
_RATE_FROM_A_START = 0.1  # larger steps would lose it


def learn_subspaces(
    model: Model,
    site: Site,
    base: Inputs,
    source: Float[np.ndarray, "mark width"],
    weights: Float[np.ndarray, " answer"],
    *,
    ranks_up_to: Callable[[int], list[int]],
    steps: int,
    pairs_a_step: int,
    seed: int,
    start: Basis | None = None,
) -> list[Basis]:
    """One of each rank, from `start` or else from random directions. It keeps to where the
    activations vary. Elsewhere it could write into a direction that the model reads but never uses
    itself."""
    width, rng = source.shape[1], np.random.default_rng([seed, site.layer])
    span = varying_axes(source)
    if not len(span):  # no swap can do anything
        span = np.eye(width)
    ranks = ranks_up_to(max(1, min(width // 2, _HIGHEST_RANK, len(span))))
    batches = rng.integers(len(base), size=(steps, pairs_a_step))
    columns, rate = rng.normal(size=(width, max(ranks))) / width**0.5, _RATE
    if start is not None:
        columns, rate = start.T, _RATE_FROM_A_START
    search = Search(
        site, source, len(base) * weights, columns, batches, rate / width**0.5, span.T @ span
    )
    return model.search(base, search, ranks)
