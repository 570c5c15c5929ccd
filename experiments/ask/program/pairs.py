"""Which row lends a variable's value to which, and what the program then expects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.ask.program.running import AnswerSet, Traced
from experiments.method.checks import FEWEST_UNITS
from experiments.method.examples import FIT, SPLIT_NAMES, TEST, VALIDATION, Examples, Rows
from experiments.method.interchange.verdicts import EXCEPTIONS, NO_CHANGE, TOO_FEW_CHANGES
from experiments.method.pairs import Outcomes
from experiments.method.verdicts import ONLY_OUTPUT
from experiments.tables.rivals import are_one
from experiments.tables.splits.lookups import lookup_accuracy

_MOST_BASES, _SOURCES_A_BASE = 512, 32
_PAIRS = {FIT: 256, VALIDATION: 48, TEST: 96}  # that should change, or else one for each base
_SPECIAL_PAIRS = 64
_TIED = 0.75  # of the rows with an answer
_UNUSUAL = 0.6  # of an answer's share among the rows of the value that gives it most often


@dataclass(frozen=True, kw_only=True)
class RowPairs(Outcomes):
    """Among the rows of a table. Each has one outcome, the answer."""

    base: Rows
    source: Rows
    wrong_source: Rows
    expected: Sequence[AnswerSet]
    is_tied: Bool[np.ndarray, " outcome"]
    """Whether in the table, the base's answer all but gives its value away."""

    @property
    def changing(self) -> "RowPairs":
        """Those pairs come first."""
        return RowPairs(
            **{name: values[: self.changed.sum()] for name, values in vars(self).items()}
        )


class _Offer(NamedTuple):
    base: int
    source: int
    answer: AnswerSet
    """The program's, with the source's value."""


