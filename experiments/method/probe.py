"""Probe every variable at every layer, beside the controls."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.console import note, progress
from experiments.method.checks import Evidence, Measure, by_unit
from experiments.method.examples import Examples, Read, Sample, read_samples
from experiments.method.findings import Findings
from experiments.method.model import Models
from experiments.method.penalties import fit_each_layer, grid_edge
from experiments.method.verdicts import RISING, check_table, reading_checks
from jax_rasp.probe import Activations, ProbeSweep
from jax_rasp.runtime.threads import two_at_a_time
from stats.edits import EMBEDDING
from stats.lookup import balanced_accuracy

Correct = Bool[np.ndarray, "split example"]
Row = dict[str, Any]


def basis_key(name: str, layer: int) -> str:
    """The name under which a variable's subspace at one layer is saved."""
    return f"{name}/{layer}"


def read_key(name: str, layer: int) -> str:
    """The same for the probe at the positions where the variable is read."""
    return f"{basis_key(name, layer)}/read"


def correct_by_layer(
    sweeps: Sequence[ProbeSweep], x: Activations, test: Examples, name: str
) -> list[Correct]:
    return [
        sweep.predict(x[:, layer : layer + 1])[0] == test.labels[name]
        for layer, sweep in enumerate(sweeps)
    ]


def accuracies(correct: Correct, test: Examples, name: str) -> dict[str, float]:
    """A probe's scores, averaged over the splits."""
    inside, longer = correct[:, ~test.longer], correct[:, test.longer]
    return {
        "accuracy": inside.mean(),
        "split_sd": inside.mean(axis=1).std(ddof=1) if len(inside) > 1 else np.nan,
        "balanced_accuracy": balanced_accuracy(inside, test.labels[name][~test.longer]).mean(),
        "longer_accuracy": longer.mean() if longer.size else np.nan,
    }


def fit_details(sweep: ProbeSweep) -> Row:
    """Of a sweep of one layer."""
    (best,) = sweep.chosen
    return {
        "validation_accuracy": sweep.validation_accuracy[0, :, best].mean(),
        "strength": sweep.strengths[best],
        "converged": sweep.converged[0, :, best].all(),
        "grid_edge": grid_edge(sweep),
    }


def accuracy_by_unit(correct: Correct, test: Examples) -> Measure:
    return by_unit(correct[:, ~test.longer].mean(axis=0), test.units[~test.longer])


class _Probes:
    """Those of one variable under one condition, at every layer."""

    def __init__(
        self, name: str, sample: Sample, x: Read, targets: np.ndarray, seeds: Sequence[int]
    ) -> None:
        self._name, self._sample = name, sample
        self.sweeps = fit_each_layer(x.fit, targets, sample.fit.units, seeds)
        self._correct = correct_by_layer(self.sweeps, x.test, sample.test, name)
        self._details = [fit_details(sweep) for sweep in self.sweeps]
        self._best = int(np.argmax([fit["validation_accuracy"] for fit in self._details]))

    def at_best_layer(self) -> Measure:
        """The layer is the one that did best on validation units."""
        return accuracy_by_unit(self._correct[self._best], self._sample.test)

    def rows(self, condition: str, layers: Sequence[int]) -> Iterator[Row]:
        for index, layer in enumerate(layers):
            yield (
                {"variable": self._name, "layer": layer, "condition": condition}
                | accuracies(self._correct[index], self._sample.test, self._name)
                | self._details[index]
                | {"chosen": index == self._best, "rank": len(self.sweeps[index].basis(0))}
                | {"positions": self._sample.place}
            )

    def by_position(self, layers: Sequence[int]) -> pd.DataFrame:
        """At the lengths of the fit."""
        test = self._sample.test
        places = test.positions[~test.longer]
        found = pd.concat(
            places.assign(layer=layer, correct=correct[:, ~test.longer].mean(axis=0))
            for layer, correct in zip(layers, self._correct, strict=True)
        )
        groups = found.groupby(["layer", *places], as_index=False)["correct"]
        return groups.agg(accuracy="mean", n="size").assign(variable=self._name)


