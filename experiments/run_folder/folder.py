"""A run folder: which stages it holds, and when one is reused, resumed or set aside."""

import errno
import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from experiments.console import announce, note
from experiments.run_folder.contents import Contents
from experiments.run_folder.files import digest, file_hash, write_text
from experiments.run_folder.manifest import (
    CONTENTS,
    MANIFEST,
    REPORT,
    Record,
    library_versions,
    listed_files,
    new_manifest,
    read_manifest,
)
from experiments.run_folder.pieces import Keep, keep_in
from experiments.run_folder.revisions import current_revision
from experiments.run_folder.stage import Stage, difference, with_dependants
from stats.errors import InputError

RUNS = Path("runs")  # holds the run folders that --out does not place

_PIECES = ".pieces"
_LONGEST_NAME = 200  # in bytes. A file system takes 255, and endings are still added.
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)
_UNJUDGED = {"steer"}  # no table is derived from these stages


def slug(name: str) -> str:
    """A name that is safe as one part of a path."""
    safe = re.sub(r"[^\w.+-]+", "--", name).strip(".-") or "run"
    if len(safe.encode()) <= _LONGEST_NAME:
        return safe
    start = safe.encode()[: _LONGEST_NAME - 9].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


def unique_slug(name: str) -> str:
    """As `slug`, but different for different names, even where file names ignore case."""
    if re.fullmatch("[a-z0-9_-]{1,60}", name) and slug(name) == name:
        return name
    return f"{slug(name)[:40]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class RunFolder(Contents):
    """Get one from `open_run` or `read_run`."""

    @property
    def finished(self) -> dict[str, Record]:
        """The record of each finished stage, by name."""
        stages = self._manifest["stages"]
        return {name: record for name, record in stages.items() if record["state"] == "done"}

    @property
    def kind(self) -> str | None:
        """The kind of study that the folder holds."""
        return self._manifest["kind"]

    @property
    def about(self) -> dict[str, str]:
        """What the command was given that no stage records, such as a preset or a file's name."""
        return self._manifest["about"]

    def describe(self, about: Mapping[str, str]) -> None:
        """Add to `about`, which the report shows, or with an empty text take away."""
        merged = {name: text for name, text in (self.about | dict(about)).items() if text}
        if merged != self.about:
            self._manifest["about"] = merged
            self.forget_derived()

    @property
    def outdated(self) -> set[str]:
        """The finished stages whose method was corrected since, and those built on them."""
        revisions = {name: record["revision"] for name, record in self.finished.items()}
        old = {name for name in revisions if revisions[name] < current_revision(self.kind, name)}
        return with_dependants(old, self.finished)

    @property
    def is_outdated(self) -> bool:
        """Whether some results, its own or gathered, are of a method that was corrected since."""
        gathered = self._manifest["gathered"]
        is_old = [revision < current_revision(kind, name) for kind, name, revision in gathered]
        return bool(self.outdated) or any(is_old)

    def is_whole(self) -> bool:
        """Whether every stage is finished, and no file is missing or edited. Arrays are too large
        to check before they are needed."""
        files = listed_files(self._manifest)
        edited = self._edited(file for file in files if not file.startswith("arrays/"))
        is_done = self.finished == self._manifest["stages"]
        return is_done and self._present(files) == files and not edited

    def tables(self, *, leaving_out: Collection[str] = ()) -> dict[str, pd.DataFrame]:
        """Every table of a finished stage or derived from them, by name."""
        stages = [record for name, record in self.finished.items() if name not in leaving_out]
        owned = [file for record in stages for file in record["outputs"]]
        return self._tables_among([*owned, *self._manifest["derived"]])

    def joined(self, stages: Sequence[str], ending: str = "") -> pd.DataFrame:
        """The tables that these stages wrote and whose names end so, stacked. Empty if none."""
        files = [file for name in stages for file in self.finished.get(name, {}).get("outputs", ())]
        names = [file[len("tables/") : -len(".csv")] for file in files if file.endswith(".csv")]
        parts = [self.table(name) for name in names if name.endswith(ending)]
        return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame()

    def pieces(self, stage: str) -> Keep:
        """Keeps the pieces of a stage that is running, until it is done."""
        return keep_in(self._pieces_folder(stage) / self._manifest["stages"][stage]["key"][:16])

    def _pieces_folder(self, stage: str) -> Path:
        return self.path / _PIECES / slug(stage)

    def ensure(self, stage: Stage, compute: Callable[[], Mapping[str, Any] | None]) -> Record:
        """Run `compute` unless this very stage is finished. What it returns is kept as details."""
        stages, title = self._manifest["stages"], stage.title or stage.name
        identity = {
            name: getattr(stage, name) for name in ("settings", "seed", "inputs", "witness")
        }
        identity["needs"] = {name: stages[name]["key"] for name in stage.needs}
        identity["revision"] = current_revision(self.kind, stage.name)
        identity = json.loads(json.dumps(identity))
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        verb = "Running"
        if not (earlier := stages.get(stage.name)):
            pass
        elif reason := difference(earlier, identity):
            self.set_aside(stage, reason)
        elif earlier["state"] != "done":
            verb, key = "Resuming", earlier["key"]
        elif edited := self._edited(earlier["outputs"]):
            self.set_aside(stage, f"{edited[0]} has changed since it was written")
        elif self._present(earlier["outputs"]) == list(earlier["outputs"]):
            announce(f"Reusing {title}")
            return earlier
        else:  # a file was deleted. What was built on the stage still holds.
            key = earlier["key"]

        announce(f"{verb} {title}")
        record = stages[stage.name] = identity | {
            "key": key,
            "state": "started",
            "device": stage.device,
            "versions": library_versions(),
            "outputs": dict.fromkeys(stage.files),
        }
        self._save()
        started = time.monotonic()
        details = dict(compute() or {})
        outputs = {file: self._hash(file) for file in self._present(stage.files)}
        seconds = round(time.monotonic() - started, 1)
        record.update(state="done", seconds=seconds, details=details, outputs=outputs)
        self._hashes |= {file: known for file, known in outputs.items() if known}
        self._save()
        shutil.rmtree(self._pieces_folder(stage.name), ignore_errors=True)
        with suppress(OSError):  # unless another stage is under way
            (self.path / _PIECES).rmdir()
        return record

    def set_aside(self, stage: Stage, reason: str) -> None:
        """Move the stage of this name, and all built on it, into a run folder of its own."""
        self._require_writable()
        stages = self._manifest["stages"]
        leaving = with_dependants({stage.name}, stages)
        moved = {name: stages.pop(name) for name in list(stages) if name in leaving}
        if any(self._present(record["outputs"]) for record in moved.values()):
            archive = self._new_archive(slug(stage.name))
            derived = self._present(self._manifest["derived"])
            # Verdicts of an earlier method could not be made again.
            do_stay = bool(self.outdated) and leaving <= _UNJUDGED
            kept = {"stages": moved, "derived": [] if do_stay else derived, "drawn_from": ""}
            write_text(archive / MANIFEST, json.dumps(self._manifest | kept, indent=1))
            # Noted first, so that whoever opens the folder next can finish an interrupted move.
            self._manifest["moving_to"] = archive.name
            if not do_stay:
                self._manifest.update(derived=[], derived_from=[])
            note(f"Moved the earlier {stage.title or stage.name} to {archive}: {reason}.")
        self._save()
        self.finish_move()

    def finish_move(self) -> None:
        """Move the files of stages that were set aside, if the manifest notes such a move."""
        if "moving_to" in self._manifest:
            archive = self.path / "superseded" / slug(self._manifest.pop("moving_to"))
            for file in self._present(listed_files(read_manifest(archive / MANIFEST))):
                self._move(file, archive)
            self._save()

    @property
    def has_new_results(self) -> bool:
        """Whether the derived tables lack what some finished stage found."""
        keys = {record["key"] for name, record in self.finished.items() if name not in _UNJUDGED}
        return not keys <= set(self._manifest["derived_from"])

    def forget_derived(self) -> None:
        """Have the next `ensure_derived` make the files afresh."""
        self._manifest["drawn_from"] = ""
        self._save()

    def ensure_derived(
        self, make: Callable[[], object], others: Sequence["RunFolder"] = (), also: str = ""
    ) -> Path:
        """Make the derived files afresh, unless they are as written and neither `also` nor a stage
        or a table, here or in `others`, has changed since. Returns the report's path."""
        if self.read_only and not self.has_new_results:
            return self.report  # its tables are of these stages, which is all a reader needs
        manifest, earlier = self._manifest, self._manifest["derived"]
        manifest["gathered"] = [
            [run.kind, name, record["revision"]]
            for run in others
            for name, record in run.finished.items()
        ]
        keys = [record["key"] for run in (self, *others) for record in run.finished.values()]
        edited = [run.path / file for run in others for file in run.edited_tables()]
        edited += [self.path / file for file in self.edited_tables() if file not in earlier]
        sources = digest(keys, list(map(file_hash, edited)), also, self.is_outdated)
        is_whole = REPORT in earlier and all(map(self._is_as_written, earlier))
        if is_whole and manifest["drawn_from"] == sources:
            return self.report
        self.forget_derived()
        self.make_way(earlier)
        # The earlier files go only once the new ones are made, so a failure loses no report.
        manifest["derived"] = []
        try:
            with self.naming_edits(others):
                make()
        except BaseException:
            self.record_derived(self._present(earlier))
            raise
        for file in set(earlier) - set(manifest["derived"]):
            (self.path / file).unlink(missing_ok=True)
        manifest.update(derived_from=keys, drawn_from=sources)
        self._save()
        return self.report


