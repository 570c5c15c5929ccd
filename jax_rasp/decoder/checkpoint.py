"""Orbax checkpoints of a training run."""

import hashlib
import tempfile
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from jax_rasp.decoder.settings import DecoderSettings
from jax_rasp.decoder.train import Snapshot, initial_params
from stats.errors import InputError

_DIGEST = "sha256"


def _digest(step_folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(step_folder.rglob("*")):
        if path.is_file() and path.stem != _DIGEST and not path.name.startswith("."):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _manager(folder: Path, keep_every: int = 0) -> ocp.CheckpointManager:
    folder.mkdir(parents=True, exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        keep_period=keep_every or None,
        enable_async_checkpointing=False,
        cleanup_tmp_directories=True,
        create=False,
        # Every host has the whole snapshot, so the first writes it without waiting for the others.
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    return ocp.CheckpointManager(folder.resolve(), options=options)


def _require_room(folder: Path, snapshot: Snapshot) -> None:
    """When a write fails inside Orbax, its threads print tracebacks. So try one first."""
    size = 2**20 + sum(leaf.nbytes for leaf in jax.tree.leaves(vars(snapshot)))
    with tempfile.TemporaryFile(dir=folder) as trial:
        for _ in range(0, size, 2**20):
            trial.write(bytes(2**20))


def save(folder: Path, snapshot: Snapshot, keep_every: int = 0) -> None:
    """Write the snapshot atomically. Only then drop the one before, unless its step is a multiple
    of `keep_every`."""
    try:
        with _manager(folder, keep_every) as manager:
            _require_room(folder, snapshot)
            saved = manager.save(snapshot.step, args=ocp.args.StandardSave(vars(snapshot)))
    except Exception as error:  # TensorStore's failures are no OSError
        cause = str(error).splitlines()[0][:200] if str(error) else repr(error)
        raise OSError(
            f"Cannot write a checkpoint in {folder}. Is the disk full? {cause}"
        ) from error
    if not saved:
        raise FileExistsError(f"{folder} already holds step {snapshot.step}, or a later one.")
    partial = folder / str(snapshot.step) / f"{_DIGEST}.partial"
    partial.write_text(_digest(partial.parent))
    partial.replace(partial.with_name(_DIGEST))


def restore(folder: Path, settings: DecoderSettings, step: int | None = None) -> Snapshot | None:
    """The snapshot of `step`, or else the latest, as NumPy arrays so that it loads on any devices.
    None if there is no such snapshot."""
    if not folder.exists():
        return None
    with _manager(folder) as manager:
        step = manager.latest_step() if step is None else step
        if step is None or step not in manager.all_steps():
            return None
        damaged = InputError(
            f"The checkpoint {folder / str(step)} is damaged. Move {folder} away to train afresh."
        )
        # A run that was killed just after saving has a whole checkpoint but no digest.
        known = folder / str(step) / _DIGEST
        if known.exists() and known.read_text() != _digest(known.parent):
            raise damaged
        shapes = jax.eval_shape(lambda: initial_params(settings))
        weights = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        target = Snapshot(weights, weights, weights, np.empty(step, dtype=np.float32))
        try:
            return Snapshot(**manager.restore(step, args=ocp.args.StandardRestore(vars(target))))
        except Exception as error:  # TensorStore's failures reach here as a bare Exception
            raise damaged from error
