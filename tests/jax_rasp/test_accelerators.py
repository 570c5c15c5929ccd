"""What is asked of an accelerator or a cluster, tested without one."""

import os
import re
from dataclasses import replace
from unittest.mock import MagicMock

import jax
import numpy as np
import pytest
from jax._src import distributed

from experiments.rasp.plans.plan import make_plan
from jax_rasp import probe
from jax_rasp.decoder.batches import as_batch
from jax_rasp.decoder.passes import LaidOut, Padded, compile_passes
from jax_rasp.decoder.train import Stepper, initial_params
from jax_rasp.probes import loss
from jax_rasp.runtime import hosts
from jax_rasp.tasks import TASKS

CHANGES = {"depth": "1", "muon": "0.4", "spread_tokens": "true"}
SETTINGS = make_plan("sort", "smoke", CHANGES).settings


@pytest.fixture(scope="module")
def params():
    return jax.eval_shape(lambda: initial_params(SETTINGS))


def precisions(jitted, *arguments):
    """Of the matrix products in the program that is handed to the compiler."""
    products = re.findall("stablehlo.dot_general.*", jitted.lower(*arguments).as_text())
    return {"highest" if "[HIGHEST, HIGHEST]" in product else "default" for product in products}


def test_every_product_of_an_analysis_has_the_highest_precision(params):
    compiled, width = compile_passes(SETTINGS.decoder), SETTINGS.decoder.width
    ids, x = np.zeros((2, 4), np.int32), np.zeros((2, 4, width), np.float32)
    texts = Padded(ids, ids == 0, ids == 0, ids, None)
    edit = LaidOut(ids == 0, np.eye(width, dtype=np.float32), x, x)
    data, start = (x, x, texts, x[..., 0]), np.eye(width, 2, dtype=np.float32)
    assert precisions(compiled.stream, (), 0, params, ids, []) == {"highest"}
    for edited in (compiled.score, compiled.grad):
        assert precisions(edited, (-1,), params, x, texts, [edit]) == {"highest"}
    search = (-1, 0.1, 4, params, data, edit.projection, start, 1, ids, ids)
    assert precisions(compiled.search, *search) == {"highest"}
    assert precisions(jax.jit(lambda: initial_params(SETTINGS))) == {"highest"}


def test_every_product_of_a_probe_has_the_highest_precision(monkeypatch):
    found, add_block = set(), loss._add_block

    def spy(*arguments):
        found.update(precisions(add_block, *arguments))
        raise StopIteration

    monkeypatch.setattr(loss, "_add_block", spy)
    with pytest.raises(StopIteration):
        probe.probe_sweep(np.random.default_rng(0).normal(size=(500, 1, 2)), np.arange(500) % 2)
    assert found == {"highest"}


@pytest.mark.parametrize(("full", "expected"), [(True, "highest"), (False, "default")])
def test_full_precision_reaches_every_product_of_training(params, full, expected):
    stepper = Stepper(replace(SETTINGS, training=replace(SETTINGS.training, full_precision=full)))
    batch = as_batch(TASKS["sort"].sample(np.random.default_rng(0), 2, 8, 20), 100)
    state = jax.eval_shape(stepper._optimizer.init, params)
    assert precisions(stepper._step, params, state, batch) == {expected}


SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_NODES": "2"}
ALONE = SLURM | {"SLURM_NTASKS": "2", "SLURM_PROCID": "1", "SLURM_LOCALID": "0"}
SHARING = SLURM | {"SLURM_NTASKS": "8", "SLURM_PROCID": "7", "SLURM_LOCALID": "3"}
MPI = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_RANK": "1"}
MPI |= {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "0"}


@pytest.mark.parametrize(
    ("environment", "gpus"),
    [
        (ALONE, "all"),
        (ALONE | {"JAX_LOCAL_DEVICE_IDS": "0,2"}, "0,2"),
        (SHARING, "3"),
        (SHARING | {"SLURM_GPUS_PER_TASK": "2"}, "all"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (MPI | {"OMPI_COMM_WORLD_LOCAL_SIZE": "2"} | ALONE, "0"),
    ],
)
def test_a_process_uses_every_gpu_that_is_its_own(environment, gpus, monkeypatch):
    """JAX's own detection runs. Its network and the options that it sets are stand-ins."""
    options, network = {"jax_cuda_visible_devices": "all"}, MagicMock()
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(distributed, "_jax", network)
    monkeypatch.setattr(distributed, "global_state", distributed.State())
    monkeypatch.setattr(distributed.xla_bridge, "backends_are_initialized", lambda: False)
    monkeypatch.setattr(distributed.config, "update", options.__setitem__)
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    assert not hosts.join()
    network.get_distributed_runtime_client.return_value.connect.assert_called_once()
    assert options["jax_cuda_visible_devices"] == gpus
