"""Sweeps on stand-ins for Slurm's programs."""

import signal
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import submitit  # noqa: F401 (importing it closes logging streams, which must not happen in a test)

from experiments.tools.sweep.resources import slurm_parameters
from stats.errors import InputError
from tests.command_line import subspan, succeed
from tests.experiments.tools.sweep_stand_ins import Slurm, put_modules_in_the_way, use_cheap_jobs
from tests.manual import ROOT


@pytest.fixture
def slurm(tmp_path, monkeypatch, without_figures):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setattr("experiments.tools.sweep.slurm._LONGEST_PAUSE", 0.01)
    stand_in = Slurm(monkeypatch, tmp_path / "slurm")
    stand_in.program = use_cheap_jobs(monkeypatch, tmp_path)
    return stand_in


def write_grid(jobs, more=""):
    grid = f'launcher = "slurm"\n[grid]\ntask = ["count"]\nseed = {[*range(jobs)]}\n{more}'
    Path("grid.toml").write_text(grid)


def runs():
    return pd.read_csv("runs/grid/tables/runs.csv")


def test_ten_jobs_finish_under_a_submit_limit_of_three(slurm):
    slurm.set("limit", 3)
    write_grid(10)
    assert "QOSMaxSubmitJobPerUserLimit" in succeed("sweep", "grid.toml").err
    assert runs()["state"].tolist() == ["done"] * 10
    assert slurm.jobs("scripts") == slurm.jobs("past") == [*range(1, 11)]


def test_a_refusal_with_no_job_in_the_queue_ends_the_sweep(slurm):
    slurm.set("limit", 0)
    write_grid(2)
    result = subspan("sweep", "grid.toml")
    assert (result.status, "QOSMaxSubmitJobPerUserLimit" in result.err) == (2, True)


def test_after_a_hang_up_the_same_command_submits_nothing_twice(slurm):
    """The signal comes at the worst moment: Slurm has taken a job, and not yet said its id."""
    slurm.set("hold")
    slurm.set("signal-2", "HUP")
    write_grid(3)
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); "
        "import signal, cli; from experiments.tools.sweep import command; "
        "signal.signal(signal.SIGHUP, signal.SIG_DFL); "  # the tests may run under nohup
        f"command._PROGRAM = {str(slurm.program)!r}; cli.main()"
    )
    first = subprocess.run([sys.executable, "-c", program, "sweep", "grid.toml"], timeout=300)
    assert (first.returncode, slurm.jobs("queue")) == (-signal.SIGHUP, [1, 2])
    (slurm.folder / "hold").unlink()
    succeed("sweep", "grid.toml")
    assert slurm.jobs("scripts") == [1, 2, 3]
    assert runs()["state"].tolist() == ["done"] * 3


def test_a_queued_job_with_other_options_is_cancelled_and_replaced(slurm):
    write_grid(1)
    Path("runs/grid/jobs").mkdir(parents=True)
    Path("runs/grid/jobs/count-seed-0.slurm").write_text('{"id": "77", "key": "another"}')
    slurm.set("queue/77", "SUSPENDED SUSPENDED PENDING")
    succeed("sweep", "grid.toml")
    assert (slurm.folder / "past/77").read_text() == "CANCELLED\n"
    assert slurm.jobs("scripts") == [1]


def test_ctrl_c_cancels_the_jobs(slurm):
    slurm.set("signal-2", "INT")
    write_grid(3)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert subspan("sweep", "grid.toml").status == 130
    finally:
        signal.signal(signal.SIGINT, before)
    assert (slurm.jobs("queue"), slurm.jobs("past")) == ([], [1, 2])


@pytest.mark.parametrize("silent", [["no_squeue"], ["no_sacct"], ["no_squeue", "no_sacct"]])
def test_a_suspended_job_is_waited_for_whichever_program_answers(slurm, silent):
    for name in silent:
        slurm.set(name)
    slurm.set("first_state", "SUSPENDED " * 5 + "PENDING")
    write_grid(1)
    succeed("sweep", "grid.toml")


def test_a_job_that_slurm_ends_is_reported_with_its_state(slurm):
    slurm.set("first_state", "OUT_OF_MEMORY")
    write_grid(1)
    assert subspan("sweep", "grid.toml").status == 1
    assert "OUT_OF_MEMORY" in runs()["reason"].item()


def test_the_script_has_the_settings_and_ignores_the_working_folder(slurm):
    put_modules_in_the_way()
    write_grid(1, '[slurm]\npartition = "gpu"\ntime = 90\ngpus_per_node = 2\nmem = 64')
    succeed("sweep", "grid.toml")
    wanted = "partition=gpu time=90 gpus-per-node=2 mem=64G cpus-per-task=4 job-name=subspan"
    assert {f"#SBATCH --{setting}" for setting in wanted.split()} <= set(slurm.script(1))


@pytest.mark.parametrize(
    ("table", "asked"),
    [
        ({}, {"mem": "16G", "cpus_per_task": 4}),
        ({"mem": "64", "cpus_per_task": 8}, {"mem": "64G", "cpus_per_task": 8}),
        ({"mem": "1.5 GB", "cpus_per_gpu": 2}, {"mem": "1536M", "cpus_per_gpu": 2}),
        ({"mem": 64000, "cpus_per_task": False}, {"mem": "64000M"}),
        ({"mem_per_cpu": 2}, {"mem_per_cpu": "2G", "cpus_per_task": 4}),
        ({"additional_parameters": {"mem-per-gpu": "8G"}}, {"cpus_per_task": 4}),
        ({"mem": False}, {"cpus_per_task": 4}),
        ({"exclusive": True}, {}),
    ],
)
def test_memory_has_a_unit_and_no_default_clashes_with_a_choice(table, asked):
    found = slurm_parameters(table)
    assert {name: found[name] for name in found if name.startswith(("mem", "cpus"))} == asked


@pytest.mark.parametrize("size", ["lots", -1, True, [64]])
def test_a_size_that_has_no_meaning_is_refused(size):
    with pytest.raises(InputError, match="mem under"):
        slurm_parameters({"mem": size})
