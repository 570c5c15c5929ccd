"""Erase each variable from each layer, and score the output beside random erasures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.console import progress
from experiments.method.checks import Measure
from experiments.method.controls import Effort, Erasers, Erasure, papers_projection, random_bases
from experiments.method.examples import Examples, Trials, all_correct
from experiments.method.findings import Findings
from experiments.method.model import Model
from experiments.method.probe import Row, accuracies, basis_key, fit_details, fit_probes, read_both
from experiments.method.verdicts import USED, check_table
from jax_rasp.probe import Activations, fitted_rows
from stats.edits import Edit, Site
from stats.inference import sign_flip_p
from stats.subspace import Basis

RANDOM_DRAWS = 10
VERDICT_DRAWS = 20
_CHOOSING_DRAWS = 2
_CHOOSING, _TABLE, _VERDICT = range(3)  # streams of random subspaces
_SHARED = ""  # stands for the variable, in an erasure that serves all of them

Key = TypeVar("Key")
Correct = Bool[np.ndarray, "draw text"]


class Choice(NamedTuple):
    layer: int
    method: str
    rank: int


class _Scorer:
    """Exact match on fixed texts. Every length weighs the same."""

    def __init__(self, model: Model, trials: Trials) -> None:
        self._model, self._inputs = model, trials.inputs
        self._lengths, self._codes, self._sizes = np.unique(
            trials.lengths, return_inverse=True, return_counts=True
        )

    def run(self, layer: int, groups: Mapping[Key, Sequence[Erasure]]) -> dict[Key, Correct]:
        erasures = [erasure for group in groups.values() for erasure in group]
        correct = np.empty((len(erasures), len(self._inputs)), dtype=bool)
        for everywhere in {erasure.everywhere for erasure in erasures}:
            inputs = self._inputs.marked_everywhere() if everywhere else self._inputs
            chosen = [at for at, erasure in enumerate(erasures) if erasure.everywhere == everywhere]
            edits = [Edit.erase(Site(layer), erasures[at].eraser) for at in chosen]
            scores = self._model.run(inputs, edits)
            correct[chosen] = all_correct(scores, inputs.text_of_answer, len(inputs))
        ends = np.cumsum([len(group) for group in groups.values()])
        return dict(zip(groups, np.split(correct, ends[:-1]), strict=True))

    def weighted(
        self, layer: int, groups: Mapping[Key, Sequence[Erasure]]
    ) -> dict[Key, Float[np.ndarray, "draw text"]]:
        """As `run`, scaled so that the mean over texts is the mean over lengths."""
        weights = self._sizes.mean() / self._sizes[self._codes]
        return {key: correct * weights for key, correct in self.run(layer, groups).items()}

    def table_rows(self, correct: Correct) -> Iterator[Row]:
        for draw, by_text in enumerate(correct):
            shares = np.bincount(self._codes, weights=by_text) / self._sizes
            for length, share, size in zip(self._lengths, shares, self._sizes, strict=True):
                yield {"length": length, "exact_match": share, "n": size, "draw": draw}


def _choose(by_layer: Mapping[int, Erasers], validation: _Scorer) -> Choice | None:
    """The erasure that hurts most beyond the worst of its controls. A tie goes to more damage,
    and then to a lower rank."""
    merits = {}
    for layer, erasers in by_layer.items():
        groups = {("intact", 0): [erasers.erasure("centred", 0)]}
        for method, rank in erasers.candidates():
            erasure = erasers.erasure(method, rank)
            matched = erasers.variance_matched(erasure, _CHOOSING_DRAWS, _CHOOSING)
            groups[method, rank] = [erasure, *matched]
            groups[f"random {method}", rank] = erasers.random(
                method, rank, _CHOOSING_DRAWS, _CHOOSING
            )
        by_text = validation.weighted(layer, groups)
        found = {key: values.mean(axis=1) for key, values in by_text.items()}
        for method, rank in erasers.candidates():
            erased, *equal_variance = found[method, rank]
            controls = (equal_variance, found[f"random {method}", rank], found["intact", 0])
            margin = min(map(np.mean, controls)) - erased
            merits[Choice(layer, method, rank)] = (margin, -erased, -rank)
    return max(merits, key=merits.__getitem__, default=None)


def _use_checks(erasers: Erasers, choice: Choice, test: _Scorer, seed: int) -> pd.DataFrame:
    erasure = erasers.erasure(choice.method, choice.rank)
    groups = {
        "erased": [erasure],
        "intact": [erasers.erasure(choice.method, 0)],
        "random": erasers.random(choice.method, choice.rank, RANDOM_DRAWS, _VERDICT),
        "variance_matched": erasers.variance_matched(erasure, VERDICT_DRAWS, _VERDICT),
    }
    found = test.weighted(choice.layer, groups)
    evidence, details = {}, {}
    for name, values in found.items():
        margins = values.mean(axis=1) - found["erased"].mean()
        # Subspaces differ among themselves, which a test over texts alone would miss.
        p = sign_flip_p(margins, seed=seed) if len(margins) > 1 else np.nan
        evidence[name] = Measure(values.mean(axis=0), p=p)
        details[name] = {
            "draws": len(margins),
            "draws_as_harmful": int((margins <= 0).sum()),
            "control_variance_removed": np.mean([*map(erasers.variance_removed, groups[name])]),
        }
    table = check_table(USED, evidence, seed).join(
        pd.DataFrame(details.values(), index=[*details]), on="measure"
    )
    return table.assign(variance_removed=erasers.variance_removed(erasure), **choice._asdict())


def _layer_rows(
    layer: int, by_variable: Mapping[str, Erasers], test: _Scorer, seed: int, cut_draws: int
) -> Iterator[Row]:
    """Every variable's rows of erasure.csv for one layer. They share the random subspaces."""
    groups: dict[tuple[str, str, int], list[Erasure]] = {}  # by variable, method and rank
    listed = []
    whole_ranks = {erasers.rank("probe") for erasers in by_variable.values()}
    for name, erasers in by_variable.items():
        groups[_SHARED, "intact", 0] = [erasers.erasure("centred", 0)]
        listed.append((name, (_SHARED, "intact", 0), True))
        for method in ("probe", "centred", "leace"):
            for rank in erasers.ranks(method):
                erasure, whole = erasers.erasure(method, rank), rank == erasers.rank(method)
                added = {(name, method, rank): [erasure]}
                if method == "probe":
                    draws = RANDOM_DRAWS if rank in whole_ranks else cut_draws
                    bases = random_bases(rank, erasers.width, draws, [seed, layer])
                    added[_SHARED, "random", rank] = [papers_projection(basis) for basis in bases]
                if method == "centred" and whole:
                    matched = erasers.variance_matched(erasure, RANDOM_DRAWS, _TABLE)
                    added[name, "variance_matched", rank] = matched
                groups |= added
                listed += [(name, key, whole) for key in added]
    results = test.run(layer, groups)
    for name, key, whole in listed:
        removed = [by_variable[name].variance_removed(erasure) for erasure in groups[key]]
        for row in test.table_rows(results[key]):
            head = {"variable": name, "layer": layer, "method": key[1], "rank": key[2]}
            yield head | row | {"whole": whole, "variance_removed": removed[row["draw"]]}


