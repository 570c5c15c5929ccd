"""From whatever a user gives as a direction to a `Direction`."""

from collections.abc import Sequence
from typing import Any

from experiments.ask.supplied.directions import Direction, Plain
from experiments.ask.supplied.features import Features
from experiments.ask.supplied.frozen import Frozen, of_run
from experiments.directions.autoencoder import CONFIG, WEIGHTS, Autoencoder
from experiments.directions.reading import read_vectors, vectors_of
from experiments.language_models.loading import Layers, numbers_below
from experiments.language_models.steering import FoundSubspace
from experiments.run_folder.manifest import MANIFEST
from llm_bridge.stimuli.table import path_of
from stats.errors import InputError

FeatureList = str | int | Sequence[int]
_IN_MEMORY = "the direction"
_MOST_FEATURES = 10**9


def _feature_numbers(features: FeatureList) -> list[int]:
    if not (numbers := numbers_below(features, _MOST_FEATURES)):
        raise InputError(f"--features takes a comma list such as 12,80, not {features!r:.60}.")
    return numbers


def _open(
    given: Any,
    features: FeatureList | None,
    positions: Sequence[str],
    part: str | None,
    layers: Layers | None,
) -> Direction:
    path = path_of(given)
    if path and path.name in (CONFIG, WEIGHTS):
        path = path.parent
    if path and (path / CONFIG).exists():
        return Features(Autoencoder(path), [] if features is None else _feature_numbers(features))
    if features is not None:
        raise InputError(f"--features goes with the --direction of a folder that has {CONFIG}.")
    if isinstance(given, FoundSubspace):
        return Frozen(_IN_MEMORY, {None: {given.site.layer: given}})
    if path is None:
        return Plain(_IN_MEMORY, vectors_of(given))
    if (path / MANIFEST).exists():
        return of_run(path, positions, part, layers)
    if path.is_dir():
        raise InputError(
            f"{path} has neither the {MANIFEST} of a run nor the {CONFIG} of one autoencoder."
        )
    return Plain(path.name, read_vectors(path))


def open_direction(
    given: Any,
    features: FeatureList | None,
    positions: Sequence[str],
    parts: Sequence[str],
    layers: Layers | None,
) -> Direction:
    """Its `part` is settled. It takes no model, so a faulty file is refused at once."""
    if len(parts) > 1:
        raise InputError("A direction is of one part. Give only that in --parts.")
    part = parts[0] if parts else None
    direction = _open(given, features, positions, part, layers)
    if part and direction.part not in (None, part):
        raise InputError(f"{direction.name} is of the part {direction.part}, and not of {part}.")
    direction.part = direction.part or part or "block"
    if direction.part not in ("block", "attention", "mlp"):
        raise InputError(
            f"A direction is of a block, an attention or an MLP, and not of {direction.part!r:.40}."
        )
    return direction
