"""Which benchmarks there are, and the rows that one gives."""

import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module, metadata
from pathlib import Path

import pandas as pd
import torch

from experiments.console import note
from experiments.tools.bench.benchmark import Setup, run_benchmark
from jax_rasp.runtime.devices import choose_device, using

# By module. One is imported only when a benchmark of its own runs.
_MODULES = {
    "commands": [
        *("ask_200", "ask_2000", "ask_20000"),
        *("analysis", "llm_patch", "llm_study"),
        *("rasp_probe", "rasp_interchange"),
    ],
    "learned": ["learned"],
    "language": ["patching", "extraction", "single_edits", "steering", "study"],
    "maps": ["swap_map", "heads", "joint_swap", "interchange", "ask"],
    "statistics": ["rsa", "ridge"],
    "decoders": ["probes", "training", "labels", "paper_training"],
}
BENCHMARKS = {name: module for module, names in _MODULES.items() for name in names}
# The others need a trained model, or time a command on a CPU.
GPU_BENCHMARKS = [name for name in BENCHMARKS if BENCHMARKS[name] not in ("commands", "learned")]

_DISTRIBUTIONS = {"TransformerLens": "transformer-lens", "a SciPy loop": "scipy"}


def cpu_benchmarks(*, small: bool) -> list[str]:
    """A whole command at the smoke size would time little but its imports."""
    left_out = ["study", "ask", "paper_training", *(_MODULES["commands"] if small else [])]
    return [name for name in BENCHMARKS if name not in left_out]


def describe_hardware(device: str) -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        name = (
            Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
        )
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    gpus = [torch.cuda.get_device_name(device)] if device.startswith("cuda") else []
    return ", ".join([name, f"{cores} cores", *gpus])


def _version(peer: str | None) -> str | None:
    found = metadata.distributions(name=_DISTRIBUTIONS.get(peer or "", peer))
    return next((distribution.version for distribution in found), None) if peer else None


@contextmanager
def _one_matrix_library() -> Iterator[None]:
    """On some processors subspan would multiply with oneDNN, and the peers with MKL."""
    earlier, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
    try:
        yield
    finally:
        torch.backends.mkldnn.enabled = earlier


def time_benchmark(name: str, setup: Setup, repeats: int | None) -> pd.DataFrame:
    """A row for each peer, or one row if there is none."""
    note(f"Timing {name}")
    place = choose_device(setup.device if BENCHMARKS[name] == "decoders" else "cpu")
    make = getattr(import_module(f"{__package__}.{BENCHMARKS[name]}"), name)
    with using([place]), _one_matrix_library():
        rows = list(run_benchmark(make(setup), repeats))
    gc.collect()
    torch.cuda.empty_cache()
    table = pd.DataFrame(
        {"work": name, **row, "version": _version(row.get("peer"))} for row in rows
    )
    if setup.small:
        table["result"] = table["result"].replace(["met", "missed"], "too small to judge")
    return table
