"""Edit several sites in one pass: some positions in a span of layers, or a set of heads. And erase
the label from every layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from experiments.ask.method.choices import marks_among, union
from experiments.ask.method.effects import effect_of
from experiments.ask.method.shifts import oriented, shares_answer
from experiments.ask.method.site_checks import site_checks
from experiments.ask.method.targets import Candidate, Place, Target
from experiments.ask.method.transfer import nearest_means
from experiments.ask.method.use import candidate_checks, embedding_shift, moves
from experiments.ask.method.verdicts import unneeded
from experiments.method.checks import ALPHA, Check, Evidence
from experiments.method.examples import FIT, TEST, VALIDATION, Codes, Examples, Rows
from experiments.method.findings import Findings
from experiments.method.fit import fit_subspace
from experiments.method.pairs import PairedExamples
from experiments.method.together import (
    JOINER,
    SHARE_FOR_A_SPAN,
    scrub,
    site_list,
    smallest_set,
    spans,
    together_table,
)
from experiments.method.verdicts import LEAST_MARGIN, claim_p
from experiments.run_folder.files import where
from experiments.tables.positions import POOLED, Positions
from stats.checks import Matrix, group_means
from stats.edits import Edit, Intervention, Site
from stats.erasure import Eraser

SHARE_OF_HEADS = 0.8
_SET_SIZES = (*range(1, 9), 10, 12, 16, 24, 32, 64, 128, 256)
_ROWS_FOR_ERASERS, _ROWS_A_LABEL = 96, 8  # each layer's eraser costs a pass over them
_SURE = ALPHA / 25  # a p-value that passes even among so many verdicts
_NEED = (
    Check("erasing every layer hurts", "erased"),
    Check("erasing every layer hurts more than under shuffled labels", "erased", "shuffled"),
)
_HELD = Check("the label can be read before the last block", "nearest_mean")
_EMBEDDING = Check("a shift of the embedding moves the answer", "embedding")

SiteSet = Sequence[Site]


class Known(NamedTuple):
    """What earlier edits have shown at some positions."""

    used: Sequence[str] = ()
    """Those where a single site surely shows use."""
    is_erased: bool = False
    """Together with other positions, so that an erasure here serves only to show no need."""


NOTHING_KNOWN = Known()


def leading_sets(ranked: SiteSet) -> list[SiteSet]:
    return [*(ranked[:size] for size in _SET_SIZES if size < len(ranked)), ranked]


class Together:
    """The sites of one part before the last block, at one position or at several."""

    def __init__(
        self, places: Mapping[str, Place], sites: SiteSet, examples: PairedExamples
    ) -> None:
        self._places, self._sites, self._examples = places, sites, examples
        self._targets = [
            Target(place, site, place.subspace(site, examples), is_joint=True)
            for site in sites
            for place in places.values()
        ]
        self._place, self._validation = self._targets[0].place, examples.swappable(VALIDATION)
        tokens = union([place.tokens for place in places.values()])
        self._choices = replace(self._place.choices, positions=tokens)

    def _candidate(self, sites: SiteSet) -> Candidate:
        targets = [target for target in self._targets if target.site in sites]
        return Candidate(targets, self._examples, self._choices)

    def _validate(self, sets: Sequence[SiteSet], *, orient: bool) -> list[float]:
        """The mean drop under each set's shift. With `orient`, they also decide the signs."""
        rows = self._validation
        shifts = dict(enumerate(self._candidate(sites).edit("shift", rows) for sites in sets))
        clean, by_set = self._candidate(self._sites).drops(shifts, rows)
        drops = np.stack(list(by_set.values()))
        if orient:
            self._choices = oriented(self._choices, self._examples, clean, drops)
            drops *= self._choices.signs_of(rows)
        return drops.mean(axis=1).tolist()

    def _tested(self, sites: SiteSet, more: Evidence) -> Findings:
        tested = self._candidate(sites)
        checks = candidate_checks(tested).assign(sites=site_list(sites), read_out=False)
        return self._findings(sites, tested.evidence | more, checks)

    def _findings(self, sites: SiteSet, evidence: Evidence, checks: pd.DataFrame) -> Findings:
        measures = {name: self._examples.interval(found) for name, found in evidence.items()}
        table = together_table(JOINER.join(self._places), sites, measures)
        return Findings({"together": table, "together_checks": checks})

    def swap_span(self) -> Findings:
        """The shortest span of layers that does about as much as any."""
        is_one_token = len(self._places) == 1 and not self._place.is_pooled
        if not (candidates := spans(self._sites, 2 if is_one_token else 1)):
            return Findings()
        drops = self._validate(candidates, orient=True)
        return self._tested(smallest_set(candidates, drops, SHARE_FOR_A_SPAN * max(drops)), {})

    def _strongest_first(self) -> list[Site]:
        """By the drop that a gradient predicts for each one's shift."""
        rows = self._validation
        gradients = self._choices.gradients(self._place.model, rows, self._sites)
        rises = {
            target.site: (
                gradients[target.site] * target.subspace.shifts(self._examples, rows)
            ).sum()
            for target in self._targets
        }
        return sorted(rises, key=rises.__getitem__)

    def swap_heads(self) -> Findings:
        """The fewest heads that carry most of what they all do."""
        (of_all,) = self._validate([self._sites], orient=True)
        ranked = self._strongest_first()
        candidates = leading_sets(ranked)
        drops = self._validate(candidates, orient=False)
        chosen = smallest_set(candidates, drops, SHARE_OF_HEADS * of_all)
        tested, every = self._candidate(chosen), self._candidate(ranked)
        clean, found = tested.drops({"chosen": tested.edit("shift"), "all": every.edit("shift")})
        more = {"all_heads": effect_of(found["all"], clean, self._examples)}
        if more["all_heads"].estimate >= LEAST_MARGIN:  # a share of next to nothing means nothing
            more["share"] = effect_of(found["chosen"], found["all"] / 2, self._examples)
        return self._tested(chosen, more)

    def _rows_for_erasers(self) -> Rows:
        """Some of each label, group by group, so that pairs stay together."""
        examples, rows = self._examples, self._examples.rows(FIT)
        order = np.random.default_rng(examples.seed).permutation(examples.groups.max() + 1)
        rows = rows[np.argsort(order[examples.groups[rows]], kind="stable")]
        by_label = pd.Series(rows).groupby(examples.as_classes.labels[rows])
        return by_label.head(max(_ROWS_FOR_ERASERS // by_label.ngroups, _ROWS_A_LABEL)).to_numpy()

    def _is_held(self, place: Place) -> pd.DataFrame:
        """Whether the nearest mean tells the label, at the site that the validation rows choose."""
        examples = self._examples

        def scores(target: Target, split: int) -> Float[np.ndarray, " chosen"]:
            return nearest_means(target.x, target.subspace, examples, split).scores

        targets = [at for at in self._targets if at.place is place]
        best = max(targets, key=lambda target: scores(target, VALIDATION).mean())
        evidence = {"nearest_mean": examples.above_chance(scores(best, TEST))}
        return site_checks("need", [_HELD], evidence, best.site, examples)

    def is_settled(self, used: Sequence[str]) -> bool:
        """Whether a span could add nothing to the verdict, since the label can also be read at one
        of these positions. An order may still fail the checks of its shape."""
        held = (claim_p(self._is_held(self._places[at])) <= _SURE for at in used)
        return not self._examples.ordered and any(held)

    def _scrub(self, sites: SiteSet, rows: Rows, labels: Codes) -> Intervention:
        inputs = replace(self._choices.fed(rows, [()] * len(rows)), masks=None)
        fitted = Examples(labels, rows, np.full(len(rows), FIT), variable=self._examples.variable)
        marked = {name: marks_among(inputs, rows, at.tokens) for name, at in self._places.items()}

        def fit(position: str, x: Matrix) -> Eraser:
            by_text = group_means(x, inputs.text_of_mark[marked[position]])
            return fit_subspace(by_text, fitted).eraser

        return tuple(
            self._places[position].here_only(Edit.erase(site, eraser))
            for site, position, eraser in scrub(self._place.model, inputs, marked, sites, fit)
        )

    def erase(self, sites: SiteSet, *, is_used: bool) -> Findings:
        """In the checks, a row that gains does not make up for one that loses."""
        if is_used and shares_answer(self._choices, self._examples, self._validation).any():
            self._validate([self._sites], orient=True)  # no span has decided the signs
        tested, examples = self._candidate(self._sites), self._examples
        rows = self._rows_for_erasers()
        shuffled = np.random.default_rng(examples.seed).permutation(examples.labels[rows])
        edits = {
            "erased": self._scrub(sites, rows, examples.labels[rows]),
            "shuffled": self._scrub(sites, rows, shuffled),
        }
        needs = list(_NEED)
        # The first block reads the embedding before any erasure.
        if sites[0].part == "block" and not is_used:
            edits["embedding"] = embedding_shift(tested)
            needs.append(_EMBEDDING)
        clean, drops = self._choices.drops(self._place.model, tested.rows, edits)
        effects = {name: effect_of(found, clean, examples) for name, found in drops.items()}
        harms = {
            name: effect_of(drops[name].clip(0), clean, examples) for name in ("erased", "shuffled")
        }
        held = [self._is_held(at).assign(column=name) for name, at in self._places.items()]
        # All tokens leave out the first, and a shift that is spread over them may miss a need.
        is_complete = len(sites) == self._place.last_block and not self._place.is_pooled
        checks = pd.concat([tested.checks("need", needs, effects | harms), *held])
        checks = checks.assign(sites=site_list(sites), complete=is_complete and not is_used)
        return self._findings(sites, {name: effects[name] for name in harms}, checks)


def edit_together(
    places: Mapping[str, Place],
    sites: SiteSet,
    layers: Sequence[int],
    examples: PairedExamples,
    known: Known = NOTHING_KNOWN,
) -> Findings:
    """The tables `together` and `together_checks`. `sites` are those that are studied of one part,
    and `layers` are those to erase. The last block is left out of both."""
    place = next(iter(places.values()))
    last_block, known = place.last_block, NOTHING_KNOWN if place.is_exhaustive else known
    earlier = [site for site in sites if site.layer < last_block]
    if not earlier:
        return Findings()
    together, part = Together(places, earlier, examples), earlier[0].part
    if part == "head":
        return together.swap_heads()
    is_used = together.is_settled(known.used)
    findings = Findings() if is_used else together.swap_span()
    span = findings.tables.get("together_checks")
    if known.is_erased and span is not None and span["high"].iloc[0] >= LEAST_MARGIN:
        return findings
    if erased := [Site(layer, part) for layer in layers if layer < last_block]:
        findings.add(together.erase(erased, is_used=is_used))
    return findings


def _is_surely_used(checks: pd.DataFrame) -> bool:
    return claim_p(where(checks, read_out=False, role="use")) <= _SURE


def edit_in_groups(
    positions: Positions,
    part: str,
    alone: Mapping[str, pd.DataFrame],
    run: Callable[[Sequence[str], Known], pd.DataFrame],
) -> None:
    """`alone` has the checks of the single sites at each edited position, and `run` gives those of
    the joint edits at some. The positions are edited all together. Each costs as much again by
    itself, so that is done only where its verdict is still open."""

    def used_among(names: Sequence[str]) -> list[str]:
        return [name for name in names if _is_surely_used(alone[name])]

    tokens, settled = [name for name in alone if name not in POOLED], set()
    if are_grouped := len(tokens) > 1 and part != "head":
        tokens.sort(key=lambda name: (np.mean(positions[name]), name))
        is_unneeded = unneeded(run(tokens, Known(used_among(tokens))))
        settled = {at for at in tokens if is_unneeded or moves(where(alone[at], read_out=False))}
    for name in alone:
        if name not in settled:
            run([name], Known(used_among([name]), is_erased=are_grouped and name in tokens))
