"""Swap one variable at one position, and see whether the model answers as the program would."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from operator import attrgetter

import numpy as np
import pandas as pd
from jaxtyping import Int

from experiments.ask.method.choices import Choices
from experiments.ask.method.probes import fit_sites
from experiments.ask.method.targets import Candidate, Place, Target
from experiments.ask.method.together import leading_sets
from experiments.ask.program.hypothesis import Step
from experiments.ask.program.options import Options
from experiments.ask.program.pairs import RowPairs
from experiments.method.checks import FEWEST_UNITS, Evidence, Measure
from experiments.method.controls import RANDOM_DRAWS, random_bases
from experiments.method.findings import Findings
from experiments.method.fit import LabelSubspace
from experiments.method.interchange.rivals import SWAP, agreement
from experiments.method.interchange.search import learn_subspaces
from experiments.method.interchange.tables import FROM_LABELS, Agreement, Swap, SwapTable, share_of
from experiments.method.interchange.verdicts import EXCEPTIONS, WRONG_SOURCE
from experiments.method.intervene import Key, intervene
from experiments.method.together import SHARE_FOR_A_SPAN, site_list, smallest_set, spans
from stats.edits import CLEAN, Intervention, Site

SHARES = ("unchanged", "source", "other")
_UNCHANGED, _SOURCE, _OTHER, _EXPECTED = range(len(SHARES) + 1)
_PAIRS_A_STEP = 16
_OF_THE_USUAL = 0.75  # a true variable keeps about all of it, and a correlate under half
_STRONG = 0.9  # on validation pairs. Below it, a span of layers is tried too.

Subspaces = Mapping[Site, LabelSubspace]
"""Of the sites that are swapped together."""


def _swap(subspaces: Subspaces, condition: str) -> Swap:
    sites, rank = list(subspaces), sum(len(at.basis) for at in subspaces.values())
    is_one_layer = len(sites) == 1 and sites[0].head is None
    listed = "" if is_one_layer else site_list(sites)
    return Swap(max(at.layer for at in sites), rank, condition, listed)


def _with_bases(subspaces: Subspaces, bases: Sequence[np.ndarray]) -> Subspaces:
    both = zip(subspaces.items(), bases, strict=True)
    return {site: subspace._replace(basis=basis) for (site, subspace), basis in both}


class Swaps:
    """In the sites of one part. It holds no model, so that the untrained one can take the trained
    one's place between `on_trained` and `on_untrained`."""

    def __init__(self, step: Step, options: Options, search_steps: int) -> None:
        self._step, self._options, self._search_steps = step, options, search_steps
        self._design, self._sets = step.table.design, step.sets
        self._candidates: dict[Swap, Subspaces] = {}
        self._agreement: Agreement = defaultdict(dict)
        self._shares: dict[Swap, np.ndarray] = {}
        self._evidence: Evidence = {}
        self._rivals: list[dict[str, object]] = []
        self._last_block = 0
        self._is_known = np.zeros(0, bool)
        """Whether the unedited model is right on each test pair's base."""

    def _edit(
        self,
        place: Place,
        subspaces: Subspaces,
        measure: str,
        pairs: RowPairs,
        *,
        wrong: bool = False,
    ) -> Intervention:
        """`measure` is a condition, or one of a `Target`."""
        is_joint = len(subspaces) > 1 and not place.is_pooled
        targets = [Target(place, site, at, is_joint) for site, at in subspaces.items()]
        measure = "subspace" if measure in ("means", "learned") else measure
        sources = pairs.wrong_source if wrong else pairs.source
        return Candidate(targets, self._design, place.choices).edit(measure, pairs.base, sources)

    def _outcomes(
        self, place: Place, pairs: RowPairs, edits: Mapping[Key, list[Intervention]]
    ) -> dict[Key, Int[np.ndarray, "draw pair"]]:
        """Whether the model gives the base's own answer, the source's, another or the expected."""
        answers, among = self._step.traced.answers, self._options.among
        own, lent = (among([answers[row] for row in rows]) for rows in (pairs.base, pairs.source))
        kinds = np.select(
            [among(pairs.expected), own, lent], [_EXPECTED, _UNCHANGED, _SOURCE], _OTHER
        )
        chosen = intervene(place.model, self._options.chosen(place.choices, pairs.base), edits)
        return {key: kinds[np.arange(len(kinds)), found] for key, found in chosen.items()}

    def _score(self, place: Place, part: str, edits: Mapping[Swap, list[Intervention]]) -> None:
        pairs = self._sets[part]
        for swap, outcomes in self._outcomes(place, pairs, edits).items():
            self._agreement[swap][part] = outcomes == _EXPECTED
            if part == "test":
                is_kind = outcomes[:, pairs.changed, None] == np.arange(len(SHARES))
                self._shares[swap] = is_kind.mean(axis=(0, 1))

    def _offer(self, place: Place, offered: Sequence[Subspaces], conditions: Sequence[str]) -> None:
        """Add candidates, with their scores on the validation pairs."""
        new = {_swap(each, condition): each for each in offered for condition in conditions}
        pairs = self._sets["validation"]
        edits = {at: [self._edit(place, each, at.condition, pairs)] for at, each in new.items()}
        self._candidates |= new
        self._score(place, "validation", edits)

    def _table(self) -> SwapTable:
        return SwapTable(self._agreement, self._sets, self._last_block, on_a_tie="means")

    def _contrasts(self, place: Place, pairs: RowPairs) -> Choices:
        """A row for each pair: the expected answer, against the base's own."""
        rows, choices, answers = pairs.base, place.choices, self._step.traced.answers
        return Choices(
            [choices.prompts[row] for row in rows],
            list(map(self._options.tokens, rows, pairs.expected)),
            [self._options.tokens(row, answers[row]) for row in rows],
            [np.atleast_1d(place.tokens[row]) for row in rows],
            None if choices.masks is None else choices.masks[rows],
        )

    def _learn(self, place: Place, subspaces: Subspaces) -> Subspaces:
        """It starts from the labels' subspace, and has its rank."""
        ((site, fitted),), pairs = subspaces.items(), self._sets["fit"]
        if not len(fitted.basis):
            return subspaces
        inputs, places = self._contrasts(place, pairs).answering(np.arange(len(pairs.base)))
        bases = learn_subspaces(
            place.model,
            site,
            inputs,
            place.x[site][pairs.source[places]],
            pairs.weights[places[inputs.text_of_answer]],
            ranks_up_to=lambda most: [min(most, len(fitted.basis))],
            steps=self._search_steps,
            pairs_a_step=_PAIRS_A_STEP,
            seed=self._design.seed,
            start=fitted.basis,
        )
        return _with_bases(subspaces, bases)

    def _strongest_first(self, place: Place, heads: Subspaces) -> list[Site]:
        """By how far a gradient expects each one's shift to raise the expected answer."""
        pairs = self._sets["validation"].changing
        both, every = (pairs.base, pairs.source), np.arange(len(pairs.base))
        gradients = self._contrasts(place, pairs).gradients(place.model, every, list(heads))
        return sorted(
            heads, key=lambda at: -(gradients[at] * heads[at].shifts(self._design, *both)).sum()
        )

    def _offer_a_set(self, place: Place, fitted: Subspaces, sets: Sequence[Sequence[Site]]) -> None:
        """The smallest that does about as much as any."""
        pairs = self._sets["validation"].changing
        edits = {
            number: [self._edit(place, {site: fitted[site] for site in sites}, "shift", pairs)]
            for number, sites in enumerate(sets)
        }
        found = self._outcomes(place, pairs, edits).values()
        scores = [(outcomes == _EXPECTED).mean() for outcomes in found]
        chosen = smallest_set(sets, scores, SHARE_FOR_A_SPAN * max(scores))
        self._offer(place, [{site: fitted[site] for site in chosen}], FROM_LABELS)

    def _choose(self, place: Place, sites: Sequence[Site]) -> None:
        fitted = {site: self._step.fit(place.x[site], is_final=False) for site in sites}
        earlier = {site: at for site, at in fitted.items() if site.layer < self._last_block}
        if sites[0].part == "head":
            ranked = self._strongest_first(place, earlier or fitted)
            self._offer_a_set(place, fitted, leading_sets(ranked))
            return
        self._offer(place, [{site: fitted[site]} for site in sites], FROM_LABELS)
        if place.is_pooled or not earlier:
            return
        best, pairs = self._table().chosen[False]["best"], self._sets["validation"]
        self._offer(place, [self._learn(place, self._candidates[best])], ["learned"])
        is_weak = self._agreement[best]["validation"][:, pairs.changed].mean() < _STRONG
        if is_weak and len(earlier) > 1:
            self._offer_a_set(place, fitted, spans(list(earlier), 2))

    def _controls(self, place: Place, best: Swap) -> dict[Swap, list[Intervention]]:
        subspaces, pairs = self._candidates[best], self._sets["test"]
        randoms = [self._edit(place, subspaces, "random", pairs)]
        if best.condition != "shift" and all(len(at.basis) for at in subspaces.values()):
            seed = self._design.seed
            draws = [
                random_bases(len(at.basis), at.basis.shape[1], RANDOM_DRAWS, [seed, site.layer])
                for site, at in subspaces.items()
            ]
            randoms = [
                self._edit(place, _with_bases(subspaces, bases), "subspace", pairs)
                for bases in zip(*draws, strict=True)
            ]
        wrong = self._edit(place, subspaces, best.condition, pairs, wrong=True)
        controls = {"random": randoms, WRONG_SOURCE[best.condition]: [wrong]}
        return {best._replace(condition=name): edits for name, edits in controls.items()}

    def _test(self, place: Place) -> None:
        pairs, edits = self._sets["test"], {}
        refit = cache(lambda site: self._step.fit(place.x[site]))
        for swap, subspaces in self._candidates.items():
            if swap.condition in FROM_LABELS:
                self._candidates[swap] = {site: refit(site) for site in subspaces}
        for swap, subspaces in self._candidates.items():
            edits[swap] = [self._edit(place, subspaces, swap.condition, pairs)]
            if swap.condition == "means":
                width = sum(at.basis.shape[1] for at in subspaces.values())
                whole = swap._replace(rank=width, condition="whole")
                edits[whole] = [self._edit(place, subspaces, "whole", pairs)]
        for chosen in self._table().chosen.values():
            edits |= self._controls(place, chosen["best"])
        self._score(place, "test", edits)

    def _works(self, place: Place, swap: Swap, pairs: RowPairs) -> np.ndarray:
        edit = self._edit(place, self._candidates[swap], swap.condition, pairs)
        return self._outcomes(place, pairs, {swap: [edit]})[swap] == _EXPECTED

    def _note_share(self, name: str, found: Measure, wanted: float = 0.5) -> None:
        self._evidence |= {name: found, f"wanted_{name}": found.if_every_token_had(wanted)}

    def _note_kept(self, name: str, swap: Swap) -> None:
        """Answers that go with the variable are the ones at risk, and the many others could hide
        them. So the worse of the two kinds counts."""
        test, correct = self._sets["test"], self._agreement[swap]["test"]
        kept = test.kept & self._is_known  # an answer that was wrong before is not its fault
        for offered in ([kept & test.is_tied, kept & ~test.is_tied], [kept]):
            if enough := [at for at in offered if len(set(test.units[at])) >= FEWEST_UNITS]:
                shares = [share_of(correct, test, marked) for marked in enough]
                return self._note_share(name, min(shares, key=attrgetter("estimate")))

    def _note_exceptions(self, place: Place, from_labels: Swap) -> None:
        """A shift knows its source only by the label, so only a swap of the subspace can fail on
        an unusual source. That is often the weaker edit, and is held against its usual share."""
        swap, test = from_labels._replace(condition="means"), self._sets["test"]
        usual = self._agreement[swap]["test"][:, test.changed].mean()
        trials = [(from_labels, 0.5), (swap, _OF_THE_USUAL * usual)]
        for name, (tested, wanted) in zip(EXCEPTIONS, trials, strict=True):
            if pairs := self._sets.get(name):
                found = share_of(self._works(place, tested, pairs), pairs, pairs.changed)
                self._note_share(name, found, wanted)

    def _examine(self, place: Place, best: Swap, from_labels: Swap) -> None:
        """The evidence beyond the controls. A learned subspace can be found by illusion, so the one
        from the labels meets the exceptions and the rival programs."""
        self._note_kept("kept", best)
        self._note_kept("means_kept", from_labels)
        self._note_exceptions(place, from_labels)
        for rival, pairs in self._step.disputed.items():
            row = {"rival": rival, "test": SWAP, "groups": len(set(pairs.units))}
            (works,) = self._works(place, from_labels, pairs)
            self._rivals.append(row | agreement(works, pairs.units, self._design.seed))
        if best.rank:
            subspaces = self._candidates[best]
            inside = np.hstack([place.x[site] @ at.basis.T for site, at in subspaces.items()])
            (lead,) = fit_sites({Site(best.layer): inside}, self._design).accuracies.values()
            mark = lead.if_every_token_had((1 - self._design.chance) / 2)
            self._evidence |= {"readable": lead, "halfway_readable": mark}

    def on_trained(self, place: Place, sites: Sequence[Site]) -> None:
        self._last_block, test = place.last_block, self._sets["test"]
        (unedited,) = self._outcomes(place, test, {None: [CLEAN]})[None]
        self._is_known = unedited == np.where(test.changed, _UNCHANGED, _EXPECTED)
        self._choose(place, sites)
        self._test(place)
        if chosen := self._table().chosen.get(False):
            self._examine(place, chosen["best"], chosen["means"])

    def on_untrained(self, place: Place) -> None:
        """The chosen swap is fitted again, and learned again if it was learned."""
        edits = {}
        for best in [chosen["best"] for chosen in self._table().chosen.values()]:
            subspaces: Subspaces = {
                at: self._step.fit(place.x[at]) for at in self._candidates[best]
            }
            if best.condition == "learned":
                subspaces = self._learn(place, subspaces)
            edit = self._edit(place, subspaces, best.condition, self._sets["test"])
            edits[best._replace(condition="untrained")] = [edit]
        self._score(place, "test", edits)

    def findings(self) -> Findings:
        table = self._table()
        shares = [self._shares[Swap(*row)] for row in table.rows[list(Swap._fields)].to_numpy()]
        swaps = table.rows.join(pd.DataFrame(shares, columns=SHARES))
        checks = table.checks(lambda _: self._evidence, self._design.seed)
        checks["unedited"] = self._is_known[self._sets["test"].changed].mean()
        tables = {"interchange": swaps, "interchange_checks": checks}
        unused = ["longer_accuracy", "single_accuracy", "single_kept"]
        tables = {name: at.drop(columns=unused, errors="ignore") for name, at in tables.items()}
        return Findings(tables | {"rivals": pd.DataFrame(self._rivals)})
