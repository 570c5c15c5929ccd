"""One run beside the reference run, at each position and layer."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from experiments.ask.reopened import AskedRun
from experiments.method.model import BySite
from experiments.tables.positions import POOLED
from experiments.tools.compare.likeness import Row, geometry_rows, probe_rows, swap_rows
from stats.edits import Site


class Member:
    """A run under comparison. Its model is read once, and held only while it is worked on."""

    def __init__(self, name: str, asked: AskedRun, positions: Sequence[str], part: str) -> None:
        self.name, self.asked, self.positions, self.part = name, asked, positions, part

    @cached_property
    def activations(self) -> dict[str, BySite]:
        return self.asked.read(self.positions, self.part)

    def matched_in(self, other: "Member") -> dict[Site, Site]:
        """For each of this run's sites, the other's that lies at the nearest share of the depth."""
        theirs = np.array([other.asked.share_of_depth(layer) for layer in other.asked.layers])
        return {
            Site(layer, self.part): Site(
                other.asked.layers[np.abs(theirs - self.asked.share_of_depth(layer)).argmin()],
                self.part,
            )
            for layer in self.asked.layers
        }


def _rows_in(target: Member, fitted_in: Member, position: str, *, geometry: bool) -> Iterator[Row]:
    design, matched = target.asked.design, target.matched_in(fitted_in)
    own, other = target.activations[position], fitted_in.activations[position]
    rows: list[Row] = []
    if geometry:
        for site, other_site in matched.items():
            found = geometry_rows(own[site], other[other_site], design)
            rows += [{"layer": site.layer} | row for row in found]
    if target.asked.source.width == fitted_in.asked.source.width:
        rows += probe_rows(own, other, matched, design)
        if target.asked.can_swap and position not in POOLED:
            model, choices = target.asked.source.trained(), target.asked.choices_at(position)
            rows += swap_rows(model, choices, own, other, matched, design)
    other_layers: dict[object, int] = {site.layer: to.layer for site, to in matched.items()}
    names = {"run": target.name, "other_run": fitted_in.name, "position": position}
    for row in rows:
        yield names | {"part": target.part, "other_layer": other_layers[row["layer"]]} | row


def compare_pair(member: Member, reference: Member) -> pd.DataFrame:
    """In a row, the probe or the subspace of `other_run` is tried in `run`."""
    rows: list[Row] = []
    reference.activations  # noqa: B018 (read first, so that two models are never held at once)
    reference.asked.source.release()
    for target, fitted_in in ((member, reference), (reference, member)):
        for position in member.positions:
            rows += _rows_in(target, fitted_in, position, geometry=target is member)
        target.asked.source.release()
    leading = ["run", "other_run", "position", "part", "layer", "other_layer", "measure"]
    values = ["value", "low", "high", "ceiling", "floor", "angles"]
    return pd.DataFrame(rows).reindex(columns=[*leading, *values])
