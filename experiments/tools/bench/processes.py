"""Run a command as a user would, in a process of its own: from this code or a commit's."""

import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from experiments.tools.bench.contest import Entry, UnavailableError

ROOT = Path(__file__).parents[3]

_POLL_SECONDS = 0.1

Arguments = Sequence[str | Path]


def code_of(commit: str, scratch: Path) -> Path:
    """The project's files at that commit, compiled as an installed package would be."""
    archive, folder = scratch / f"{commit}.tar", scratch / commit
    try:
        git = ["git", "-C", ROOT, "archive", "--output", archive.resolve(), commit]
        subprocess.run([*map(str, git)], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        raise UnavailableError(f"needs a clone that has commit {commit}") from None
    shutil.unpack_archive(archive, folder, filter="data")
    compileall.compile_dir(folder, quiet=2)
    return folder


def _resident_bytes(process: psutil.Popen) -> int:
    with suppress(psutil.Error):  # a worker may end while they are counted
        return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)])
    return 0


def run_command(code: Path, arguments: Arguments) -> int:
    """Returns the most bytes that it and its workers held. JAX's cache starts empty."""
    peak = 0
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile() as printed:
        variables = {"PYTHONPATH": str(code.resolve()), "JAX_COMPILATION_CACHE_DIR": cache}
        inherited = dict(os.environ)
        inherited.pop("THP_MEM_ALLOC_ENABLE", None)  # left to each commit's own `cli.main`
        process = psutil.Popen(
            [sys.executable, code / "cli.py", *arguments],
            env=inherited | variables,
            stdout=printed,
            stderr=printed,
        )
        try:
            while True:
                peak = max(peak, _resident_bytes(process))
                with suppress(psutil.TimeoutExpired):
                    status = process.wait(_POLL_SECONDS)
                    break
        finally:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if status:
            printed.seek(0)
            ending = printed.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise RuntimeError(f"{arguments[0]} ended with status {status}: {ending}")
    return peak


def command_entry(
    code: Path,
    arguments: Arguments,
    answer: Callable[[Path], np.ndarray],
    start: Path | None = None,
    keep: Path | None = None,
) -> Entry:
    """Each run gets a new run folder, which is empty or a copy of `start`. The first one
    to finish is copied to `keep`."""
    peaks = []

    def run() -> np.ndarray:
        with tempfile.TemporaryDirectory() as folder:
            if start:
                shutil.copytree(start, folder, dirs_exist_ok=True)
            peaks.append(run_command(code, [*arguments, "--out", folder]))
            if keep and not keep.exists():
                shutil.copytree(folder, keep)
            return answer(Path(folder) / "tables")

    return Entry(run, lambda: run_command(code, ["--version"]), peak_bytes=lambda: max(peaks))
