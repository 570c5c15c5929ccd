"""Swap a subspace from a source into a base, and see whether it acts as the variable should."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.console import progress
from experiments.method.checks import Measure, by_unit
from experiments.method.controls import Effort, random_bases, swept_ranks
from experiments.method.examples import Pairs, all_correct
from experiments.method.findings import Findings
from experiments.method.model import Model, Models
from experiments.method.probe import Row, basis_key
from experiments.method.verdicts import FOLLOWED, check_table
from stats.edits import Edit, Site
from stats.inputs import Search
from stats.subspace import Basis

RANDOM_DRAWS = 5
_HIGHEST_RANK = 128
_NEAR_THE_BEST = 0.01  # on validation pairs, a lower rank that comes this close is chosen
_RATE = 0.3  # Adam's step, as a share of the size of the basis's entries
_CONDITIONS = ("learned", "untrained", "probe", "whole", "random", "wrong_source")

PairSets = Mapping[str, Pairs]
"""One variable's pairs for `fit`, `validation` and `test`, and perhaps `longer` ones."""


class Swap(NamedTuple):
    layer: int
    rank: int
    condition: str


Agreement = dict[Swap, dict[str, Bool[np.ndarray, "draw outcome"]]]
"""For each swap and set of pairs, where the model writes what it should."""


def _answer_weights(pairs: Pairs) -> Float[np.ndarray, " answer"]:
    """Outcomes that should change and those that should not weigh the same in all, so that
    nothing is gained by breaking the model."""
    changed, kept = (marked / max(marked.sum(), 1) for marked in (pairs.changed, pairs.kept))
    return len(pairs.base) * (changed + kept)[pairs.outcomes]


