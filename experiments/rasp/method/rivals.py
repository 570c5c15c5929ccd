"""Score one model on the corrupted sequences and swaps where rival programs disagree."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int

from experiments.console import note, progress
from experiments.method.findings import Findings
from experiments.method.interchange.rivals import SWAP, agreement
from experiments.method.intervene import all_correct, unedited
from experiments.rasp.examples.counterfactuals import encode_pairs
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.method.rival_verdicts import COLUMNS, CORRUPTED, FEWEST_SEQUENCES
from experiments.rasp.method.subject import Subject
from jax_rasp.language.program import Program
from jax_rasp.tasks.corruptions import corrupt
from jax_rasp.tasks.disputes import disputed_outputs, disputed_swaps
from jax_rasp.tasks.pairs import Pairing, SequencePairs, draw_pairs
from jax_rasp.tasks.regions import INPUT, LATER_OUTPUT
from jax_rasp.tasks.task import Rows, lengths_of
from jax_rasp.tasks.tracing import trace_rows
from stats.edits import Edit, Site
from stats.errors import InputError

Row = dict[str, Any]
Programs = Mapping[str, Program]


def _agreement(
    correct: Bool[np.ndarray, " outcome"], units: Int[np.ndarray, " outcome"], seed: int
) -> Row:
    return {"sequences": len(set(units))} | agreement(correct, units, seed)


class _Comparison:
    """Of one program against each of its `rivals`."""

    def __init__(self, subject: Subject, rivals: Programs) -> None:
        self._subject, self._rivals, self._model = subject, rivals, subject.models.trained()
        self._program, self._data = subject.plan.task.program, subject.plan.settings.data
        unseen, longest = subject.sequences.test, self._data.train_length
        self._rows = unseen[lengths_of(unseen) <= longest, :longest]
        self._count = subject.plan.sizes.interchange_pairs

    def _among_outcomes(self, rows: Rows, pairs: SequencePairs, marked: np.ndarray) -> np.ndarray:
        only_marked = pairs._replace(changed=marked, kept=(pairs.changed | pairs.kept) & ~marked)
        return encode_pairs(self._subject.encoding, rows, only_marked, self._data.items).changed

    def corruptions(self, side: str, region: str) -> Iterator[Row]:
        # Every program meets the same corrupted sequences.
        rng, items = np.random.default_rng(self._data.seed), self._data.items
        corrupted = corrupt(self._program, self._rows, region, items, self._count, rng)
        if corrupted is None:
            return
        texts = encode_pairs(self._subject.encoding, *corrupted, items)
        correct = unedited(self._model, all_correct(texts.base, texts.outcomes))
        for name, rival in self._rivals.items():
            disputed = self._among_outcomes(*corrupted, disputed_outputs(rival, *corrupted))
            if len(set(texts.units[disputed])) >= FEWEST_SEQUENCES:
                labels = {"rival": name, "test": CORRUPTED, "of": side}
                yield labels | _agreement(correct[disputed], texts.units[disputed], self._data.seed)

    def _swaps_of(self, variable: str, source: Mapping[Site, np.ndarray]) -> list[Edit]:
        """In the subspace of the labels' means, at several ranks. No search is used, since one can
        find a subspace that works by illusion."""
        subject, sample = self._subject, self._subject.samples[variable]
        x = read_samples(self._model, [sample], [site.layer for site in source])[sample.place]
        edits = []
        for site, means in zip(source, sample.subspaces(x), strict=True):
            ranks = subject.budget.ranks(len(means))
            edits += [Edit.swap(site, source[site], means[:rank]) for rank in ranks]
        return edits

    def swaps(self, variable: str) -> Iterator[Row]:
        """A third of the sequences choose the layer and rank, and the rest are scored."""
        subject = self._subject
        rng = np.random.default_rng(self._data.seed)
        items = self._data.items
        pairing, rows = Pairing(subject.regions[variable]), self._rows
        intact, count = trace_rows(self._program, rows), self._count // 2
        pairs = draw_pairs(self._program, variable, rows, intact, items, count, rng, pairing)
        # After the last block, a swap could simply set the output.
        sites = [Site(layer) for layer in subject.layers[:-1]]
        if not (len(pairs.base) and sites):
            return
        texts = encode_pairs(subject.encoding, rows, pairs, items)
        if not (edits := self._swaps_of(variable, self._model.read(texts.source, sites))):
            return
        correct = all_correct(texts.base, texts.outcomes)(self._model, edits)
        for name, rival in self._rivals.items():
            disputed = self._among_outcomes(rows, pairs, disputed_swaps(rival, rows, pairs))
            chooses, scored = disputed & (texts.units % 3 == 0), disputed & (texts.units % 3 > 0)
            if chooses.any() and len(set(texts.units[scored])) >= FEWEST_SEQUENCES:
                best = correct[:, chooses].mean(axis=1).argmax()
                found = _agreement(correct[best, scored], texts.units[scored], self._data.seed)
                layer = edits[best].site.layer
                yield {"rival": name, "test": SWAP, "of": variable, "layer": layer} | found

    def rows(self) -> Iterator[Row]:
        yield from self.corruptions("the input", INPUT)
        yield from self.corruptions("the output so far", LATER_OUTPUT)
        for variable in self._subject.regions:
            yield from self.swaps(variable)


def compare_programs(subject: Subject, programs: Programs) -> Findings:
    """The table `rivals`: a row for each program, rival and test on which the two disagree."""
    rows = []
    with progress("Programs", len(programs)) as advance:
        for name, program in programs.items():
            plan = replace(subject.plan, task=replace(subject.plan.task, program=program))
            rivals = {other: programs[other] for other in programs if other != name}
            comparison = _Comparison(replace(subject, plan=plan), rivals)
            try:
                found = list(comparison.rows())
            except InputError as error:
                raise InputError(
                    f"A program fails on a corrupted or swapped sequence, so {name} cannot be "
                    f"compared. {error}"
                ) from error
            if not found:
                note(f"  No test was found on which {name} disagrees with a rival.")
            rows += [{"program": name} | row for row in found]
            advance()
    tables = {"rivals": pd.DataFrame(rows).reindex(columns=COLUMNS).astype({"layer": "Int64"})}
    return Findings(tables | {"rival_programs": pd.DataFrame({"program": list(programs)})})