class Pairing:
    """Of one variable. A source comes from its base's split."""

    def __init__(self, traced: Traced, name: str, design: Examples, others: Sequence[str]) -> None:
        """`others` are the variables that are not computed from this one."""
        self._traced, self._name, self._design, self._others = traced, name, design, others
        self._values, self._classes = traced.labels[name], design.as_classes.labels
        self._answers = traced.answer_codes
        shares = pd.crosstab(self._answers, self._classes, normalize="index")
        self._is_tied = (shares.max(axis=1) > _TIED).to_numpy()[self._answers]
        self._rng = np.random.default_rng(design.seed)
        self._offers = {split: self._offer(design.rows(split), design.all_rows) for split in _PAIRS}

    def _offer(self, bases: Rows, among: Rows) -> list[_Offer]:
        offers, rng, splits = [], self._rng, self._design.splits
        for base in rng.permutation(bases)[:_MOST_BASES].tolist():
            sources = rng.permutation(among[splits[among] == splits[base]])[:_SOURCES_A_BASE]
            for source in sources[sources != base].tolist():
                offers.append(_Offer(base, source, self._traced.swapped(self._name, base, source)))
        return offers

    def _differs(self, offer: _Offer) -> bool:
        return self._values[offer.base] != self._values[offer.source]

    def _changed(self, offer: _Offer) -> AnswerSet:
        return offer.answer - self._traced.answers[offer.base]

    def _beyond_source(self, offer: _Offer) -> AnswerSet:
        return self._changed(offer) - self._traced.answers[offer.source]

    def _is_enough(self, news: Callable[[_Offer], AnswerSet]) -> bool:
        bases = {split: [at.base for at in own if news(at)] for split, own in self._offers.items()}
        return all(bases.values()) and len(set(self._design.groups[bases[TEST]])) >= FEWEST_UNITS

    @cached_property
    def obstacle(self) -> str:
        """Where the expected answer is always the source's, copying the output would pass. So it
        would where the variable is the answer under another name."""
        is_answer = are_one(self._answers, self._design.labels)
        if not is_answer and self._is_enough(self._beyond_source):
            return ""
        if self._is_enough(self._changed):
            return ONLY_OUTPUT
        changes = any(self._changed(at) for own in self._offers.values() for at in own)
        return TOO_FEW_CHANGES if changes else NO_CHANGE

    def _news(self, offer: _Offer) -> AnswerSet:
        """The answers that would show that a swap has worked."""
        return self._changed(offer) if self.obstacle else self._beyond_source(offer)

    def _staying(self, offers: Sequence[_Offer]) -> list[_Offer]:
        """The hardest kind that there are enough of. There the source has another value, and
        differs in what the answer does depend on."""
        answers = self._traced.answers
        staying = [at for at in offers if at.answer == answers[at.base]]

        def others_matter(offer: _Offer) -> bool:
            swapped = (self._traced.swapped(name, *offer[:2]) for name in self._others)
            return any(answer - offer.answer for answer in swapped)

        differing = list(filter(self._differs, staying))
        unlike = [at for at in staying if answers[at.source] != at.answer]
        for kind in (list(filter(others_matter, differing)), differing, unlike):
            if len({at.base for at in kind}) >= FEWEST_UNITS:
                return kind
        return staying

    def _spread(self, offers: Sequence[_Offer], count: int) -> list[_Offer]:
        """Evenly over the values and then over the bases. Otherwise damage, which leaves the
        commonest answer, could be right most of the time."""
        bases = pd.Series([at.base for at in offers], dtype=int)
        bases = bases.iloc[np.argsort(bases.groupby(bases).cumcount().to_numpy(), kind="stable")]
        turns = bases.groupby(self._classes[bases]).cumcount().sort_values(kind="stable")
        return [offers[at] for at in turns.index[:count]]

    def _wrong_source(self, offer: _Offer, among: Sequence[_Offer]) -> int:
        """One for which the program expects something else, with a third value if any has one."""
        wrong = [at for at in among if at.answer.isdisjoint(self._news(offer))]
        wrong = list(filter(self._differs, wrong)) or wrong
        return wrong[0].source if wrong else offer.base

    def _pairs(
        self, offers: Sequence[_Offer], count: int, staying: Sequence[_Offer] = ()
    ) -> RowPairs:
        changing = self._spread(list(filter(self._news, offers)), count)
        is_telling = any(map(self._differs, staying))  # a source of the same value tells less
        chosen = [*changing, *self._spread(staying, count if is_telling else count // 4)]
        of_base: dict[int, list[_Offer]] = {}
        for offer in offers:
            of_base.setdefault(offer.base, []).append(offer)
        base = np.array([at.base for at in chosen], int)
        changed = np.arange(len(chosen)) < len(changing)
        return RowPairs(
            base=base,
            source=np.array([at.source for at in chosen], int),
            wrong_source=np.array([self._wrong_source(at, of_base[at.base]) for at in chosen], int),
            expected=[self._news(at) or at.answer for at in chosen],
            is_tied=self._is_tied[base],
            changed=changed,
            kept=~changed,
            units=self._design.groups[base],
        )

    def _exceptions(self) -> Rows:
        """The rows whose answer usually goes with another value. A correlate of what the model
        uses works on all the other rows."""
        answers = self._answers
        if lookup_accuracy(answers, self._design) is None:
            return np.array([], int)
        shares = pd.crosstab(self._classes, answers, normalize="index")
        is_unusual = (shares < _UNUSUAL * shares.max()).to_numpy()
        is_exception = is_unusual[shares.index.get_indexer(self._classes), answers]
        return np.flatnonzero(is_exception)

    def sets(self) -> dict[str, RowPairs]:
        """For each split, and for any exceptions."""
        if self.obstacle not in ("", ONLY_OUTPUT):
            return {}
        sets = {}
        for split, offers in self._offers.items():
            count = max(_PAIRS[split], len({at.base for at in offers}))
            sets[SPLIT_NAMES[split]] = self._pairs(offers, count, self._staying(offers))
        unusual = self._exceptions()
        usual = np.setdiff1d(self._design.all_rows, unusual)
        for name, sides in zip(EXCEPTIONS, [(unusual, usual), (usual, unusual)], strict=True):
            if len((pairs := self._pairs(self._offer(*sides), _SPECIAL_PAIRS)).base):
                # The few exceptions are what is sampled, on either side.
                rows = np.where(np.isin(pairs.base, unusual), pairs.base, pairs.source)
                sets[name] = replace(pairs, units=self._design.groups[rows])
        return sets

    def disputed(self, rivals: Mapping[str, Traced]) -> dict[str, RowPairs]:
        """For each rival, the test pairs whose expected answer it does not give, whichever of its
        variables is swapped, or none."""
        found = {}
        for name, rival in rivals.items():
            offers = []
            for offer in filter(self._news, self._offers[TEST]):
                theirs = [rival.swapped(each, *offer[:2]) for each in rival.labels]
                if self._news(offer).isdisjoint(rival.answers[offer.base].union(*theirs)):
                    offers.append(offer)
            pairs = self._pairs(offers, _SPECIAL_PAIRS)
            if len(set(pairs.units)) >= FEWEST_UNITS:
                found[name] = pairs
        return found
