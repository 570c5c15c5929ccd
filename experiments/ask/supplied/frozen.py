"""A subspace that `ask` found on another table. Its layer and its labels' means stay as they were,
and with them the threshold between the labels."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.ask.method.site_checks import site_layers
from experiments.ask.method.targets import Supplied
from experiments.ask.question import StudyTable
from experiments.ask.saved import OrderedSubspace, load_subspace, require_verdicts, saved_layers
from experiments.ask.supplied.directions import Direction, with_random_controls
from experiments.language_models.loading import Layers, choose_layers, means_all
from experiments.language_models.steering import FoundSubspace
from experiments.method.examples import SPLIT_NAMES, TEST
from experiments.method.fit import LabelSubspace
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from experiments.method.together import JOINER
from experiments.method.verdicts import NOT_DECODABLE, READABLE, TRIVIAL, USED
from experiments.report.wording import counted, quoted
from experiments.run_folder.files import digest, where
from experiments.run_folder.folder import RunFolder, read_run
from llm_bridge.stimuli.tidy import label_gist
from stats.edits import PARTS, Site
from stats.errors import InputError

ByLayer = Mapping[int, FoundSubspace]


class Frozen(Direction):
    def __init__(
        self, name: str, subspaces: Mapping[str | None, ByLayer], seen: Collection[str] = ()
    ) -> None:
        """`subspaces` are by position, where None stands for any. `seen` are the texts that they
        were fitted or chosen on."""
        self.name, self._seen = name, seen
        self._subspaces = {
            position: {layer: found for layer, found in by_layer.items() if found.basis.any()}
            for position, by_layer in subspaces.items()
        }
        if not all(self._subspaces.values()):
            raise InputError(f"In {name}, the labels have the same mean. Choose other --layers.")
        every = [found for by_layer in self._subspaces.values() for found in by_layer.values()]
        self._first, self.positions = every[0], [at for at in subspaces if at is not None]
        self.part, self.width = self._first.site.part, self._first.basis.shape[1]
        self.layers = sorted({found.site.layer for found in every})
        arrays = [[at.basis.tobytes(), *map(np.ndarray.tobytes, at.means.values())] for at in every]
        self.digest = digest(self.positions, arrays, list(self._first.means), sorted(seen))

    def _own_names(self, table: StudyTable) -> list[str]:
        """For each of the table's labels. Without them, the means are fitted again."""
        if table.design.ordered or isinstance(self._first, OrderedSubspace):
            return []
        labels, means = table.texts.labels.names, self._first.means
        known = {label_gist(name, ()): name for name in means}
        names = [label if label in means else known.get(label_gist(label, ())) for label in labels]
        if any(names) and None in names:
            raise InputError(
                f"{self.name} knows the labels {quoted(means)}, and not "
                f"{labels[names.index(None)]!r}. Rename that label, or leave its rows out."
            )
        return [name for name in names if name]

    def _seen_groups(self, table: StudyTable) -> np.ndarray:
        """Of those that would test it."""
        is_seen = table.texts.table["text"].isin(self._seen).to_numpy()
        return np.unique(table.design.groups[is_seen & (table.design.splits == TEST)])

    def examples_of(self, table: StudyTable) -> PairedExamples:
        design = table.design
        fresh = design.within(~np.isin(design.groups, self._seen_groups(table)))
        has_labels = len(fresh.rows(TEST)) and fresh.chance == design.chance
        if not has_labels or fresh.can_swap != design.can_swap:
            raise InputError(
                f"{self.name} was fitted on too many of this table's test texts. Give it a table "
                "of other texts."
            )
        return fresh

    def remarks_on(self, table: StudyTable) -> Iterator[str]:
        if not self._own_names(table):
            yield (
                f"The means along {self.name} are fitted again, since only categories of the same "
                "names keep theirs."
            )
        if seen := len(self._seen_groups(table)):
            groups = counted(seen, "group")
            yield (
                f"The test of {self.name} leaves out {groups} that it was fitted on. That of the "
                "label's own subspace keeps them."
            )

    def at(self, position: str, x: BySite, table: StudyTable) -> dict[Site, Supplied]:
        by_layer, supplied = self._subspaces[position if self.positions else None], {}
        for site in x:
            if found := by_layer.get(site.layer):
                basis, frozen = found.basis.astype(np.float64), None
                if names := self._own_names(table):
                    means = np.stack([found.means[name] for name in names])
                    frozen = LabelSubspace(basis, means, np.arange(len(names))).confined_to(basis)
                given = with_random_controls(basis, site, table.design.seed)
                supplied[site] = given._replace(frozen=frozen)
        return supplied


def _layers_by_position(verdicts: pd.DataFrame) -> dict[str, list[int]]:
    """Those that the verdicts are about, the best position first. Where the label could not be
    read, the subspace is noise. Positions that are only used together share their layers."""
    ranks = {word: rank for rank, word in enumerate([*READABLE, TRIVIAL])}
    ranked = verdicts.assign(rank=verdicts["verdict"].map(ranks)).dropna(subset="rank")
    layers: dict[str, list[int]] = {}
    for _, row in ranked.sort_values(["rank", "effect"], ascending=[True, False]).iterrows():
        for position in row["position"].split(JOINER):
            layers.setdefault(position, site_layers(row))
    return layers


def _usual_positions(run: RunFolder, verdicts: pd.DataFrame, read: Collection[str]) -> list[str]:
    """In the order of the text, without those that merely lie between others."""
    used = where(verdicts, verdict=USED)["position"]
    joint = {name for names in used if JOINER in names for name in names.split(JOINER)}
    known = [name for name in run.table("positions")["position"] if name in read]
    return [name for name in known if name in joint or not name.startswith("changed+")] or known


def of_run(
    folder: Path, positions: Sequence[str], part: str | None, layers: Layers | None
) -> Frozen:
    """At the layers that the run's verdicts are about, unless `layers` names others."""
    run = read_run(folder)
    if run.kind != "ask":
        raise InputError(
            f"{folder} is no run of ask on a label. Export its subspace with subspace.save, and "
            "give that file."
        )
    require_verdicts(run)
    with run.naming_edits():
        verdicts, examples = run.table("verdicts"), run.table("examples")
        part = part or next(name for name in PARTS if name in set(verdicts["part"]))
        verdicts = where(verdicts, part=part)
        if part == "head" or not (spans := _layers_by_position(verdicts)):
            raise InputError(
                f"{folder} has no subspace to test in the part {part}. It needs a block, an "
                f"attention or an MLP whose verdict is better than “{NOT_DECODABLE}” or "
                "“inconclusive”."
            )
        depth, best = run.finished["format"]["settings"]["depth"], next(iter(spans))
        subspaces: dict[str | None, ByLayer] = {}
        for name in positions or _usual_positions(run, verdicts, spans):
            own = name if name in spans else best
            chosen = choose_layers(layers, depth, spans[own])
            chosen = saved_layers(run, own, part) if means_all(layers) else chosen
            subspaces[name] = {at: load_subspace(run, own, Site(at, part)) for at in chosen}
        seen = set(examples["text"][examples["split"] != SPLIT_NAMES[TEST]])
    frozen = Frozen(folder.resolve().name, subspaces, seen)
    frozen.model = run.finished["examples"]["settings"]["model"]
    frozen.remarks = [
        f"{frozen.name} has no direction at the position {name}, so that of {best} is tested there."
        for name in positions
        if name not in spans
    ]
    return frozen
