"""Swap a subspace from a source into a base, and see whether it acts as the variable should."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from experiments.console import progress
from experiments.method.checks import Evidence
from experiments.method.controls import RANDOM_DRAWS, random_bases
from experiments.method.examples import FIT
from experiments.method.findings import Findings
from experiments.method.interchange.search import learn_subspaces
from experiments.method.interchange.tables import Agreement, Swap, SwapTable, halfway
from experiments.method.interchange.verdicts import WRONG_SOURCE
from experiments.method.intervene import all_correct, intervene
from experiments.method.model import Model, Models
from experiments.method.pairs import Counterfactuals, PairSets
from experiments.method.probe import probe
from experiments.rasp.examples.sample import Sample, read_samples
from experiments.rasp.method.budget import Budget
from experiments.rasp.method.probes import basis_key, read_key
from experiments.rasp.method.spans import swap_spans
from jax_rasp.probe import Activations
from stats.edits import Edit, Intervention, Site
from stats.subspace import Basis


def _search(
    model: Model, site: Site, pairs: Counterfactuals, steps: int, budget: Budget, seed: int
) -> list[Basis]:
    return learn_subspaces(
        model,
        site,
        pairs.base,
        model.read(pairs.source, [site])[site],
        pairs.weights[pairs.outcomes],
        ranks_up_to=budget.ranks,
        steps=steps,
        pairs_a_step=budget.pairs_a_step,
        seed=seed,
    )


@dataclass
class _Searched:
    """One variable, and what its swaps have given so far."""

    sets: PairSets
    sample: Sample
    x: Activations
    layers: Sequence[int]
    bases: dict[Swap, Basis] = field(default_factory=dict)
    """Of the swaps that a verdict may rest on."""
    agreement: Agreement = field(default_factory=dict)

    def _readable(self, chosen: Mapping[str, Swap]) -> Evidence:
        """A probe that sees only the swapped subspace, and the mark that it has to pass."""
        sample, column = self.sample, self.layers.index(chosen["best"].layer)
        if len(np.unique(sample.labels[sample.rows(FIT)])) < 2:
            return {}
        inside = self.x[:, column : column + 1] @ self.bases[chosen["best"]].T
        (scores,) = probe(inside, sample).scores
        majority = sample.accuracy(sample.baseline("majority"))
        return {"readable": sample.accuracy(scores), "halfway_readable": halfway(majority)}

    def findings(self, name: str, last_block: int, seed: int) -> Findings:
        swaps = SwapTable(self.agreement, self.sets, last_block)
        checks = swaps.checks(self._readable, seed)
        checks.insert(checks.columns.get_loc("layer"), "variable", name)
        swaps.rows.insert(0, "variable", name)
        tables = {"interchange": swaps.rows, "interchange_checks": checks}
        return Findings({at: table.drop(columns="sites") for at, table in tables.items()})


def _each_rank(site: Site, condition: str, bases: Sequence[Basis]) -> dict[Swap, list[Basis]]:
    return {Swap(site.layer, len(basis), condition): [basis] for basis in bases if len(basis)}


def _controls(
    site: Site, learned: list[Basis], means: list[Basis], read: Basis, seed: int
) -> dict[Swap, Sequence[Basis | None]]:
    ranks, width = [len(basis) for basis in learned], learned[0].shape[1]
    controls: dict[Swap, Sequence[Basis | None]] = {Swap(site.layer, width, "whole"): [None]}
    controls |= _each_rank(site, "probe", [read[:rank] for rank in ranks])
    for rank in sorted({len(basis) for basis in [*learned, *means]} - {0}):
        draws = random_bases(rank, width, RANDOM_DRAWS, [seed, site.layer, rank])
        controls[Swap(site.layer, rank, "random")] = draws
    controls |= _each_rank(site, WRONG_SOURCE["learned"], learned)
    return controls | _each_rank(site, WRONG_SOURCE["means"], means)


def _score(
    model: Model,
    site: Site,
    sets: PairSets,
    candidates: Mapping[Swap, Sequence[Basis | None]],
    controls: Mapping[Swap, Sequence[Basis | None]],
) -> Agreement:
    """The controls take no part in the choice, so they run only on the test and longer pairs."""
    found: Agreement = defaultdict(dict)
    for part in [part for part in sets if part != "fit"]:
        pairs = sets[part]
        groups = {**candidates, **controls} if part in ("test", "longer") else candidates
        source = model.read(pairs.source, [site])[site]
        from_wrong = [swap for swap in groups if swap.condition in WRONG_SOURCE.values()]
        wrong = model.read(pairs.wrong_source, [site])[site] if from_wrong else source
        conditions: dict[Swap, list[Intervention]] = {
            swap: [Edit.swap(site, wrong if swap in from_wrong else source, at) for at in bases]
            for swap, bases in groups.items()
        }
        correct = intervene(model, all_correct(pairs.base, pairs.outcomes), conditions)
        for swap, draws in correct.items():
            found[swap][part] = draws
    return found


def swap_variables(
    models: Models,
    pairs: Mapping[str, PairSets],
    samples: Mapping[str, Sample],
    *,
    layers: Sequence[int],
    probes: Mapping[str, Basis],
    steps: int,
    budget: Budget,
    seed: int,
) -> Findings:
    """The tables of the swaps, in one layer and in a span, for each variable that has `pairs`. The
    arrays are the learned subspaces, under "variable/layer/rank"."""
    findings, last_block = Findings(), models.trained().depth - 1
    activations = read_samples(models.trained(), [samples[name] for name in pairs], layers)
    searched = {
        name: _Searched(sets, samples[name], activations[samples[name].place], layers)
        for name, sets in pairs.items()
    }
    from_labels = {name: at.sample.subspaces(at.x) for name, at in searched.items()}
    joint = {
        name: swap_spans(
            models.trained(),
            pairs[name],
            dict(zip(map(Site, layers), bases, strict=True)),
            samples[name].place,
            seed,
        )
        for name, bases in from_labels.items()
    }
    with progress("Searching", 2 * len(pairs) * len(layers)) as advance:
        for condition, load in (("learned", models.trained), ("untrained", models.untrained)):
            for (name, sets), (column, layer) in product(pairs.items(), enumerate(layers)):
                site, controls = Site(layer), {}
                bases = _search(load(), site, sets["fit"], steps, budget, seed)
                candidates = _each_rank(site, condition, bases)
                if condition == "learned":
                    for basis in bases:
                        findings.arrays[f"{basis_key(name, layer)}/{len(basis)}"] = basis
                    means = from_labels[name][column]
                    cuts = [*(means[: len(basis)] for basis in bases), means]
                    candidates |= _each_rank(site, "means", cuts)
                    searched[name].bases |= {swap: basis for swap, (basis,) in candidates.items()}
                    controls = _controls(site, bases, cuts, probes[read_key(name, layer)], seed)
                searched[name].agreement |= _score(load(), site, sets, candidates, controls)
                advance(status=name)
    for name, each in searched.items():
        findings.add(each.findings(name, last_block, seed))
        findings.add(joint[name], variable=name)
    return findings
