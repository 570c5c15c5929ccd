"""Erase each variable from each layer, and score the output beside random erasures."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from experiments.console import progress
from experiments.method.controls import Effort, Erasers, Erasure, papers_projection, random_bases
from experiments.method.correlates import held_apart, inseparable_from, without_markers
from experiments.method.examples import Column, Read, Sample, Trials, read_samples
from experiments.method.findings import Findings
from experiments.method.model import Model
from experiments.method.penalties import fit_each_layer
from experiments.method.probe import (
    Row,
    accuracies,
    basis_key,
    correct_by_layer,
    fit_details,
    read_key,
)
from experiments.method.scorer import Correct, score_erasures
from experiments.method.use import Choice, UseTest, UseTrials
from experiments.method.verdicts import why_erasure_fails
from jax_rasp.probe import Activations, fitted_rows
from stats.subspace import Basis

RANDOM_DRAWS = 10
_TABLE = 1  # a stream of random subspaces
_SHARED = ""  # stands for the variable, in an erasure that serves all of them


def _by_length(correct: Correct, trials: Trials) -> Iterator[Row]:
    lengths, codes, sizes = np.unique(trials.lengths, return_inverse=True, return_counts=True)
    for draw, by_text in enumerate(correct):
        shares = np.bincount(codes, weights=by_text) / sizes
        for length, share, size in zip(lengths, shares, sizes, strict=True):
            yield {"length": length, "exact_match": share, "n": size, "draw": draw}


class _Layer:
    """One variable's whole erasures at one layer, by method."""

    def __init__(self, erasers: Erasers, labels: np.ndarray, papers: Basis, read: Basis) -> None:
        self.erasers = erasers
        self.wholes = {
            "probe": papers_projection(papers),
            "centred": erasers.mean_kept(read),
            "leace": erasers.leace(labels),
        }


def _layer_rows(
    model: Model, trials: Trials, layer: int, found: Mapping[str, _Layer], effort: Effort, seed: int
) -> Iterator[Row]:
    """Every variable's rows of erasure.csv for one layer. They share the random subspaces."""
    groups: dict[tuple[str, str, int], list[Erasure]] = {}  # by variable, method and rank
    listed = []
    whole_ranks = {each.wholes["probe"].eraser.rank for each in found.values()}
    for name, each in found.items():
        groups[_SHARED, "intact", 0] = [each.wholes["centred"].top(0)]
        listed.append((name, (_SHARED, "intact", 0), True))
        for method, whole in each.wholes.items():
            for rank in effort.ranks(whole.eraser.rank):
                is_whole = rank == whole.eraser.rank
                added = {(name, method, rank): [whole.top(rank)]}
                if method == "probe":
                    draws = RANDOM_DRAWS if rank in whole_ranks else effort.cut_draws
                    bases = random_bases(rank, each.erasers.width, draws, [seed, layer])
                    added[_SHARED, "random", rank] = [papers_projection(basis) for basis in bases]
                if method == "centred" and is_whole:
                    matched = each.erasers.variance_matched(whole, RANDOM_DRAWS, _TABLE)
                    added[name, "variance_matched", rank] = matched
                groups |= added
                listed += [(name, key, is_whole) for key in added]
    results = score_erasures(model, trials, layer, groups)
    for name, key, is_whole in listed:
        removed = [found[name].erasers.variance_removed(erasure) for erasure in groups[key]]
        for row in _by_length(results[key], trials):
            head = {"variable": name, "layer": layer, "method": key[1], "rank": key[2]}
            yield head | row | {"whole": is_whole, "variance_removed": removed[row["draw"]]}


def _refit_rows(
    name: str,
    erasures: Mapping[Choice, Erasure],
    sample: Sample,
    activations: Read,
    layers: Sequence[int],
    seed: int,
) -> Iterator[Row]:
    """A new probe on what each erasure leaves."""

    def erased(x: Activations) -> Activations:
        left = [
            erasure.eraser.erase(x[:, layers.index(choice.layer)])
            for choice, erasure in erasures.items()
        ]
        return np.stack(left, axis=1)

    fit_x, test_x = map(erased, activations)
    # Scaling would blow up the rounding error that stands where a feature was.
    fit_x *= fit_x.std(axis=0) > 1e-5 * activations.fit.std(axis=0).mean()
    sweeps = fit_each_layer(fit_x, sample.fit.labels[name], sample.fit.units, [seed])
    found = correct_by_layer(sweeps, test_x, sample.test, name)
    for choice, sweep, correct in zip(erasures, sweeps, found, strict=True):
        head = {"variable": name, **choice._asdict()}
        yield head | accuracies(correct, sample.test, name) | fit_details(sweep)