def _refit_rows(
    name: str,
    erasures: Mapping[Choice, Erasure],
    examples: tuple[Examples, Examples],
    activations: tuple[Activations, Activations],
    layers: Sequence[int],
    seed: int,
) -> Iterator[Row]:
    """A new probe on what each erasure leaves. The pairs are the fit's and the test's."""

    def erased(x: Activations) -> Activations:
        left = [
            erasure.eraser.erase(x[:, layers.index(choice.layer)])
            for choice, erasure in erasures.items()
        ]
        return np.stack(left, axis=1)

    fit, test = examples
    fit_x, test_x = map(erased, activations)
    # Scaling would blow up the rounding error that stands where a feature was.
    fit_x *= fit_x.std(axis=0) > 1e-5 * activations[0].std(axis=0).mean()
    sweep = fit_probes(fit_x, fit.labels[name], fit.units, seeds=[seed])
    correct = sweep.predict(test_x) == test.labels[name]
    for index, choice in enumerate(erasures):
        head = {"variable": name, **choice._asdict()}
        yield head | accuracies(correct[index], test, name) | fit_details(sweep, index)


def erase_variables(
    model: Model,
    fit: Examples,
    test: Examples,
    *,
    validation_trials: Trials,
    test_trials: Trials,
    layers: Sequence[int],
    probes: Mapping[str, Basis],
    effort: Effort,
    seed: int,
) -> Findings:
    """The tables `erasure`, `refit` and `erasure_checks`. `probes` are the arrays of the probes.

    The erasure that a verdict rests on is chosen on the validation trials.
    """
    activations = read_both(model, fit, test, layers)
    fitted = fitted_rows(fit.units, seed)  # those of the first split's probe
    erasers = {
        name: {
            layer: Erasers(
                activations[0][fitted, column],
                labels[fitted],
                probes[basis_key(name, layer)],
                seed,
                effort.rank_step,
            )
            for column, layer in enumerate(layers)
        }
        for name, labels in fit.labels.items()
    }
    validation_scorer, scorer = _Scorer(model, validation_trials), _Scorer(model, test_trials)
    findings = Findings()
    with progress("Erasing", len(layers) + len(erasers)) as advance:
        for layer in layers:
            by_variable = {name: by_layer[layer] for name, by_layer in erasers.items()}
            rows = pd.DataFrame(_layer_rows(layer, by_variable, scorer, seed, effort.cut_draws))
            findings.add(Findings({"erasure": rows.assign(width=activations[0].shape[-1])}))
            advance()
        for name, by_layer in erasers.items():
            refitted = [
                Choice(layer, method, by_layer[layer].rank(method))
                for layer in layers
                for method in ("probe", "leace")
            ]
            if choice := _choose(by_layer, validation_scorer):
                checks = _use_checks(by_layer[choice.layer], choice, scorer, seed)
                findings.add(Findings({"erasure_checks": checks.assign(variable=name)}))
                refitted.append(choice)
            erasures = {at: by_layer[at.layer].erasure(at.method, at.rank) for at in refitted}
            refits = _refit_rows(name, erasures, (fit, test), activations, layers, seed)
            findings.add(Findings({"refit": pd.DataFrame(refits)}))
            advance()
    return findings
