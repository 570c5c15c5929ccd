"""Orbax checkpoints of a training run."""

from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp

from jax_rasp.settings import Settings
from jax_rasp.train import Snapshot, initial_params
from stats.errors import InputError


def _manager(folder: Path) -> ocp.CheckpointManager:
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1, enable_async_checkpointing=False, cleanup_tmp_directories=True
    )
    return ocp.CheckpointManager(folder.resolve(), options=options)


def save(folder: Path, snapshot: Snapshot) -> None:
    """Write the snapshot atomically, and only then drop the one before."""
    with _manager(folder) as manager:
        if not manager.save(snapshot.step, args=ocp.args.StandardSave(vars(snapshot))):
            raise FileExistsError(f"{folder} already holds step {manager.latest_step()}.")


def restore(folder: Path, settings: Settings) -> Snapshot | None:
    """The latest snapshot, as NumPy arrays so that it loads on any devices. None if none."""
    if not folder.exists():
        return None
    with _manager(folder) as manager:
        step = manager.latest_step()
        if step is None:
            return None
        shapes = jax.eval_shape(lambda: initial_params(settings))
        weights = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), shapes)
        target = Snapshot(weights, weights, weights, np.empty(step, dtype=np.float32))
        try:
            return Snapshot(**manager.restore(step, args=ocp.args.StandardRestore(vars(target))))
        except Exception as error:  # TensorStore's failures reach here as a bare Exception
            raise InputError(
                f"Cannot read the checkpoint {folder / str(step)}: it is damaged, or of another "
                "model. Move it away to train afresh."
            ) from error
