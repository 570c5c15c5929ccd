"""Edits at several sites in one pass, for a variable that is held many times or fetched again."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from experiments.method.model import Model
from stats.checks import Matrix
from stats.edits import Edit, Site
from stats.erasure import Eraser
from stats.inputs import Inputs

Marked = Mapping[str, Bool[np.ndarray, " mark"]]
"""For each position, which of some texts' marks belong to it."""


class Erasure(NamedTuple):
    site: Site
    position: str
    eraser: Eraser


def erasing(erasures: Sequence[Erasure], marked: Marked) -> tuple[Edit, ...]:
    return tuple(Edit.erase(site, eraser).only_at(marked[at]) for site, at, eraser in erasures)


def scrub(
    model: Model,
    inputs: Inputs,
    marked: Marked,
    sites: Sequence[Site],
    fit: Callable[[str, Matrix], Eraser],
) -> list[Erasure]:
    """An eraser for each site and position. `fit` gets the activations there as the erasers of the
    lower sites leave them, and so removes what the model has fetched again since.

    This is the concept scrubbing of Belrose et al., "LEACE: Perfect linear concept erasure in
    closed form".
    """
    erasures: list[Erasure] = []
    for site in sites:
        x = model.read(inputs, [site], under=erasing(erasures, marked))[site]
        erasures += [Erasure(site, at, fit(at, x[marks])) for at, marks in marked.items()]
    return erasures