def check_use(
    model: Model,
    name: str,
    sample: Sample,
    x: Activations,
    *,
    trials: UseTrials,
    layers: Sequence[int],
    last_block: int,
    effort: Effort,
    seed: int,
) -> Iterator[tuple[Choice, Erasure, pd.DataFrame]]:
    """The test of use for one variable, whose fit has the activations `x`.

    An erasure after the last block removes the output itself. So that block is tested apart, and
    only if the earlier ones leave the verdict open.
    """
    apart, is_trivial = held_apart(x, sample, name, seed), sample.is_trivial(name)
    labels = without_markers(sample.fit.labels[name], sample.markers, seed)
    tied = " or ".join(inseparable_from(sample, name))

    def shuffled(draw: int) -> Column:
        return without_markers(sample.shuffled(name, draw), sample.markers, seed)

    for read_out in (False, True):
        erasers = {
            layer: Erasers(apart[:, column], sample.place, seed)
            for column, layer in enumerate(layers)
            if (layer == last_block) == read_out
        }
        # A trivial variable's verdict does not wait on the shuffles, which are most of the cost.
        test = UseTest(model, erasers, shuffled, trials, effort)
        if tested := test.run(labels, seed, with_shuffles=not is_trivial):
            choice, erasure, checks = tested
            about = {"positions": sample.place, "inseparable_from": tied, "read_out": read_out}
            yield choice, erasure, checks.assign(variable=name, **about)
            if is_trivial or not why_erasure_fails(checks):
                return


def erase_variables(
    model: Model,
    samples: Mapping[str, Sample],
    *,
    trials: Trials,
    use_trials: UseTrials,
    layers: Sequence[int],
    last_block: int,
    probes: Mapping[str, Basis],
    effort: Effort,
    seed: int,
) -> Findings:
    """The tables `erasure`, `refit` and `erasure_checks`. `probes` are the arrays of the probes."""
    activations = read_samples(model, [*samples.values()], layers)

    def at_layer(name: str, layer: int) -> _Layer:
        sample = samples[name]
        fitted = fitted_rows(sample.fit.units, seed)  # those of the first split's probe
        x = activations[sample.place].fit[fitted, layers.index(layer)]
        papers, read = probes[basis_key(name, layer)], probes[read_key(name, layer)]
        return _Layer(Erasers(x, sample.place, seed), sample.fit.labels[name][fitted], papers, read)

    found = {layer: {name: at_layer(name, layer) for name in samples} for layer in layers}
    width = next(iter(activations.values())).fit.shape[-1]
    findings = Findings()
    with progress("Erasing", len(layers) + len(samples)) as advance:
        for layer in layers:
            rows = pd.DataFrame(_layer_rows(model, trials, layer, found[layer], effort, seed))
            findings.add(Findings({"erasure": rows.assign(width=width)}))
            advance()
        for name, sample in samples.items():
            x, erasures = activations[sample.place], {}
            for layer in layers:
                for method in ("probe", "leace"):
                    whole = found[layer][name].wholes[method]
                    erasures[Choice(layer, method, whole.eraser.rank)] = whole
            tested = check_use(
                model,
                name,
                sample,
                x.fit,
                trials=use_trials,
                layers=layers,
                last_block=last_block,
                effort=effort,
                seed=seed,
            )
            for choice, erasure, checks in tested:
                erasures[choice._replace(method="verdict")] = erasure
                findings.add(Findings({"erasure_checks": checks}))
            refits = _refit_rows(name, erasures, sample, x, layers, seed)
            findings.add(Findings({"refit": pd.DataFrame(refits)}))
            advance()
    return findings
