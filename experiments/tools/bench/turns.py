"""Work through named pieces in turns of limited length, and keep each one's rows in a run folder.

The pieces run in another process. That one is killed when the time is up, which loses nothing that
a study has saved, and replaced after a failure, since a GPU's error can spoil a whole process.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import psutil

from experiments.run_folder.files import write_text
from experiments.run_folder.folder import RunFolder, Stage
from experiments.run_folder.manifest import MANIFEST

Piece = Callable[[Path], pd.DataFrame | str]
"""Takes a folder of its own. Gives a contest's rows, or the result of work that is only run."""


class _TurnIsOverError(Exception):
    pass


def _saved_files(folder: Path) -> set[Path]:
    """A manifest is rewritten whenever a stage starts, which is no progress."""
    return {path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST}


class _Turn:
    def __init__(self, seconds: float) -> None:
        self._deadline, self._is_fresh = time.monotonic() + seconds, True
        self._start_worker()

    def _start_worker(self) -> None:
        self._worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = psutil.Process(self._worker.submit(os.getpid).result())

    def end_worker(self) -> None:
        with suppress(psutil.NoSuchProcess):  # it may have crashed
            for process in [self._process, *self._process.children(recursive=True)]:
                process.kill()
        self._worker.shutdown()

    def _outcome(self, piece: Piece, folder: Path) -> pd.DataFrame | str:
        """A piece that neither ends nor saves anything in a whole turn has failed."""
        before, had_whole_turn, self._is_fresh = _saved_files(folder), self._is_fresh, False
        try:
            return self._worker.submit(piece, folder).result(self._deadline - time.monotonic())
        except TimeoutError:
            if not had_whole_turn or _saved_files(folder) - before:
                raise _TurnIsOverError from None
            cause = "it saved nothing in a whole turn. Raise --minutes."
        except Exception as error:  # whatever a new machine raises, the other pieces still count
            cause = f"{error!r:.200}"
        self.end_worker()
        self._start_worker()
        return f"failed: {cause}"

    def attempt(self, run: RunFolder, name: str, piece: Piece) -> None:
        folder, clock = run.path / "work" / name, run.path / "work" / f"{name}.seconds"
        folder.mkdir(parents=True, exist_ok=True)
        spent, start = float(clock.read_text()) if clock.exists() else 0.0, time.monotonic()
        try:
            found = self._outcome(piece, folder)
        finally:
            spent += time.monotonic() - start
            write_text(clock, str(spent))
        if isinstance(found, str):
            times = dict.fromkeys(("our_seconds", "our_low", "our_high"), spent)
            found = pd.DataFrame([{"work": name, **times, "repeats": 1, "result": found}])
        run.write_table(f"parts/{name}", found)


def take_turn(run: RunFolder, pieces: Mapping[str, Piece], stage: Stage, seconds: float) -> int:
    """Each piece becomes a stage like `stage`. Returns how many are finished."""
    turn, finished = _Turn(seconds), 0
    try:
        for name, piece in pieces.items():
            named = replace(stage, name=name, outputs=[f"tables/parts/{name}.csv"])
            run.ensure(named, partial(turn.attempt, run, name, piece))
            finished += 1
    except _TurnIsOverError:
        pass
    finally:
        turn.end_worker()
    return finished