def _manifest_in(path: Path, kind: str | None) -> Record:
    manifest = read_manifest(path / MANIFEST)
    if kind not in (None, manifest["kind"]):
        raise InputError(
            f"{path} holds a run of the kind {manifest['kind']!r}, and this command needs "
            f"{kind!r}. Choose another folder."
        )
    return manifest


def _require_run(path: Path) -> None:
    if not (path / MANIFEST).exists():
        raise InputError(f"{path} is not a run folder: it has no {MANIFEST}.")


def read_run(path: Path, kind: str | None = None) -> RunFolder:
    """A run folder for reading. It takes no lock and writes nothing."""
    _require_run(path)
    return RunFolder(path, _manifest_in(path, kind), read_only=True)


@contextmanager
def open_run(path: Path, kind: str | None = None, *, create: bool = True) -> Iterator[RunFolder]:
    """Open a run folder, locked against other processes. A folder holds one `kind` of study.

    One that we may not write to cannot be locked, and is opened as `read_run` does.
    """
    if not create:
        _require_run(path)
    is_new = not (path / MANIFEST).exists()
    if path.is_file():
        raise InputError(f"{path} is a file. Name a folder for --out.")
    if is_new:
        for name in CONTENTS:
            if (path / name).exists():
                raise InputError(
                    f"{path} is no run folder, but holds {name}. Choose another --out."
                )
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(
            f"Another command is using {path}. Wait, or choose another --out."
        ) from error
    except OSError as error:
        if is_new or error.errno not in _NOT_WRITABLE:
            raise
        lock = None
    if lock is None:
        yield read_run(path, kind)
        return
    with lock:
        is_new = not (path / MANIFEST).exists()  # another command may have come first
        run = RunFolder(path, new_manifest(kind) if is_new else _manifest_in(path, kind))
        run.finish_move()
        yield run