def _guess_rows(name: str, sample: Sample, layers: list[int]) -> tuple[list[Row], Evidence]:
    rows, evidence, test = [], {}, sample.test
    for condition, guess in test.guesses[name].items():
        correct = (guess == test.labels[name])[None]
        evidence[condition] = accuracy_by_unit(correct, test)
        scores = accuracies(correct, test, name) | {"positions": sample.place}
        rows += [{"variable": name, "layer": at, "condition": condition} | scores for at in layers]
    if lookups := [measure for condition, measure in evidence.items() if condition != "majority"]:
        evidence["lookup"] = max(lookups, key=lambda measure: measure.estimate)
    return rows, evidence


def _note_doubts(table: pd.DataFrame) -> None:
    if unconverged := int(table["converged"].eq(False).sum()):
        note(f"  {unconverged} of the probes did not converge. See `converged` in probes.csv.")
    if rising := int(table["grid_edge"].eq(RISING).sum()):
        note(f"  A wider grid might improve {rising} of the probes. See `grid_edge` in probes.csv.")


def probe_variables(
    models: Models,
    samples: Mapping[str, Sample],
    outputs: Sample,
    layers: Sequence[int],
    *,
    splits: int,
    seed: int,
) -> Findings:
    """The tables `probes`, `probes_by_position` and `probe_checks`, for `layers` and the embedding.

    `samples` has each variable's positions, and `outputs` those of the paper's probe. The arrays
    are the directions that the first split's probes read.
    """
    layers, seeds = [EMBEDDING, *layers], range(seed, seed + splits)
    trained = read_samples(models.trained(), [*samples.values(), outputs], layers)
    untrained = read_samples(models.untrained(), [*samples.values()], layers)
    rows: list[Row] = []
    findings = Findings()
    fits = {}
    for name, sample in samples.items():
        labels = sample.fit.labels[name]
        shuffled = np.random.default_rng(seed).permutation(labels)
        fits[name, "trained"] = sample, trained[sample.place], labels
        fits[name, "untrained"] = sample, untrained[sample.place], labels
        fits[name, "shuffled"] = sample, trained[sample.place], shuffled
        if sample.place != outputs.place:
            fits[name, "paper"] = outputs, trained[outputs.place], outputs.fit.labels[name]

    def fit(key: tuple[str, str]) -> _Probes:
        return _Probes(key[0], *fits[key], seeds)

    fitted: dict[str, dict[str, _Probes]] = {name: {} for name in samples}
    with progress("Probe sweeps", len(fits)) as advance:
        for (name, condition), probes in zip(fits, two_at_a_time(fit, list(fits)), strict=True):
            fitted[name][condition] = probes
            advance(status=name)
    for name, found in fitted.items():
        guess_rows, evidence = _guess_rows(name, samples[name], layers)
        for condition in ("trained", "untrained", "shuffled"):
            evidence[condition] = found[condition].at_best_layer()
        found.setdefault("paper", found["trained"])
        for condition, probes in found.items():
            rows += probes.rows(condition, layers)
        rows += guess_rows
        for index, layer in enumerate(layers):
            findings.arrays[basis_key(name, layer)] = found["paper"].sweeps[index].basis(0)
            findings.arrays[read_key(name, layer)] = found["trained"].sweeps[index].basis(0)
        wanted = reading_checks(evidence["majority"].estimate)
        possible = [check for check in wanted if check.can_run(evidence)]
        checks = check_table(possible, evidence, seed).assign(variable=name)
        by_position = found["trained"].by_position(layers)
        findings.add(Findings({"probe_checks": checks, "probes_by_position": by_position}))
    findings.tables["probes"] = pd.DataFrame(rows).astype({"rank": "Int64"})
    _note_doubts(findings.tables["probes"])
    return findings
