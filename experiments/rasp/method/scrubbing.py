"""Erase a variable from every layer before the last, so that no later one can make up for it."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from experiments.method.checks import Evidence, by_unit, check_table
from experiments.method.controls import Erasers
from experiments.method.examples import FIT, Codes
from experiments.method.findings import Findings
from experiments.method.intervene import all_correct
from experiments.method.model import Model
from experiments.method.together import Erasure, erasing, scrub, site_list, together_table
from experiments.method.verdicts import LEAST_MARGIN
from experiments.rasp.examples.sample import Dependents, Sample, without_markers
from experiments.rasp.method.verdicts import REORDERED, SCRUBBING_CHECKS, SHUFFLES
from experiments.rasp.plans.steps import SCRUBBED
from stats.checks import Matrix
from stats.edits import Site
from stats.erasure import Eraser
from stats.inference import p_value, sign_flip_p

_FEWEST_SHUFFLES = 5
_MATCHED_DRAWS = 10
_MATCHING = 3  # a stream of random subspaces

Correct = Float[np.ndarray, "draw dependent"]


class Scrubbing:
    """Of one variable, at the positions where the program reads it."""

    def __init__(
        self, model: Model, sample: Sample, dependents: Dependents, sites: Sequence[Site]
    ) -> None:
        self._model, self._sample, self._dependents, self._sites = model, sample, dependents, sites
        self._fit = sample.rows(FIT)
        self._inputs = sample.inputs.take(range(sample.groups[self._fit].max() + 1))
        self._at_place = sample.at_place[: self._inputs.mark_starts[-1]]
        self._is_complete = True

    def _erasers(self, x: Matrix, labels: Codes) -> Erasers:
        """`x` has all the positions of the place."""
        sample = self._sample
        rows = np.zeros((len(sample.labels), x.shape[1]), x.dtype)
        rows[self._fit] = x[np.cumsum(self._at_place)[sample.marks[self._fit]] - 1]
        apart = sample.apart_from_correlates(rows, labels)
        return Erasers(apart[self._fit], sample.variable, sample.seed)

    def _scrub(
        self, labels: Codes, on_fit: Callable[[Erasers, Eraser], None] = lambda *_: None
    ) -> list[Erasure]:
        def fit(_: str, x: Matrix) -> Eraser:
            erasers = self._erasers(x, labels)
            whole = erasers.leace(without_markers(labels, self._sample.seed))
            eraser = whole.top(erasers.width // 2)  # more would break any model
            self._is_complete &= eraser.rank == whole.rank
            on_fit(erasers, eraser)
            return eraser

        return scrub(self._model, self._inputs, {"": self._at_place}, self._sites, fit)

    def _reordered(self, draw: int) -> list[Erasure]:
        labels = self._sample.labels[self._fit]

        def fit(_: str, x: Matrix) -> Eraser:
            return self._erasers(x, labels).reordered(labels, draw).top(x.shape[1] // 2)

        return scrub(self._model, self._inputs, {"": self._at_place}, self._sites, fit)

    def _controls(self, draw: Callable[[int], list[Erasure]], most: int, erased: float) -> Correct:
        """A few draws show how much harm any such erasure does. The others can only add to a
        finding of use, so they run while the variable's own erasure beats them all."""
        found: list[Correct] = []
        for number in range(most):
            if number >= _FEWEST_SHUFFLES and min(map(np.mean, found)) <= erased:
                break
            found.append(self._correct([draw(number)]))
        return np.vstack(found)

    def _correct(self, draws: Sequence[Sequence[Erasure]]) -> Correct:
        inputs, outcomes, scored, _ = self._dependents
        everywhere = {"": np.ones(inputs.mark_starts[-1], bool)}
        edits = [erasing(erasures, everywhere) for erasures in draws]
        return all_correct(inputs, outcomes)(self._model, edits)[:, scored].astype(float)

    def _checks(self, found: dict[str, Correct]) -> tuple[Evidence, pd.DataFrame]:
        units, seed, erased = self._dependents.texts, self._sample.seed, found["erased"].mean()
        evidence = {name: by_unit(draws.mean(axis=0), units) for name, draws in found.items()}
        # Erasers differ among themselves, which a test over texts alone would miss.
        p = {
            name: float(p_value(-erased, -found[name].mean(axis=1)))
            for name in found.keys() & {"shuffled", REORDERED}
        }
        margins = found["variance_matched"].mean(axis=1) - erased
        p["variance_matched"] = sign_flip_p(margins, seed=seed)
        evidence |= {name: replace(evidence[name], p=value) for name, value in p.items()}
        return evidence, check_table(SCRUBBING_CHECKS, evidence, seed)

    def run(self) -> Findings:
        sample, matched = self._sample, []

        def match(erasers: Erasers, eraser: Eraser) -> None:
            draws = [eraser] * _MATCHED_DRAWS  # for one that has nothing to erase
            if eraser.rank:
                draws = erasers.variance_matched(eraser, _MATCHED_DRAWS, _MATCHING)
            matched.append(draws)

        labels = sample.labels[self._fit]
        erasures = self._scrub(labels, match)
        # What tells BOS or EOS from the other values stays, and may be all that the model needs.
        # So does any code of an ordered variable's values that is not smooth.
        is_whole = not sample.ordered and (without_markers(labels, sample.seed) == labels).all()
        is_complete = self._is_complete and is_whole
        randoms = [
            [
                erasure._replace(eraser=eraser)
                for erasure, eraser in zip(erasures, draw, strict=True)
            ]
            for draw in zip(*matched, strict=True)
        ]
        intact, erased, equal_variance = np.split(self._correct([[], erasures, *randoms]), [1, 2])
        could_be_used = min(intact.mean(), equal_variance.mean()) - erased.mean() >= LEAST_MARGIN
        most = SHUFFLES if could_be_used and not sample.is_trivial else _FEWEST_SHUFFLES
        shuffled = self._controls(
            lambda draw: self._scrub(sample.shuffled_alike(draw)), most, erased.mean()
        )
        found = {
            "intact": intact,
            "erased": erased,
            "shuffled": shuffled,
            "variance_matched": equal_variance,
        }
        if sample.ordered:
            found[REORDERED] = self._controls(self._reordered, most, erased.mean())
        evidence, checks = self._checks(found)
        measures = {
            name: measure.interval(sample.seed)
            for name, measure in evidence.items()
            if name != REORDERED
        }
        about = {
            "sites": site_list(self._sites),
            "complete": is_complete,
            "shuffles": len(shuffled),
        }
        table = together_table(sample.place, self._sites, measures)
        return Findings({SCRUBBED: table, "scrubbing_checks": checks.assign(**about)})


def scrub_variable(model: Model, sample: Sample, dependents: Dependents) -> Findings:
    """Nothing is found for a constant, nor in a model of one block."""
    sites = [Site(layer) for layer in range(model.depth - 1)]
    if not sites or not np.ptp(sample.labels[sample.rows(FIT)]):
        return Findings()
    return Scrubbing(model, sample.with_markers, dependents, sites).run()
