"""One direction on one table, position by position."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache

from experiments.ask.method.targets import Place
from experiments.ask.method.together import edit_together
from experiments.ask.question import Question
from experiments.ask.supplied.directions import Direction
from experiments.ask.supplied.measuring import (
    SuppliedAt,
    probe_supplied,
    shift_supplied,
    unembedding_shares,
)
from experiments.language_models.source import Source
from experiments.method.findings import Findings
from experiments.method.model import BySite


class SuppliedStudy:
    def __init__(
        self, direction: Direction, question: Question, source: Source, x: Mapping[str, BySite]
    ) -> None:
        """`x` has the question's `sites_to_read` at each position."""
        self._question, self._source, self._x = question, source, x
        self._examples = direction.examples_of(question.table)
        (sites,) = question.sites.values()

        @cache
        def supplied(position: str) -> SuppliedAt:
            here = {site: x[position][site] for site in sites}
            return direction.at(position, here, question.table)

        self._supplied = supplied

    def _place(self, position: str) -> Place:
        place = self._question.place(self._source.trained(), position, self._x[position])
        return replace(place, supplied=self._supplied(position))

    def alone(self, position: str, *, swap: bool) -> Findings:
        """Each site by itself."""
        question, examples, supplied = self._question, self._examples, self._supplied(position)
        findings = probe_supplied(question, position, self._x[position], supplied, examples)
        if question.choices and self._source.has_head:
            shares = unembedding_shares(self._place(position), examples)
            findings.tables["supplied"]["unembedding"] = shares
        if swap:
            findings.add(shift_supplied(self._place(position), examples))
        return findings

    def together(self, positions: Sequence[str]) -> Findings:
        """The joint shifts, at the sites that all these positions have. Nothing is erased, since a
        direction that is not needed says nothing of the label."""
        first, *others = map(self._supplied, positions)
        sites = [site for site in first if all(site in other for other in others)]
        places = {position: self._place(position) for position in positions}
        return edit_together(places, sites, [], self._examples)