def _search(
    model: Model, site: Site, pairs: Pairs, steps: int, effort: Effort, seed: int
) -> list[Basis]:
    source = model.read(pairs.source, [site])[site]
    width, rng = source.shape[1], np.random.default_rng([seed, site.layer])
    ranks = swept_ranks(max(1, min(width // 2, _HIGHEST_RANK)), effort.rank_step)
    batches = rng.integers(len(pairs.base), size=(steps, effort.pairs_a_step))
    start = rng.normal(size=(width, max(ranks))) / width**0.5
    search = Search(site, source, _answer_weights(pairs), start, batches, _RATE / width**0.5)
    return model.search(pairs.base, search, ranks)


def _each_rank(site: Site, condition: str, bases: Sequence[Basis]) -> dict[Swap, list[Basis]]:
    return {Swap(site.layer, len(basis), condition): [basis] for basis in bases}


def _controls(site: Site, learned: list[Basis], probe: Basis, seed: int) -> dict[Swap, list[Basis]]:
    ranks, width = [len(basis) for basis in learned], learned[0].shape[1]
    controls = _each_rank(site, "probe", [probe[:rank] for rank in ranks if len(probe)])
    controls |= _each_rank(site, "whole", [np.eye(width)])
    for rank in ranks:
        draws = random_bases(rank, width, RANDOM_DRAWS, [seed, site.layer])
        controls[Swap(site.layer, rank, "random")] = draws
    return controls | _each_rank(site, "wrong_source", learned)


def _score(
    model: Model,
    site: Site,
    sets: PairSets,
    searched: Mapping[Swap, list[Basis]],
    controls: Mapping[Swap, list[Basis]],
) -> Agreement:
    """Only the searches take part in the choice, so only they run on the validation pairs."""
    found: Agreement = defaultdict(dict)
    for part in [part for part in sets if part != "fit"]:
        pairs = sets[part]
        groups = searched if part == "validation" else {**searched, **controls}
        source = model.read(pairs.source, [site])[site]
        needs_wrong = any(swap.condition == "wrong_source" for swap in groups)
        wrong = model.read(pairs.wrong_source, [site])[site] if needs_wrong else source
        edits = [
            Edit.swap(site, wrong if swap.condition == "wrong_source" else source, basis)
            for swap, bases in groups.items()
            for basis in bases
        ]
        correct = all_correct(model.run(pairs.base, edits), pairs.outcomes, len(pairs.units))
        ends = np.cumsum([len(bases) for bases in groups.values()])
        for swap, draws in zip(groups, np.split(correct, ends[:-1]), strict=True):
            found[swap][part] = draws
    return found


def _row(swap: Swap, correct: Mapping[str, np.ndarray], sets: PairSets) -> Row:
    def share(part: str, marked: Callable[[Pairs], np.ndarray]) -> float:
        if part not in correct or not marked(sets[part]).any():
            return np.nan
        return correct[part][:, marked(sets[part])].mean()

    changed, kept = attrgetter("changed"), attrgetter("kept")
    return swap._asdict() | {
        "accuracy": share("test", changed),
        "kept": share("test", kept),
        "longer_accuracy": share("longer", changed),
        "validation_accuracy": share("validation", changed),
        "validation_kept": share("validation", kept),
        "n": int(sets["test"].changed.sum()),
    }


def _chosen(table: pd.DataFrame) -> dict[str, int]:
    """The row of each search that did best on validation pairs."""
    learned, untrained = (table[table["condition"] == name] for name in ("learned", "untrained"))
    merit = learned[["validation_accuracy", "validation_kept"]].mean(axis=1)
    near = learned.assign(loss=-merit)[merit >= merit.max() - _NEAR_THE_BEST]
    # An untrained model keeps nothing, so it gets the swap that scores highest.
    return {
        "learned": near.sort_values(["rank", "loss"]).index[0],
        "untrained": untrained["validation_accuracy"].idxmax(),
    }


def _tables(name: str, found: Agreement, sets: PairSets, seed: int) -> Findings:
    swaps = sorted(found, key=lambda swap: (swap.layer, _CONDITIONS.index(swap.condition)))
    table = pd.DataFrame(_row(swap, found[swap], sets) for swap in swaps)
    best, test = _chosen(table), sets["test"]
    table.insert(0, "variable", name)
    table["chosen"] = table.index.isin(best.values())

    def measure(swap: Swap) -> Measure:
        correct = found[swap]["test"][:, test.changed].mean(axis=0)
        return by_unit(correct, test.units[test.changed])

    evidence = {condition: measure(swaps[row]) for condition, row in best.items()}
    for rival in ("random", "wrong_source"):
        evidence[rival] = measure(swaps[best["learned"]]._replace(condition=rival))
    checks = check_table(FOLLOWED, evidence, seed)
    checks = checks.assign(variable=name, kept=table["kept"][best["learned"]])
    return Findings({"interchange": table, "interchange_checks": checks})


def swap_variables(
    models: Models,
    pairs: Mapping[str, PairSets],
    *,
    layers: Sequence[int],
    probes: Mapping[str, Basis],
    steps: int,
    effort: Effort,
    seed: int,
) -> Findings:
    """The tables `interchange` and `interchange_checks`, for each variable that has `pairs`. The
    arrays are the learned subspaces, under "variable/layer/rank"."""
    findings = Findings()
    found: dict[str, Agreement] = {name: {} for name in pairs}
    with progress("Searching", 2 * len(pairs) * len(layers)) as advance:
        for condition, load in (("learned", models.trained), ("untrained", models.untrained)):
            for (name, sets), layer in product(pairs.items(), layers):
                site, key, controls = Site(layer), basis_key(name, layer), {}
                bases = _search(load(), site, sets["fit"], steps, effort, seed)
                if condition == "learned":
                    controls = _controls(site, bases, probes[key], seed)
                    findings.arrays |= {f"{key}/{len(basis)}": basis for basis in bases}
                searched = _each_rank(site, condition, bases)
                found[name] |= _score(load(), site, sets, searched, controls)
                advance(status=name)
    for name, sets in pairs.items():
        findings.add(_tables(name, found[name], sets, seed))
    return findings
