"""On a compiled model: how much of each subspace that the study finds lies in the true one."""

import numpy as np
import pandas as pd

from experiments.method.examples import FIT
from experiments.method.findings import Findings
from experiments.rasp.examples.sample import read_samples
from experiments.rasp.method.probes import read_key
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.steps import PROBE_ARRAYS, TRUE_SUBSPACES
from experiments.run_folder.folder import RunFolder
from stats.checks import Matrix
from stats.subspace import Basis


def share_inside(x: Matrix, found: Basis, true: Basis) -> float:
    """Of the variance that swapping or erasing `found` would change, the share that lies in `true`.

    >>> x = np.array([[1.0, 3.0], [-1.0, -3.0]])
    >>> share_inside(x, np.eye(2), np.eye(2)[1:])
    0.9
    """
    moved = (x - x.mean(axis=0)) @ found.T @ found
    total = (moved**2).sum()
    return float(((moved @ true.T) ** 2).sum() / total) if total else np.nan


def measure_recovery(run: RunFolder, subject: Subject) -> Findings:
    """At the layer that first holds each variable, and the positions where it is studied."""
    layout = subject.plan.layout
    assert layout is not None
    truth, probes = run.arrays(TRUE_SUBSPACES), run.arrays(PROBE_ARRAYS)
    samples = subject.samples
    activations = read_samples(subject.models.trained(), [*samples.values()], subject.layers)
    rows = []
    for name, sample in samples.items():
        layer, true = layout.layer_of(layout.graph.named[name]), truth[f"{name}/basis"]
        x = activations[sample.place][:, layer : layer + 1]
        found = {
            "means": sample.subspaces(x)[0],
            "probe": probes[read_key(name, layer)],
            "whole": np.eye(x.shape[2]),
        }
        rows += [
            {"variable": name, "layer": layer, "subspace": kind, "rank": len(basis)}
            | {"inside": share_inside(x[sample.rows(FIT), 0].astype(np.float64), basis, true)}
            for kind, basis in found.items()
        ]
    return Findings({"recovery": pd.DataFrame(rows)})
