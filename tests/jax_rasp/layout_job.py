"""Train and probe on whatever devices this process has. The test of layouts starts it."""

import sys
from pathlib import Path

import jax
import numpy as np

from experiments.rasp.plans.plan import make_plan
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.train import train
from jax_rasp.probe import probe_sweep

# Four devices cannot share the batch equally.
CHANGES = {"depth": "1", "steps": "20", "batch_size": "30", "checkpoint_every": "10"}
PLAN = make_plan("sort", "smoke", CHANGES)


def sweep():
    x = np.random.default_rng(0).normal(size=(303, 2, 5))
    return probe_sweep(x, (x[:, 1, :3] + x[:, 0, :3]).argmax(axis=1), strengths=[0.01])


def train_saving(folder, start=None):
    def save(snapshot):
        checkpoint.save(folder / f"at-{snapshot.step}", snapshot)

    return train(PLAN.task, PLAN.settings, start, on_checkpoint=save)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    whole = train_saving(folder / "four")
    halfway = checkpoint.restore(folder / "one" / "at-10", PLAN.settings)
    resumed = train(PLAN.task, PLAN.settings, halfway)
    found = {"whole": whole.losses, "resumed": resumed.losses, "weights": sweep().weights}
    np.savez(folder / "four.npz", devices=jax.device_count(), **found)
