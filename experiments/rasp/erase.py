"""Erase each intermediate from each layer, and score the output beside random erasures."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.method.checks import Measure
from experiments.pages.console import progress
from experiments.rasp.erasers import Site, papers_projection, random_bases
from experiments.rasp.probe import ProbeData, basis_key, fit_details, fit_probes, probe_data, scores
from experiments.rasp.verdicts import USED, check_table
from jax_rasp.decoder.frozen import Erasure, Frozen
from jax_rasp.decoder.settings import Settings
from jax_rasp.probe import Activations, fitted_rows
from jax_rasp.tasks.check import spread
from jax_rasp.tasks.data import lengths_up_to, unseen_set
from jax_rasp.tasks.task import Rows, Task, lengths_of
from stats.errors import InputError
from stats.inference import sign_flip_p
from stats.subspace import Basis

RANDOM_DRAWS = 10
VERDICT_DRAWS = 20
_CHOOSING_DRAWS = 2
_CHOOSING, _TABLE, _VERDICT = range(3)
_SHARED = ""

Key = TypeVar("Key")
Right = Bool[np.ndarray, "draw sequence"]


class Choice(NamedTuple):
    layer: int
    method: str
    rank: int


class Scorer:
    """Exact match on fixed sequences. Every length weighs the same."""

    def __init__(self, model: Frozen, rows: Rows) -> None:
        self._model, self._rows = model, rows
        self.lengths, self._codes, self._sizes = np.unique(
            lengths_of(rows), return_inverse=True, return_counts=True
        )

    def run(self, layer: int, groups: Mapping[Key, Sequence[Erasure]]) -> dict[Key, Right]:
        erasures = [one for group in groups.values() for one in group]
        right = self._model.matches(self._rows, layer, erasures)
        ends = np.cumsum([len(group) for group in groups.values()])
        return dict(zip(groups, np.split(right, ends[:-1]), strict=True))

    def weighted(
        self, layer: int, groups: Mapping[Key, Sequence[Erasure]]
    ) -> dict[Key, Float[np.ndarray, "draw sequence"]]:
        """As `run`, scaled so that the mean over sequences is the mean over lengths."""
        weights = self._sizes.mean() / self._sizes[self._codes]
        return {key: right * weights for key, right in self.run(layer, groups).items()}

    def table_rows(self, right: Right) -> Iterator[dict[str, Any]]:
        for draw, own in enumerate(right):
            shares = np.bincount(self._codes, weights=own) / self._sizes
            for length, share, size in zip(self.lengths, shares, self._sizes, strict=True):
                yield {"length": length, "exact_match": share, "n": size, "draw": draw}


def _scorers(task: Task, settings: Settings, model: Frozen) -> tuple[Scorer, Scorer]:
    """Over validation and over test sequences, which are different ones."""
    lengths = spread(lengths_up_to(task, settings, settings.test_length), settings.erase_lengths)
    count = settings.erase_samples
    parts = (slice(1, count + 1, 2), slice(0, 2 * count, 2))
    validation, test = (unseen_set(task, settings, dict.fromkeys(lengths, part)) for part in parts)
    if min(len(validation), len(test)) < 2:
        raise InputError(
            f"{task.name} has too few unseen sequences to choose an erasure and test it. "
            "Raise erase_samples, test_samples or test_length."
        )
    return Scorer(model, validation), Scorer(model, test)


def _choose(sites: Mapping[int, Site], validation: Scorer) -> Choice | None:
    """The erasure that hurts most beyond the worst of its controls. A tie goes to more damage,
    and then to a lower rank."""
    margins = {}
    for layer, site in sites.items():
        groups = {("intact", 0): [site.erasure("probe", 0)]}
        for method, rank in site.candidates():
            own = site.erasure(method, rank)
            groups[method, rank] = [own, *site.variance_matched(own, _CHOOSING_DRAWS, _CHOOSING)]
            groups[f"random {method}", rank] = site.random(method, rank, _CHOOSING_DRAWS, _CHOOSING)
        found = {key: own.mean(axis=1) for key, own in validation.weighted(layer, groups).items()}
        for method, rank in site.candidates():
            erased, *matched = found[method, rank]
            controls = (matched, found[f"random {method}", rank], found["intact", 0])
            margins[Choice(layer, method, rank)] = (
                min(map(np.mean, controls)) - erased,
                -erased,
                -rank,
            )
    return max(margins, key=margins.__getitem__, default=None)


def _use_checks(site: Site, choice: Choice, test: Scorer, seed: int) -> pd.DataFrame:
    erasure = site.erasure(choice.method, choice.rank)
    groups = {
        "erased": [erasure],
        "intact": [site.erasure(choice.method, 0)],
        "random": site.random(choice.method, choice.rank, RANDOM_DRAWS, _VERDICT),
        "variance_matched": site.variance_matched(erasure, VERDICT_DRAWS, _VERDICT),
    }
    values = test.weighted(choice.layer, groups)
    erased, evidence, details = values["erased"].mean(), {}, {}
    for name, own in values.items():
        margins = own.mean(axis=1) - erased
        # Subspaces differ among themselves, which a test over sequences alone would miss.
        p = sign_flip_p(margins, seed=seed) if len(margins) > 1 else np.nan
        evidence[name] = Measure(own.mean(axis=0), p=p)
        details[name] = {
            "draws": len(margins),
            "draws_as_harmful": int((margins <= 0).sum()),
            "control_variance_removed": np.mean([*map(site.variance_removed, groups[name])]),
        }
    table = check_table(USED, evidence, seed).join(
        pd.DataFrame(details.values(), index=[*details]), on="measure"
    )
    return table.assign(variance_removed=site.variance_removed(erasure), **choice._asdict())


def _layer_rows(
    layer: int, sites: Mapping[str, Site], test: Scorer, seed: int, cut_draws: int
) -> Iterator[dict[str, Any]]:
    """Every variable's rows of erasure.csv for one layer. They share the random subspaces."""
    groups: dict[tuple[str, str, int], list[Erasure]] = {}  # by owner, method and rank
    listed, whole_ranks = [], {site.rank("probe") for site in sites.values()}
    for name, site in sites.items():
        groups[_SHARED, "intact", 0] = [site.erasure("probe", 0)]
        listed.append((name, (_SHARED, "intact", 0), True))
        for method in ("probe", "centred", "leace"):
            for rank in site.ranks(method):
                own = {(name, method, rank): [site.erasure(method, rank)]}
                whole = rank == site.rank(method)
                if method == "probe":
                    draws = RANDOM_DRAWS if rank in whole_ranks else cut_draws
                    bases = random_bases(rank, site.width, draws, [seed, layer])
                    own[_SHARED, "random", rank] = [papers_projection(basis) for basis in bases]
                if method == "centred" and whole:
                    matched = site.variance_matched(
                        site.erasure(method, rank), RANDOM_DRAWS, _TABLE
                    )
                    own[name, "variance_matched", rank] = matched
                groups |= own
                listed += [(name, key, whole) for key in own]
    results = test.run(layer, groups)
    for name, key, whole in listed:
        removed = [sites[name].variance_removed(erasure) for erasure in groups[key]]
        for row in test.table_rows(results[key]):
            head = {"variable": name, "layer": layer, "method": key[1], "rank": key[2]}
            yield head | row | {"whole": whole, "variance_removed": removed[row["draw"]]}


