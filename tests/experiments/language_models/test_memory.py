"""Limits on memory, with a folder that stands in for /proc and /sys, and what a study needs."""

import subprocess
import sys
import tracemalloc
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import cli
from experiments.ask.footprint import bytes_needed
from experiments.ask.question import make_question, read_study_table
from experiments.ask.reading import read_positions
from experiments.language_models import memory
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.model import HookedModel
from tests.tiny_models import tiny_model

GB = 10**9
V1 = ("4:cpu,memory:{}\n0::/\n", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss")
V2 = ("0::{}\n", "sys/fs/cgroup", "memory.max", "anon")


@pytest.mark.parametrize(("listing", "mount", "limit_file", "held"), [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("limits", "free"),
    [
        ({"slurm/job_7/step_0": 8}, 7),
        ({"slurm/job_7": 4, "slurm/job_7/step_0": 8, "slurm": 50}, 3),
        ({"": 6}, 5),  # a container, which sees its own group as the root
        ({"slurm/job_8": 2}, 100),
        ({"slurm/job_7": 500}, 100),
    ],
)
def test_the_tightest_limit_over_the_job_counts(
    listing, mount, limit_file, held, limits, free, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: Mock(available=100 * GB))
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(listing.format("/slurm/job_7/step_0/task_0"))
    own = tmp_path / mount / "slurm/job_7/step_0/task_0"
    own.mkdir(parents=True)
    (own / limit_file).write_text("max\n" if limit_file == "memory.max" else f"{2**63 - 4096}\n")
    for place, limit in limits.items():
        group = tmp_path / mount / place
        group.mkdir(exist_ok=True)
        (group / limit_file).write_text(f"{limit * GB}\n")
        (group / "memory.stat").write_text(f"{held} {GB}\nfile {GB}\ntotal_cache {GB}\n")
    assert memory.free_memory(tmp_path) == free * GB


def test_without_cgroups_the_host_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: Mock(available=GB))
    assert memory.free_memory(tmp_path) == GB


@pytest.mark.skipif(sys.platform != "linux", reason="needs ulimit -v")
def test_a_limit_on_addresses_is_named_before_a_framework_aborts(tmp_path):
    command = f"ulimit -v 1800000; {sys.executable} {cli.__file__} ask table.csv"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "ulimit -v allows 1.8 GB" in done.stderr


def test_a_limit_on_addresses_counts_against_the_free_memory(tmp_path, monkeypatch):
    used = memory.psutil.Process().memory_info().vms
    monkeypatch.setattr(memory, "_address_limit", lambda: used + GB // 10)
    assert memory.free_memory(tmp_path) == pytest.approx(GB / 10, rel=0.2)


def test_the_estimate_for_a_mean_follows_what_reading_long_texts_takes(tokenizer):
    model = tiny_model(hidden_size=256, num_hidden_layers=4)
    source, found = ModelSource(Loaded(model, tokenizer, "tiny"), Loading(), 0), []
    source.device = torch.device("meta")  # so that the estimate has only what NumPy holds
    for words in (2, 40):
        rows = [{"text": f"{at} " + "red box " * words, "label": at % 2} for at in range(12)]
        studied = read_study_table(rows, None, ["mean"], None, 0)
        question = make_question(studied, source, PLAIN, ["block"], None, smoke=False)
        hooked = HookedModel(model)
        tracemalloc.start()
        read_positions(hooked, question.prompts, question.positions, question.sites_to_read)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        found.append((bytes_needed(question, source, with_weights=False), peak))
    estimated, measured = np.diff(found, axis=0)[0]
    assert 0.5 < estimated / measured < 2
