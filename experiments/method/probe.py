"""Probe every variable at every layer, beside the controls."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.console import note, progress
from experiments.method.checks import Evidence, Measure, by_unit
from experiments.method.examples import Examples
from experiments.method.findings import Findings
from experiments.method.model import Model, Models
from experiments.method.verdicts import DECODABLE, check_table
from jax_rasp.probe import Activations, ProbeSweep, probe_sweep
from stats.edits import EMBEDDING, Site
from stats.lookup import balanced_accuracy

STRENGTHS = (1e-2, 1e-3, 1e-5)
# The residual stream has no special axes, and scaling them apart would tilt the subspace found.
fit_probes = partial(probe_sweep, strengths=STRENGTHS, standardise=False)

Correct = Bool[np.ndarray, "split example"]
Row = dict[str, Any]


def basis_key(name: str, layer: int) -> str:
    """The name under which a variable's subspace at one layer is saved."""
    return f"{name}/{layer}"


def read_both(
    model: Model, fit: Examples, test: Examples, layers: Sequence[int]
) -> tuple[Activations, Activations]:
    sites = [Site(layer) for layer in layers]
    return fit.activations(model, sites), test.activations(model, sites)


def accuracies(correct: Correct, test: Examples, name: str) -> dict[str, float]:
    """A probe's scores, averaged over the splits."""
    inside, longer = correct[:, ~test.longer], correct[:, test.longer]
    return {
        "accuracy": inside.mean(),
        "split_sd": inside.mean(axis=1).std(ddof=1) if len(inside) > 1 else np.nan,
        "balanced_accuracy": balanced_accuracy(inside, test.labels[name][~test.longer]).mean(),
        "longer_accuracy": longer.mean() if longer.size else np.nan,
    }


def fit_details(sweep: ProbeSweep, layer: int) -> Row:
    best = sweep.chosen[layer]
    return {
        "validation_accuracy": sweep.validation_accuracy[layer, :, best].mean(),
        "strength": sweep.strengths[best],
        "converged": sweep.converged[layer].all(),
    }


def _measure(correct: Correct, test: Examples) -> Measure:
    return by_unit(correct[:, ~test.longer].mean(axis=0), test.units[~test.longer])


def _probe_rows(
    name: str, condition: str, sweep: ProbeSweep, x: Activations, test: Examples, layers: list[int]
) -> tuple[list[Row], Measure]:
    """A row for each layer, and the accuracy of the layer that did best on validation units."""
    correct = sweep.predict(x) == test.labels[name]
    details = [fit_details(sweep, index) for index in range(len(layers))]
    best = np.argmax([fit["validation_accuracy"] for fit in details])
    rows = [
        {"variable": name, "layer": layer, "condition": condition}
        | accuracies(correct[index], test, name)
        | details[index]
        | {"chosen": index == best, "rank": len(sweep.basis(index))}
        for index, layer in enumerate(layers)
    ]
    return rows, _measure(correct[best], test)


def _guess_rows(name: str, test: Examples, layers: list[int]) -> tuple[list[Row], Evidence]:
    rows, evidence = [], {}
    for condition, guess in test.guesses[name].items():
        correct = (guess == test.labels[name])[None]
        evidence[condition] = _measure(correct, test)
        rows += [
            {"variable": name, "layer": layer, "condition": condition}
            | accuracies(correct, test, name)
            for layer in layers
        ]
    if lookups := [measure for condition, measure in evidence.items() if condition != "majority"]:
        evidence["lookup"] = max(lookups, key=lambda measure: measure.estimate)
    return rows, evidence


def probe_variables(
    models: Models, fit: Examples, test: Examples, layers: Sequence[int], *, splits: int, seed: int
) -> Findings:
    """The tables `probes` and `probe_checks`, for `layers` and the embedding. The arrays are the
    directions that the first split's probes read."""
    layers, seeds = [EMBEDDING, *layers], range(seed, seed + splits)
    trained = read_both(models.trained(), fit, test, layers)
    untrained = read_both(models.untrained(), fit, test, layers)
    rows, checks, bases = [], [], {}
    with progress("Probe sweeps", 3 * len(fit.labels)) as advance:
        for name, labels in fit.labels.items():
            guess_rows, evidence = _guess_rows(name, test, layers)
            for condition, (fit_x, test_x), targets in (
                ("trained", trained, labels),
                ("untrained", untrained, labels),
                ("shuffled", trained, np.random.default_rng(seed).permutation(labels)),
            ):
                sweep = fit_probes(fit_x, targets, fit.units, seeds=seeds)
                found, evidence[condition] = _probe_rows(
                    name, condition, sweep, test_x, test, layers
                )
                rows += found
                if condition == "trained":
                    for index, layer in enumerate(layers):
                        bases[basis_key(name, layer)] = sweep.basis(index)
                advance(status=name)
            rows += guess_rows
            possible = [check for check in DECODABLE if check.can_run(evidence)]
            checks.append(check_table(possible, evidence, seed).assign(variable=name))
    table = pd.DataFrame(rows).astype({"rank": "Int64"})
    if unconverged := int(table["converged"].eq(False).sum()):
        note(f"  Probes did not converge in {unconverged} rows of probes.csv. See `converged`.")
    return Findings({"probes": table, "probe_checks": pd.concat(checks)}, arrays=bases)
