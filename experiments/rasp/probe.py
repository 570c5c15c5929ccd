"""Probe every intermediate at every layer, beside the controls."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, PyTree

from experiments.method.checks import Measure, by_unit
from experiments.pages.console import note, progress
from experiments.rasp.verdicts import DECODABLE, check_table
from jax_rasp.decoder.frozen import Frozen, FrozenDecoder
from jax_rasp.decoder.model import EMBEDDING
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import initial_snapshot
from jax_rasp.probe import Activations, ProbeSweep, probe_sweep
from jax_rasp.tasks.check import spread
from jax_rasp.tasks.data import fitting_rows, lengths_up_to, unseen_set
from jax_rasp.tasks.labels import OutputTokens, baseline_guesses, label_outputs
from jax_rasp.tasks.task import Rows, Task, lengths_of
from stats.errors import InputError
from stats.lookup import LOOKUPS, balanced_accuracy
from stats.subspace import Basis

STRENGTHS = (1e-2, 1e-3, 1e-5)
# The residual stream has no special axes, and scaling them apart would tilt the subspace found.
fit_probes = partial(probe_sweep, strengths=STRENGTHS, standardise=False)
_LONGER_LENGTHS = 8
_LONGER_SAMPLES = 16


class Sample(NamedTuple):
    rows: Rows
    tokens: OutputTokens


@dataclass(frozen=True)
class ProbeData:
    """Sequences to fit on, and unseen ones to score. No sequence is in both."""

    fit: Sample
    picked: np.ndarray
    """The output tokens of `fit` that probes learn from. Lookups learn from them all."""
    test: Sample
    in_range: Bool[np.ndarray, " token"]
    """Marks the test tokens of sequences no longer than those of training."""

    @property
    def fitted(self) -> OutputTokens:
        return self.fit.tokens.take(self.picked)

    def activations(self, model: Frozen) -> tuple[Activations, Activations]:
        return model.activations(self.fit.rows)[self.picked], model.activations(self.test.rows)


def probe_data(task: Task, settings: Settings) -> ProbeData:
    longest = max(settings.train_length, settings.test_length)
    lengths = lengths_up_to(task, settings, longest)
    short = [length for length in lengths if length <= settings.train_length]
    counts = dict.fromkeys(short, settings.test_samples // 2 + 1)
    counts |= dict.fromkeys(spread(lengths[len(short) :], _LONGER_LENGTHS), _LONGER_SAMPLES)
    test_rows = unseen_set(task, settings, {length: slice(n) for length, n in counts.items()})
    is_short = lengths_of(test_rows) <= settings.train_length
    fit_rows = fitting_rows(task, settings)
    if min(is_short.sum(), len(fit_rows)) < 2:
        raise InputError(
            f"{task.name} has too few distinct sequences of a training length to hold some out. "
            "Raise train_length or holdout, or vary the inputs more."
        )
    fit, test = (Sample(rows, label_outputs(task.program, rows)) for rows in (fit_rows, test_rows))
    order = np.random.default_rng(settings.seed).permutation(len(fit.tokens.sequence))
    return ProbeData(fit, order[: settings.probe_tokens], test, is_short[test.tokens.sequence])


def split_seeds(settings: Settings) -> range:
    return range(settings.seed, settings.seed + settings.probe_splits)


def scores(right: Bool[np.ndarray, "split token"], data: ProbeData, name: str) -> dict[str, float]:
    """Token accuracies, averaged over the splits."""
    inside, longer = right[:, data.in_range], right[:, ~data.in_range]
    labels = data.test.tokens.labels[name][data.in_range]
    return {
        "accuracy": inside.mean(),
        "split_sd": inside.mean(axis=1).std(ddof=1) if len(inside) > 1 else np.nan,
        "balanced_accuracy": balanced_accuracy(inside, labels).mean(),
        "longer_accuracy": longer.mean() if longer.size else np.nan,
    }


def fit_details(sweep: ProbeSweep, layer: int) -> dict[str, Any]:
    best = sweep.chosen[layer]
    return {
        "validation_accuracy": sweep.validation_accuracy[layer, :, best].mean(),
        "strength": sweep.strengths[best],
        "converged": sweep.converged[layer].all(),
    }


def _by_sequence(right: Bool[np.ndarray, "split token"], data: ProbeData) -> Measure:
    return by_unit(right[:, data.in_range].mean(axis=0), data.test.tokens.sequence[data.in_range])


@dataclass(frozen=True)
class Probed:
    probes: pd.DataFrame
    checks: pd.DataFrame
    bases: dict[str, Basis]
    """Under "variable/layer": what the first split's probe reads."""


def basis_key(name: str, layer: int) -> str:
    return f"{name}/{layer}"


def _sweeps(
    name: str, data: ProbeData, streams: dict[str, tuple[Activations, Activations]], seeds: range
) -> Iterator[tuple[str, ProbeSweep, Bool[np.ndarray, "layer split token"]]]:
    labels, groups = data.fitted.labels[name], data.fitted.sequence
    shuffled = np.random.default_rng(seeds[0]).permutation(labels)
    for condition, stream, targets in (
        ("trained", "trained", labels),
        ("untrained", "untrained", labels),
        ("shuffled", "trained", shuffled),
    ):
        fit, test = streams[stream]
        sweep = fit_probes(fit, targets, groups, seeds=seeds)
        yield condition, sweep, sweep.predict(test) == data.test.tokens.labels[name]


def probe_all(task: Task, settings: Settings, trained: Frozen, untrained: Frozen) -> Probed:
    data, layers = probe_data(task, settings), [EMBEDDING, *trained.layers]
    streams = {"trained": data.activations(trained), "untrained": data.activations(untrained)}
    rows, checks, bases = [], [], {}
    with progress("Probe sweeps", 3 * len(data.fit.tokens.labels)) as advance:
        for name, truth in data.test.tokens.labels.items():
            evidence = {}
            for condition, sweep, right in _sweeps(name, data, streams, split_seeds(settings)):
                details = [fit_details(sweep, index) for index in range(len(layers))]
                best = np.argmax([fit["validation_accuracy"] for fit in details])
                evidence[condition] = _by_sequence(right[best], data)
                for index, layer in enumerate(layers):
                    basis = sweep.basis(index)
                    rows.append(
                        {"variable": name, "layer": layer, "condition": condition}
                        | scores(right[index], data, name)
                        | details[index]
                        | {"chosen": index == best, "rank": len(basis)}
                    )
                    if condition == "trained":
                        bases[basis_key(name, layer)] = basis
                advance(status=name)
            guesses = baseline_guesses(name, data.fit.tokens, data.test.tokens)
            for condition, guess in guesses.items():
                right = (guess == truth)[None]
                evidence[condition] = _by_sequence(right, data)
                rows += [
                    {"variable": name, "layer": layer, "condition": condition}
                    | scores(right, data, name)
                    for layer in layers
                ]
            evidence["lookup"] = max((evidence[key] for key in LOOKUPS), key=lambda m: m.estimate)
            checks.append(check_table(DECODABLE, evidence, settings.seed).assign(variable=name))
    table = pd.DataFrame(rows).astype({"rank": "Int64"})
    if unconverged := int(table["converged"].eq(False).sum()):
        note(f"  Probes did not converge in {unconverged} rows of probes.csv. See `converged`.")
    return Probed(table, pd.concat(checks), bases)


def probe_decoder(task: Task, settings: Settings, params: PyTree) -> Probed:
    weights = (params, initial_snapshot(settings).params)
    return probe_all(task, settings, *(FrozenDecoder(settings, own) for own in weights))