def _refit_rows(
    name: str,
    erasures: Mapping[Choice, Erasure],
    data: ProbeData,
    streams: tuple[Activations, Activations],
    column: Mapping[int, int],
    seed: int,
) -> Iterator[dict[str, Any]]:
    """A new probe on what each erasure leaves."""
    fit, test = (
        np.stack([own.eraser.erase(x[:, column[at.layer]]) for at, own in erasures.items()], axis=1)
        for x in streams
    )
    # Scaling would blow up the rounding error that stands where a feature was.
    fit *= fit.std(axis=0) > 1e-5 * streams[0].std(axis=0).mean()
    tokens = data.fitted
    sweep = fit_probes(fit, tokens.labels[name], tokens.sequence, seeds=[seed])
    right = sweep.predict(test) == data.test.tokens.labels[name]
    for index, at in enumerate(erasures):
        head = {"variable": name, **at._asdict()}
        yield head | scores(right[index], data, name) | fit_details(sweep, index)


@dataclass(frozen=True)
class Erased:
    erasure: pd.DataFrame
    refit: pd.DataFrame
    checks: pd.DataFrame


def erase_all(
    task: Task,
    settings: Settings,
    model: Frozen,
    bases: Mapping[str, Basis],
    rank_step: int = 2,
    cut_draws: int = RANDOM_DRAWS,
) -> Erased:
    """Subspaces are also cut to the powers of `rank_step`, each beside `cut_draws` random ones."""
    data, layers, seed = probe_data(task, settings), model.layers, settings.seed
    streams, (validation, test) = data.activations(model), _scorers(task, settings, model)
    fitted = fitted_rows(data.fitted.sequence, seed)  # those of the first split's probe
    column = {layer: index for index, layer in enumerate(layers, start=1)}  # after the embedding
    sites = {
        name: {
            layer: Site(
                streams[0][fitted, column[layer]],
                labels[fitted],
                bases[basis_key(name, layer)],
                seed,
                rank_step,
            )
            for layer in layers
        }
        for name, labels in data.fitted.labels.items()
    }
    rows: list[dict[str, Any]] = []
    refits: list[dict[str, Any]] = []
    checks = []
    with progress("Erasing", len(layers) + len(sites)) as advance:
        for layer in layers:
            rows += _layer_rows(
                layer, {name: own[layer] for name, own in sites.items()}, test, seed, cut_draws
            )
            advance()
        for name, own in sites.items():
            refitted = [
                Choice(layer, method, site.rank(method))
                for layer, site in own.items()
                for method in ("probe", "leace")
            ]
            if choice := _choose(own, validation):
                checks.append(
                    _use_checks(own[choice.layer], choice, test, seed).assign(variable=name)
                )
                refitted.append(choice)
            erasures = {at: own[at.layer].erasure(at.method, at.rank) for at in refitted}
            refits += _refit_rows(name, erasures, data, streams, column, seed)
            advance()
    width = streams[0].shape[-1]
    erasure = pd.DataFrame(rows).assign(width=width, train_length=settings.train_length)
    return Erased(erasure, pd.DataFrame(refits), pd.concat(checks) if checks else pd.DataFrame())
