"""Edits at several sites in one pass, for a variable that is held many times or fetched again."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.method.model import Model
from experiments.method.verdicts import DECODABLE, LEAST_MARGIN, Verdict
from stats.checks import Matrix
from stats.edits import Edit, Site
from stats.erasure import Eraser
from stats.inference import Interval
from stats.inputs import Inputs
from stats.subspace import Basis

JOINER = " + "  # of the positions in the name of a joint edit
_SPAN_ENDS = 5
_ANOTHER_DIRECTION = 0.1  # the sine of its angle to a subspace
SHARE_FOR_A_SPAN = 0.95
# Of a reversal of the model's choices. At 0.5 it can no longer choose, so this is half the way.
_MOST_HARM = 0.25
TOGETHER, NOT_NEEDED = "together", "not_needed"  # the causes of the verdicts that they decide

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
    edits: tuple[Edit, ...] = ()  # a model knows by these very objects where it can resume
    for site in sites:
        x = model.read(inputs, [site], under=edits)[site]
        fitted = [Erasure(site, at, fit(at, x[marks])) for at, marks in marked.items()]
        erasures += fitted
        edits += erasing(fitted, marked)
    return erasures


def carried_up(bases: Sequence[Basis]) -> list[Basis]:
    """The subspaces of rising layers of the stream, each widened by those below it, up to half the
    width. A layer's own mixes what it inherits with what it has just fetched. Once the first is
    edited, setting that mixture would change the second only in part."""
    widened = list(bases[:1])
    for basis in bases[1:]:
        beyond = widened[-1] - widened[-1] @ basis.T @ basis
        _, sines, directions = np.linalg.svd(beyond, full_matrices=False)
        room = max(0, basis.shape[1] // 2 - len(basis))
        widened.append(np.vstack([basis, directions[sines > _ANOTHER_DIRECTION][:room]]))
    return widened


def spans(sites: Sequence[Site], fewest: int) -> list[Sequence[Site]]:
    """Runs of at least so many neighbours among the sites, between a few evenly spaced ends."""
    ends = np.unique(np.linspace(0, len(sites) - 1, _SPAN_ENDS).round().astype(int))
    runs = [sites[first : last + 1] for first, last in combinations_with_replacement(ends, 2)]
    return [run for run in runs if len(run) >= fewest]


def smallest_set(
    sets: Sequence[Sequence[Site]], effects: Sequence[float], wanted: float
) -> Sequence[Site]:
    """Among those with the `wanted` effect. If none has it, the strongest."""
    enough = [at for at, effect in enumerate(effects) if effect >= min(wanted, max(effects))]
    return sets[min(enough, key=lambda at: (len(sets[at]), -effects[at]))]


def site_list(sites: Sequence[Site]) -> str:
    """
    >>> site_list([Site(3), Site(4)]), site_list([Site(8, "head", 10), Site(7, "head", 9)])
    ('3 4', '8.10 7.9')
    """
    return " ".join(str(at.layer) if at.head is None else f"{at.layer}.{at.head}" for at in sites)


def sites_in_words(listed: str) -> str:
    """
    >>> sites_in_words("3"), sites_in_words("2 3 4"), sites_in_words("8.6 7.9")
    ('layer 3', 'layers 2 to 4', 'heads 8.6 and 7.9')
    """
    *most, last = listed.split()
    noun = "head" if "." in last else "layer"
    if not most:
        return f"{noun} {last}"
    if noun == "layer" and 2 <= len(most) == int(last) - int(most[0]):
        return f"layers {most[0]} to {last}"
    return f"{noun}s {', '.join(most)} and {last}"


def together_table(
    position: str, sites: Sequence[Site], measures: Mapping[str, Interval]
) -> pd.DataFrame:
    """The rows of together.csv for one set of sites."""
    where = {"position": position, "part": sites[0].part, "sites": site_list(sites)}
    return pd.DataFrame(
        where | {"measure": name, "value": found.estimate, "low": found.low, "high": found.high}
        for name, found in measures.items()
    )


def judge_need(harm: pd.Series, beyond_shuffled: pd.Series) -> Verdict | None:
    """A test of equivalence, from two checks of a `complete` erasure at every layer. Their
    intervals must rule out that it hurts more than shuffled labels do, and that it leaves too
    little for that to show."""
    most = beyond_shuffled["high"]
    if not (harm["complete"] and harm["high"] < _MOST_HARM and most < LEAST_MARGIN):
        return None
    hurts = f"at most {most:.2f} more" if most >= 0.005 else "no more"
    erasing_it = f"erasing it from {sites_in_words(harm['sites'])}"
    why = f"it is not needed there: {erasing_it} hurts {hurts} than erasing shuffled labels"
    return Verdict(DECODABLE, NOT_NEEDED, why)
