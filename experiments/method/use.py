"""The test of use: does erasing a variable hurt more than erasures that had the same freedom?

The erasure is LEACE, which is fitted from the labels alone and in closed form. So the whole choice
of layer and rank can be repeated under shuffled labels.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from experiments.method.checks import Measure
from experiments.method.controls import Effort, Erasers, Erasure
from experiments.method.examples import Column, Trials
from experiments.method.model import Model
from experiments.method.probe import Row
from experiments.method.scorer import score_erasures
from experiments.method.verdicts import (
    BEATS_SHUFFLES,
    ERASURE_CHECKS,
    SHUFFLES,
    check_table,
    near_width,
)
from stats.inference import p_value, sign_flip_p

_RANDOM_DRAWS = 10
_MATCHED_DRAWS = 20
_CHOOSING_DRAWS = 2
_CHOOSING, _VERDICT = 0, 2  # streams of random subspaces
_SHUFFLING = 100  # the shuffles from this one on are rivals, and earlier ones are random controls

ByLayer = Mapping[int, Erasure]
"""Whole erasures under one labelling."""


class Choice(NamedTuple):
    layer: int
    method: str
    rank: int


class UseTrials(NamedTuple):
    validation: Trials
    test: Trials
    longer: Trials | None


class UseTest:
    """Of one variable. `shuffled` gives the labels under each numbered shuffle."""

    def __init__(
        self,
        model: Model,
        erasers: Mapping[int, Erasers],
        shuffled: Callable[[int], Column],
        trials: UseTrials,
        effort: Effort,
    ) -> None:
        self._model, self._erasers, self._shuffled = model, erasers, shuffled
        self._trials, self._effort = trials, effort
        self._controls = [self._fit(shuffled(draw)) for draw in range(_CHOOSING_DRAWS)]
        self._ceilings: dict[tuple[str, int, int], float] = {}

    def _fit(self, labels: Column) -> ByLayer:
        return {layer: erasers.leace(labels) for layer, erasers in self._erasers.items()}

    def _margins(
        self, split: str, layer: int, whole: Erasure, ranks: Sequence[int]
    ) -> dict[int, tuple[float, float]]:
        """By rank: how much more the erasure hurts than the worst of its controls, and what it
        leaves. The controls that do not depend on the labelling are scored once."""
        groups = {}
        for rank in ranks:
            erasure = whole.top(rank)
            matched = self._erasers[layer].variance_matched(erasure, 1, _CHOOSING)
            groups["erased", rank] = [erasure, *matched]
            if (split, layer, rank) not in self._ceilings:
                randoms = [control[layer].top(rank) for control in self._controls]
                groups["controls", rank] = [whole.top(0), *randoms]
        correct = score_erasures(self._model, getattr(self._trials, split), layer, groups)
        margins = {}
        for rank in ranks:
            if ("controls", rank) in correct:
                intact, *random = correct["controls", rank].mean(axis=1)
                self._ceilings[split, layer, rank] = min(intact, float(np.mean(random)))
            erased, equal_variance = correct["erased", rank].mean(axis=1)
            margins[rank] = min(self._ceilings[split, layer, rank], equal_variance) - erased, erased
        return margins

    def _choose(self, wholes: ByLayer) -> Choice | None:
        """The erasure with the widest margin. A tie goes to more damage, then to a lower rank."""
        merits = {}
        for layer, whole in wholes.items():
            swept = self._effort.ranks(whole.eraser.rank)
            ranks = [rank for rank in swept if not near_width(rank, self._erasers[layer].width)]
            if ranks:
                for rank, (margin, left) in self._margins(
                    "validation", layer, whole, ranks
                ).items():
                    merits[Choice(layer, "leace", rank)] = (margin, -left, -rank)
        return max(merits, key=merits.__getitem__, default=None)

    def _tested_margin(self, wholes: ByLayer, choice: Choice | None) -> float:
        if choice is None:
            return 0.0
        layer, _, rank = choice
        return self._margins("test", layer, wholes[layer], [rank])[rank][0]

    def _against_shuffles(self, wholes: ByLayer, choice: Choice) -> Row:
        """One shuffle that does as well already puts p above 0.05, so the rest are not run."""
        margin = self._tested_margin(wholes, choice)
        rivals: list[float] = []
        while len(rivals) < SHUFFLES and all(rival < margin for rival in rivals):
            shuffled = self._fit(self._shuffled(_SHUFFLING + len(rivals)))
            rivals.append(self._tested_margin(shuffled, self._choose(shuffled)))
        return {
            "check": BEATS_SHUFFLES,
            "measure": "margin",
            "rival": "shuffled_margin",
            "value": margin,
            "baseline": max(rivals),
            "margin": margin - max(rivals),
            "p": float(p_value(margin, np.array(rivals))),
            "passed": max(rivals) < margin,
            "draws": len(rivals),
            "draws_as_harmful": int(max(rivals) >= margin),
        }

    def _against_controls(self, erasure: Erasure, layer: int, seed: int) -> pd.DataFrame:
        erasers, rank = self._erasers[layer], erasure.eraser.rank
        # LEACE projects obliquely, which can do far more harm than an orthogonal projection. So its
        # random control is LEACE itself, under shuffled labels.
        draws = range(_CHOOSING_DRAWS, _CHOOSING_DRAWS + _RANDOM_DRAWS)
        groups = {
            "erased": [erasure],
            "intact": [erasure.top(0)],
            "random": [erasers.leace(self._shuffled(draw)).top(rank) for draw in draws],
            "variance_matched": erasers.variance_matched(erasure, _MATCHED_DRAWS, _VERDICT),
        }
        found = score_erasures(self._model, self._trials.test, layer, groups)
        longer = dict.fromkeys(groups, np.nan)
        if self._trials.longer:
            scored = score_erasures(self._model, self._trials.longer, layer, groups)
            longer = {name: correct.mean() for name, correct in scored.items()}
        evidence, details = {}, {}
        for name, correct in found.items():
            margins = correct.mean(axis=1) - found["erased"].mean()
            # Subspaces differ among themselves, which a test over texts alone would miss.
            p = sign_flip_p(margins, seed=seed) if len(margins) > 1 else np.nan
            evidence[name] = Measure(correct.mean(axis=0), p=p)
            details[name] = {
                "draws": len(margins),
                "draws_as_harmful": int((margins <= 0).sum()),
                "control_variance_removed": np.mean([*map(erasers.variance_removed, groups[name])]),
                "longer_value": longer[name],
                "longer_baseline": longer["erased"],
            }
        table = check_table(ERASURE_CHECKS, evidence, seed)
        return table.join(pd.DataFrame(details.values(), index=[*details]), on="measure")

    def run(
        self, labels: Column, seed: int, *, with_shuffles: bool = True
    ) -> tuple[Choice, Erasure, pd.DataFrame] | None:
        """The chosen erasure and its checks, or None if there is nothing to erase. The shuffles
        run only if every other check passes."""
        wholes = self._fit(labels)
        choice = self._choose(wholes)
        if choice is None:
            return None
        erasure = wholes[choice.layer].top(choice.rank)
        checks = self._against_controls(erasure, choice.layer, seed)
        if with_shuffles and checks["passed"].all():
            last = pd.DataFrame([self._against_shuffles(wholes, choice)])
            checks = pd.concat([checks, last], ignore_index=True)
        removed = self._erasers[choice.layer].variance_removed(erasure)
        return choice, erasure, checks.assign(variance_removed=removed, **choice._asdict())
