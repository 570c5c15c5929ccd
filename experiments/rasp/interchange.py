"""Swap each intermediate between two inputs, in the program and in the model, and compare."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, PyTree

from experiments.method.checks import Measure, by_unit
from experiments.pages.console import note, progress
from experiments.rasp.erasers import random_bases, swept_ranks
from experiments.rasp.probe import basis_key, probe_data
from experiments.rasp.verdicts import FOLLOWED, ONLY_OUTPUT, check_table
from jax_rasp.decoder.alignment import Interchanges
from jax_rasp.decoder.settings import Settings
from jax_rasp.decoder.train import initial_snapshot
from jax_rasp.probe import fitted_rows
from jax_rasp.tasks.pairs import Pairs, draw_pairs, is_only_the_output
from jax_rasp.tasks.task import Rows, Task, lengths_of
from jax_rasp.tasks.tracing import trace_rows
from stats.subspace import Basis

RANDOM_DRAWS = 5
_HIGHEST_RANK = 128
_NEAR_THE_BEST = 0.01  # on validation sequences, a lower rank that comes this close is chosen
_SHARES = {"fit": 1, "validation": 1 / 8, "test": 1 / 4, "longer": 1 / 16}  # of interchange_pairs

Right = Bool[np.ndarray, "draw pair seq"]
Sets = dict[str, tuple[Rows, Pairs]]


class Swap(NamedTuple):
    layer: int
    rank: int
    condition: str


def _sequences(task: Task, settings: Settings) -> dict[str, Rows]:
    """No sequence is in two parts, and training drew none that is scored."""
    data = probe_data(task, settings)
    fitted = fitted_rows(np.arange(len(data.fit.rows)), settings.seed)
    short = lengths_of(data.test.rows) <= settings.train_length
    parts = {
        "fit": data.fit.rows[fitted],
        "validation": data.fit.rows[~fitted],
        "test": data.test.rows[short, : settings.train_length],
        "longer": data.test.rows[~short],
    }
    return {part: rows for part, rows in parts.items() if len(rows)}


def _pair_sets(
    task: Task, settings: Settings, name: str, sequences: Mapping[str, Rows], aligned: bool
) -> Sets:
    sets = {}
    for number, (part, rows) in enumerate(sequences.items()):
        count = max(2, int(_SHARES[part] * settings.interchange_pairs))
        rng = np.random.default_rng([settings.seed, number])
        pairs = draw_pairs(task.program, name, rows, settings.items, count, rng, aligned=aligned)
        if len(pairs.base):
            sets[part] = rows, pairs
    return sets


def _obstacle(sets: Sets) -> str:
    if not sets:
        return "no pair can change the output"
    enough = {"fit", "validation", "test"} <= set(sets) and len(set(sets["test"][1].base)) > 1
    return "" if enough else "too few pairs change the output"


def _layer_swaps(
    settings: Settings, weights: Mapping[str, PyTree], layer: int, sets: Sets, probe: Basis
) -> tuple[dict[Swap, dict[str, Right]], dict[int, Basis]]:
    """Where each swap agrees with the program in each set, and the trained model's subspaces."""
    width = settings.width
    found: dict[Swap, dict[str, Right]] = {}
    ranks = swept_ranks(max(1, min(width // 2, _HIGHEST_RANK)))

    def score(
        model: str, part: str, groups: Mapping[Swap, list[Basis]], wrong: bool = False
    ) -> None:
        if part in sets:
            rows, pairs = sets[part]
            pairs = pairs._replace(source=pairs.wrong_source) if wrong else pairs
            swaps = Interchanges(settings, weights[model], layer, rows, pairs)
            for swap, bases in groups.items():
                right = np.concatenate([swaps.agreement([basis]) for basis in bases])
                found.setdefault(swap, {})[part] = right

    def named(condition: str, bases: list[Basis]) -> dict[Swap, list[Basis]]:
        return {Swap(layer, len(basis), condition): [basis] for basis in bases}

    searched = {}
    for model, params in weights.items():
        rng = np.random.default_rng([settings.seed, layer])
        searched[model] = Interchanges(settings, params, layer, *sets["fit"]).search(ranks, rng)
        for part in ("validation", "test", "longer"):
            score(model, part, named(model, searched[model]))
    controls = named("probe", [probe[:rank] for rank in ranks if len(probe)])
    controls |= named("whole", [np.eye(width)])
    for rank in ranks:
        draws = random_bases(rank, width, RANDOM_DRAWS, [settings.seed, layer])
        controls[Swap(layer, rank, "random")] = draws
    for part in ("test", "longer"):
        score("learned", part, controls)
        score("learned", part, named("wrong_source", searched["learned"]), wrong=True)
    return found, dict(zip(ranks, searched["learned"], strict=True))


def _rows(found: Mapping[Swap, Mapping[str, Right]], sets: Sets) -> Iterator[dict[str, Any]]:
    columns = {
        "accuracy": ("test", "changed"),
        "kept": ("test", "kept"),
        "longer_accuracy": ("longer", "changed"),
        "validation_accuracy": ("validation", "changed"),
        "validation_kept": ("validation", "kept"),
    }
    for swap, right in found.items():
        row = swap._asdict() | dict.fromkeys(columns, np.nan)
        for column, (part, tokens) in columns.items():
            if part in right and (marked := getattr(sets[part][1], tokens)).any():
                row[column] = right[part][:, marked].mean()
        yield row | {"n": int(sets["test"][1].changed.sum())}


def _chosen(table: pd.DataFrame) -> dict[str, int]:
    """The row of each search that did best on validation sequences."""
    learned, untrained = (table[table["condition"] == name] for name in ("learned", "untrained"))
    merit = learned[["validation_accuracy", "validation_kept"]].mean(axis=1)
    near = learned.assign(loss=-merit)[merit >= merit.max() - _NEAR_THE_BEST]
    # An untrained model keeps nothing, so it gets the swap that scores highest.
    return {
        "learned": near.sort_values(["rank", "loss"]).index[0],
        "untrained": untrained["validation_accuracy"].idxmax(),
    }


def _checks(
    found: Mapping[Swap, Mapping[str, Right]], chosen: Mapping[str, Swap], test: Pairs, seed: int
) -> pd.DataFrame:
    def measure(swap: Swap) -> Measure:
        right = found[swap]["test"][:, test.changed].mean(axis=0)
        return by_unit(right, test.base[test.changed.nonzero()[0]])

    rivals = {
        name: chosen["learned"]._replace(condition=name) for name in ("random", "wrong_source")
    }
    return check_table(
        FOLLOWED, {k: measure(swap) for k, swap in {**chosen, **rivals}.items()}, seed
    )


@dataclass(frozen=True)
class Interchanged:
    scores: pd.DataFrame
    pairs: pd.DataFrame
    checks: pd.DataFrame
    bases: dict[str, Basis]
    """Under "variable/layer/rank": the learned subspace."""


def interchange_all(
    task: Task, settings: Settings, params: PyTree, probes: Mapping[str, Basis]
) -> Interchanged:
    sequences, layers = _sequences(task, settings), range(settings.depth)
    weights = {"learned": params, "untrained": initial_snapshot(settings).params}
    traced = trace_rows(task.program, sequences["fit"])
    scores, pairs, checks = [], [], []
    bases: dict[str, Basis] = {}
    with progress("Searching", len(layers) * len(traced.intermediates)) as advance:
        for name in traced.intermediates:
            # A variable that follows from the output step is the same in all aligned pairs.
            for aligned in (True, False):
                sets = _pair_sets(task, settings, name, sequences, aligned)
                if not (obstacle := _obstacle(sets)):
                    break
            remark = obstacle or ONLY_OUTPUT * is_only_the_output(traced, name, sequences["fit"])
            counts = {part: len(sets[part][1].base) if part in sets else 0 for part in _SHARES}
            pairs.append({"variable": name, **counts, "aligned": aligned, "note": remark})
            if remark:
                note(f"  {name}: {remark}")
            if obstacle:
                advance(len(layers))
                continue
            found: dict[Swap, dict[str, Right]] = {}
            for layer in layers:
                key = basis_key(name, layer)
                right, learned = _layer_swaps(settings, weights, layer, sets, probes[key])
                found |= right
                bases |= {f"{key}/{rank}": basis for rank, basis in learned.items()}
                advance(status=name)
            table = pd.DataFrame(_rows(found, sets))
            best = _chosen(table)
            table.insert(0, "variable", name)
            scores.append(table.assign(chosen=table.index.isin(best.values())))
            chosen = {condition: list(found)[row] for condition, row in best.items()}
            own = _checks(found, chosen, sets["test"][1], settings.seed)
            checks.append(own.assign(variable=name, kept=table["kept"][best["learned"]]))
    stacked = (pd.concat(tables or [pd.DataFrame()]) for tables in (scores, checks))
    return Interchanged(next(stacked), pd.DataFrame(pairs), next(stacked), bases)
