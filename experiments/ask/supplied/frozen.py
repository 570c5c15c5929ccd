"""A subspace that `ask` found on another table. Its layer and its labels' means stay as they were,
and with them the threshold between the labels."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from experiments.ask.method.targets import Supplied
from experiments.ask.question import StudyTable
from experiments.ask.saved import OrderedSubspace, load_subspace, saved_layers
from experiments.ask.supplied.directions import Direction, with_random_controls
from experiments.language_models.loading import Layers, choose_layers
from experiments.language_models.steering import FoundSubspace
from experiments.method.examples import SPLIT_NAMES, TEST
from experiments.method.fit import LabelSubspace
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from experiments.report.wording import counted, quoted
from experiments.run_folder.files import digest, where
from experiments.run_folder.folder import read_run
from llm_bridge.stimuli.tidy import label_gist
from stats.edits import PARTS, Site
from stats.errors import InputError, require_choice

ByLayer = Mapping[int, FoundSubspace]


class Frozen(Direction):
    def __init__(
        self, name: str, subspaces: Mapping[str | None, ByLayer], seen: Collection[str] = ()
    ) -> None:
        """`subspaces` are by position, where None stands for any. `seen` are the texts that they
        were fitted or chosen on."""
        self.name, self._subspaces, self._seen = name, subspaces, seen
        every = [found for by_layer in subspaces.values() for found in by_layer.values()]
        self._first, self.positions = every[0], [at for at in subspaces if at is not None]
        self.part, self.width = self._first.site.part, self._first.basis.shape[1]
        self.layers = sorted({found.site.layer for found in every})
        for found in every:
            if not found.basis.any():
                raise InputError(f"In {name}, the labels have the same mean at {found.site}.")
        arrays = [[at.basis.tobytes(), *map(np.ndarray.tobytes, at.means.values())] for at in every]
        self.digest = digest(arrays, list(self._first.means), sorted(seen))
        self._names: list[str] = []
        """Its own name for each label of the table. Without them, the means are fitted again."""

    def _match(self, labels: Sequence[str]) -> list[str]:
        known = {label_gist(name, ()): name for name in self._first.means}
        names = [at if at in self._first.means else known.get(label_gist(at, ())) for at in labels]
        if any(names) and None in names:
            raise InputError(
                f"{self.name} knows the labels {quoted(self._first.means)}, and not "
                f"{labels[names.index(None)]!r}. Rename that label, or leave its rows out."
            )
        return [name for name in names if name]

    def fit_to(self, table: StudyTable) -> PairedExamples:
        design, self.remarks = table.design, []
        is_ordered = design.ordered or isinstance(self._first, OrderedSubspace)
        self._names = [] if is_ordered else self._match(table.texts.labels.names)
        if not self._names:
            why = "Only categories keep their means" if is_ordered else "The labels have new names"
            self.remarks.append(f"{why}, so the means along {self.name} are fitted again.")
        is_seen = table.texts.table["text"].isin(self._seen).to_numpy() & (design.splits == TEST)
        spoilt = np.unique(design.groups[is_seen])
        if not len(spoilt):
            return design
        fresh = design.within(~np.isin(design.groups, spoilt))
        if (
            fresh.rows(TEST).size == 0
            or fresh.chance != design.chance
            or fresh.can_swap < design.can_swap
        ):
            raise InputError(
                f"{self.name} was fitted on too many of this table's test texts. Give it a table "
                "of other texts."
            )
        self.remarks.append(
            f"The test of {self.name} leaves out {counted(len(spoilt), 'group')} that it was "
            "fitted on."
        )
        return fresh

    def at(self, position: str, x: BySite, examples: PairedExamples) -> dict[Site, Supplied]:
        by_layer, supplied = self._subspaces[position if self.positions else None], {}
        for site in x:
            if found := by_layer.get(site.layer):
                basis = found.basis.astype(np.float64)
                supplied[site] = with_random_controls(basis, site, examples.seed)
                if self._names:
                    means = np.stack([found.means[name] for name in self._names])
                    frozen = LabelSubspace(basis, means, np.arange(len(means))).confined_to(basis)
                    supplied[site] = supplied[site]._replace(frozen=frozen)
        return supplied


def _counterparts(wanted: Sequence[str], known: Sequence[str]) -> dict[str, str]:
    """For each position to study, the run's that it is tested with."""
    if not wanted:
        return {name: name for name in known if not name.startswith("changed+")} or {
            known[0]: known[0]
        }
    if len(known) == 1:
        return dict.fromkeys(wanted, known[0])
    for name in wanted:
        require_choice("position", name, known)
    return {name: name for name in wanted}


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
    if not (folder / "tables/verdicts.csv").exists():
        raise InputError(f"The study in {folder} is not finished. Run its ask command again.")
    with run.naming_edits():
        verdicts, examples = run.table("verdicts"), run.table("examples")
        parts = [name for name in PARTS if name in set(verdicts["part"]) - {"head"}]
        if not parts or part not in (None, *parts):
            raise InputError(f"{folder} has no subspace of the part {part or 'block'}.")
        part, known = part or parts[0], run.table("positions")["position"]
        verdicts = where(verdicts, part=part).set_index("position")
        subspaces: dict[str | None, ByLayer] = {}
        for name, own in _counterparts(
            positions, known[known.isin(verdicts.index)].tolist()
        ).items():
            verdict, saved = verdicts.loc[own], saved_layers(run, own, part)
            span = [int(at) for at in verdict.get("sites", "").split()] or [int(verdict["layer"])]
            depth = run.finished["format"]["settings"]["depth"]
            chosen = saved if layers == "all" else choose_layers(layers, depth, span)
            subspaces[name] = {at: load_subspace(run, own, Site(at, part)) for at in chosen}
        seen = set(examples["text"][examples["split"] != SPLIT_NAMES[TEST]])
    return Frozen(folder.resolve().name, subspaces, seen)
