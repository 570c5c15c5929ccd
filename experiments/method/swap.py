"""Swap a subspace from a source into a base, and see whether it acts as the variable should."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import product

import numpy as np
from jaxtyping import Float

from experiments.console import progress
from experiments.method.controls import Effort, random_bases
from experiments.method.correlates import held_apart
from experiments.method.examples import Pairs, PairSets, Sample, all_correct, read_samples
from experiments.method.findings import Findings
from experiments.method.model import Model, Models
from experiments.method.probe import basis_key, read_key
from experiments.method.swap_tables import Agreement, Searched, Swap, swap_tables
from experiments.method.swap_verdicts import WRONG_SOURCE
from stats.checks import Matrix, encode, group_means
from stats.edits import Edit, Site
from stats.inputs import Search
from stats.subspace import Basis, pca

RANDOM_DRAWS = 5
_HIGHEST_RANK = 128
_RATE = 0.3  # Adam's step, as a share of the size of the basis's entries
_DORMANT = 1e-4  # a direction with less than this share of the mean variance does not vary


def _answer_weights(pairs: Pairs) -> Float[np.ndarray, " answer"]:
    """Outcomes that should change and those that should not weigh the same in all, so that
    nothing is gained by breaking the model."""
    changed, kept = (marked / max(marked.sum(), 1) for marked in (pairs.changed, pairs.kept))
    return len(pairs.base) * (changed + kept)[pairs.outcomes]


def _varying(x: Matrix) -> Basis:
    """The principal axes along which the rows vary, strongest first."""
    if not np.ptp(x, axis=0).any():
        return x[:0]
    axes = pca(x)
    return axes.basis[axes.variance > _DORMANT * axes.variance.sum() / x.shape[1]]


def _search(
    model: Model, site: Site, pairs: Pairs, steps: int, effort: Effort, seed: int
) -> list[Basis]:
    """It keeps to where the activations vary. Elsewhere it could write into a direction that the
    model reads but never uses itself."""
    source = model.read(pairs.source, [site])[site]
    width, rng = source.shape[1], np.random.default_rng([seed, site.layer])
    span = _varying(source)
    if not len(span):  # no swap can do anything
        span = np.eye(width)
    ranks = effort.ranks(max(1, min(width // 2, _HIGHEST_RANK, len(span))))
    batches = rng.integers(len(pairs.base), size=(steps, effort.pairs_a_step))
    start = rng.normal(size=(width, max(ranks))) / width**0.5
    weights, rate = _answer_weights(pairs), _RATE / width**0.5
    search = Search(site, source, weights, start, batches, rate, within=span.T @ span)
    return model.search(pairs.base, search, ranks)


def _each_rank(site: Site, condition: str, bases: Sequence[Basis]) -> dict[Swap, list[Basis]]:
    return {Swap(site.layer, len(basis), condition): [basis] for basis in bases if len(basis)}


def _controls(
    site: Site, learned: list[Basis], means: list[Basis], probe: Basis, seed: int
) -> dict[Swap, list[Basis]]:
    ranks, width = [len(basis) for basis in learned], learned[0].shape[1]
    controls = _each_rank(site, "probe", [probe[:rank] for rank in ranks])
    controls |= _each_rank(site, "whole", [np.eye(width)])
    for rank in sorted({len(basis) for basis in [*learned, *means]} - {0}):
        draws = random_bases(rank, width, RANDOM_DRAWS, [seed, site.layer])
        controls[Swap(site.layer, rank, "random")] = draws
    controls |= _each_rank(site, WRONG_SOURCE["learned"], learned)
    return controls | _each_rank(site, WRONG_SOURCE["means"], means)


def _score(
    model: Model,
    site: Site,
    sets: PairSets,
    candidates: Mapping[Swap, list[Basis]],
    controls: Mapping[Swap, list[Basis]],
) -> Agreement:
    """The controls take no part in the choice, so they run only on the test and longer pairs."""
    found: Agreement = defaultdict(dict)
    for part in [part for part in sets if part != "fit"]:
        pairs = sets[part]
        groups = {**candidates, **controls} if part in ("test", "longer") else candidates
        source = model.read(pairs.source, [site])[site]
        from_wrong = [swap for swap in groups if swap.condition in WRONG_SOURCE.values()]
        wrong = model.read(pairs.wrong_source, [site])[site] if from_wrong else source
        edits = [
            Edit.swap(site, wrong if swap in from_wrong else source, basis)
            for swap, bases in groups.items()
            for basis in bases
        ]
        correct = all_correct(model.run(pairs.base, edits), pairs.outcomes, len(pairs.units))
        ends = np.cumsum([len(bases) for bases in groups.values()])
        for swap, draws in zip(groups, np.split(correct, ends[:-1]), strict=True):
            found[swap][part] = draws
    return found


def mean_differences(x: Matrix, labels: np.ndarray) -> Basis:
    """Each label's mean counts as often as the label occurs, since a rare one's is mostly noise."""
    codes = encode(labels, len(x))
    return _varying(group_means(x.astype(np.float64), codes)[codes])


def swap_variables(
    models: Models,
    pairs: Mapping[str, PairSets],
    samples: Mapping[str, Sample],
    *,
    layers: Sequence[int],
    last_block: int,
    probes: Mapping[str, Basis],
    steps: int,
    effort: Effort,
    seed: int,
) -> Findings:
    """The tables `interchange` and `interchange_checks`, for each variable that has `pairs`. The
    arrays are the learned subspaces, under "variable/layer/rank"."""
    findings = Findings()
    activations = read_samples(models.trained(), [samples[name] for name in pairs], layers)
    searched = {
        name: Searched(name, sets, samples[name], activations[samples[name].place], layers)
        for name, sets in pairs.items()
    }
    apart = {name: held_apart(at.x.fit, at.sample, name, seed) for name, at in searched.items()}
    with progress("Searching", 2 * len(pairs) * len(layers)) as advance:
        for condition, load in (("learned", models.trained), ("untrained", models.untrained)):
            for (name, sets), (column, layer) in product(pairs.items(), enumerate(layers)):
                site, controls = Site(layer), {}
                bases = _search(load(), site, sets["fit"], steps, effort, seed)
                candidates = _each_rank(site, condition, bases)
                if condition == "learned":
                    for basis in bases:
                        findings.arrays[f"{basis_key(name, layer)}/{len(basis)}"] = basis
                    means = mean_differences(apart[name][:, column], samples[name].fit.labels[name])
                    cuts = [*(means[: len(basis)] for basis in bases), means]
                    candidates |= _each_rank(site, "means", cuts)
                    searched[name].bases |= {swap: basis for swap, (basis,) in candidates.items()}
                    controls = _controls(site, bases, cuts, probes[read_key(name, layer)], seed)
                searched[name].agreement |= _score(load(), site, sets, candidates, controls)
                advance(status=name)
    for each in searched.values():
        findings.add(swap_tables(each, last_block, seed))
    return findings
