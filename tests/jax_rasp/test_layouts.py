"""One device, four devices and two processes give the same results."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from experiments.rasp.plans.plan import make_plan
from jax_rasp.decoder import checkpoint, precision
from jax_rasp.decoder.batches import training_batches
from jax_rasp.decoder.precision import Precision
from jax_rasp.decoder.train import Stepper, initial_snapshot, train
from jax_rasp.runtime.devices import choose_devices, using
from tests.command_line import subspan, succeed
from tests.jax_rasp.layout_job import CHANGES, PLAN, sweep, train_saving
from tests.manual import ROOT, SCALE, commands

OPTIONS = [
    "sort",
    "--preset=smoke",
    "--device=cpu",
    *(f"--set={k}={v}" for k, v in CHANGES.items()),
]


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layouts")
    with using(choose_devices("cpu:0")):
        return folder, train_saving(folder / "one").losses


def test_four_devices_match_one_and_exchange_checkpoints(one):
    folder, losses = one
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "tests.jax_rasp.layout_job", folder]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, timeout=300)
    with np.load(folder / "four.npz") as four:
        assert four["devices"] == 4
        np.testing.assert_allclose(four["whole"], losses, rtol=1e-4)
        np.testing.assert_allclose(four["resumed"], losses, rtol=1e-4)
        np.testing.assert_allclose(four["weights"], sweep().weights, atol=0.02)
    halfway = checkpoint.restore(folder / "four" / "at-10", PLAN.settings)
    np.testing.assert_allclose(train(PLAN.task, PLAN.settings, halfway).losses, losses, rtol=1e-4)
    assert losses[-1] < 0.99 * losses[0]


def test_two_processes_match_one_and_exchange_checkpoints(one, tmp_path, monkeypatch):
    def stop(folder, snapshot, keep_every, save=checkpoint.save):
        save(folder, snapshot)
        raise KeyboardInterrupt

    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patched:
        patched.setattr(checkpoint, "save", stop)
        assert subspan("rasp-train", *OPTIONS, "--out=two").status == 130
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    shared = os.environ | {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2"}
    _, _, _, _, *documented = commands(SCALE)[0]  # this test stands in for srun
    hosts = [
        subprocess.Popen(
            [
                sys.executable,
                ROOT / "cli.py",
                *documented,
                *OPTIONS[1:],
                f"--out={out}",
            ],
            env=shared | {"JAX_PROCESS_ID": str(number), "JAX_PLATFORMS": "cpu"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for number, out in enumerate(["two", "unwritten"])
    ]
    try:
        printed = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0], printed
    assert "checkpoint at step 10" in printed[0]
    assert not Path("unwritten").exists()
    stages = json.loads(Path("two/manifest.json").read_text())["stages"]
    assert stages["train"]["details"]["devices"] == 2
    np.testing.assert_allclose(pd.read_csv("two/tables/loss.csv")["loss"], one[1], rtol=1e-4)

    shutil.copytree("two", "alone")
    Path("alone/tables/probes.csv").unlink()
    assert "Reusing train" in succeed("rasp-probe", *OPTIONS, "--out=alone").err
    two, alone = (pd.read_csv(f"{name}/tables/probes.csv") for name in ("two", "alone"))
    np.testing.assert_allclose(two["accuracy"], alone["accuracy"], atol=0.02)


def losses_with(chosen, settings=PLAN.settings):
    stepper = Stepper(settings, chosen)
    stepper.restart(initial_snapshot(settings))
    losses = np.array([stepper.step(batch) for batch in training_batches(PLAN.task, settings)])
    return losses, stepper.snapshot(losses)


def test_fused_attention_and_bfloat16_follow_the_plain_curve(one):
    np.testing.assert_allclose(losses_with(Precision(fused="xla"))[0], one[1], rtol=1e-4)
    losses, final = losses_with(Precision(jnp.bfloat16))
    assert 0 < np.abs(losses - one[1]).max() < 0.02
    assert {leaf.dtype for leaf in jax.tree.leaves(vars(final))} == {np.dtype("float32")}


def test_a_cpu_gets_float32_and_no_cudnn():
    with using(choose_devices("cpu")):
        assert precision.training_precision(make_plan("sort", "paper").settings) == precision.FULL
        assert not precision.cudnn_is_faster((2, 2, 5, 8))


@pytest.mark.gpu
@pytest.mark.skipif(jax.default_backend() != "gpu", reason="JAX has no GPU")
def test_a_wide_model_on_a_gpu_follows_the_float32_curve():
    wide = make_plan("sort", "smoke", CHANGES | {"width": "256", "learning_rate": "1e-4"}).settings
    np.testing.assert_allclose(
        losses_with(None, wide)[0], losses_with(precision.FULL, wide)[0], atol=0.05
    )
