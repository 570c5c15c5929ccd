"""A job's limit on memory, in a folder that stands in for /proc and /sys."""

from unittest.mock import Mock

import pytest

from experiments.resources import memory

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
