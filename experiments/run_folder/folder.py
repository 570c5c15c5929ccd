"""A run folder: which stages it holds, and when one is reused, resumed or set aside."""

import errno
import hashlib
import json
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock, Timeout

from experiments.console import note
from experiments.run_folder.edited_table import MEND, columns_of, read_edited_table
from experiments.run_folder.files import file_hash, read_arrays, read_table, write_table, write_text
from experiments.run_folder.manifest import (
    CONTENTS,
    FORMAT_VERSION,
    MANIFEST,
    REPORT,
    Record,
    library_versions,
    listed_files,
    read_manifest,
)
from experiments.run_folder.pieces import Keep, keep_in
from experiments.run_folder.revisions import current_revision
from stats.errors import InputError

RUNS = Path("runs")  # holds the run folders that --out does not place

_PIECES = ".pieces"
_LONGEST_NAME = 200  # in bytes. A file system takes 255, and endings are still added.
_NOT_WRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS)


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A step of a study. Its result is fixed by its settings, seed, inputs and earlier stages."""

    name: str
    settings: Mapping[str, Any]
    seed: int
    outputs: Sequence[str]
    inputs: Mapping[str, str] = field(default_factory=dict)
    needs: Sequence[str] = ()
    device: str = "cpu"
    revision: int = 0
    """Of the method. Raise it when a correction changes the result, so that none is reused."""
    witness: str = ""
    """A hash of values that the inputs should fix, but that a user's code may take from elsewhere.
    Unlike an input, it counts only against a record that has one."""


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


class RunFolder:
    """A folder and its manifest. Get one from `open_run` or `read_run`."""

    def __init__(self, path: Path, manifest: Record, *, read_only: bool = False) -> None:
        self.path = path
        self._manifest = manifest
        self.read_only = read_only
        self._kept_in: Path | None = None
        # Of each file as it was written. A folder from before they were kept has only its stages'.
        self._hashes: dict[str, str] = manifest.setdefault("hashes", {})
        for record in self.finished.values():
            self._hashes |= {name: known for name, known in record["outputs"].items() if known}

    @property
    def finished(self) -> dict[str, Record]:
        """The record of each finished stage, by name."""
        stages = self._manifest["stages"]
        return {name: record for name, record in stages.items() if record["state"] == "done"}

    @property
    def kind(self) -> str | None:
        """The kind of study that the folder holds."""
        return self._manifest.get("kind")

    @property
    def about(self) -> dict[str, str]:
        """What the command was given that no stage records, such as a preset or a file's name."""
        return self._manifest.get("about", {})

    @property
    def report(self) -> Path:
        return self.path / REPORT

    def _revisions(self) -> list[tuple[str | None, str, int]]:
        """The kind of folder, name and revision of each stage here, and of each one gathered."""
        own = [(self.kind, name, at.get("revision", 0)) for name, at in self.finished.items()]
        return [*own, *self._manifest.get("gathered", [])]

    @property
    def is_outdated(self) -> bool:
        """Whether some results, its own or gathered, are of a method that was corrected since."""
        return any(found < current_revision(kind, name) for kind, name, found in self._revisions())

    def describe(self, about: Mapping[str, str]) -> None:
        """Add to `about`, or with an empty text take away. The report shows it, so a change has
        the report drawn again."""
        merged = {name: text for name, text in (self.about | dict(about)).items() if text}
        if merged != self.about:
            self._manifest.update(about=merged, derived_from=None)
            self._save()

    def is_whole(self) -> bool:
        """Whether every stage is finished, and no file is missing or edited."""
        present = all((self.path / name).exists() for name in listed_files(self._manifest))
        return present and self.finished == self._manifest["stages"] and not self._edited()

    def _is_as_written(self, name: str) -> bool:
        return name in self._hashes and self._hash(name) == self._hashes[name]

    def _edited(self) -> list[str]:
        """The tables, figures and report that are known to have changed. Arrays are too large to
        check before they are needed."""
        names = [name for name in listed_files(self._manifest) if not name.startswith("arrays/")]
        known = [name for name in names if name in self._hashes]
        return [name for name in known if self._hash(name) not in (self._hashes[name], None)]

    def edited_tables(self) -> list[str]:
        return [name for name in self._edited() if name.endswith(".csv")]

    def table(self, name: str) -> pd.DataFrame:
        """A table may have been edited, but must keep its rows, and its columns and their kinds."""
        relative = f"tables/{name}.csv"
        path = self._existing(relative)
        if self._is_as_written(relative):
            return read_table(path)
        columns = self._manifest.get("columns", {}).get(relative, {})
        return read_edited_table(path, columns, self._manifest.get("lines", {}).get(relative, 1))

    @contextmanager
    def naming_edits(self, others: Sequence["RunFolder"] = ()) -> Iterator[None]:
        """Work on the tables inside. If it fails and some were edited, the error names them."""
        try:
            yield
        except InputError:
            raise
        except (
            ArithmeticError,
            AttributeError,
            LookupError,
            NameError,
            TypeError,
            ValueError,
        ) as error:
            suspects = [run.path / name for run in (self, *others) for name in run.edited_tables()]
            said = "was edited"
            if not suspects:
                tables = [name for name in self._manifest["derived"] if name.endswith(".csv")]
                suspects = [self.path / name for name in tables if name not in self._hashes]
                said = "may have been edited"
            if not suspects:
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if isinstance(error, KeyError):
                cause = f"a column or a value is missing: {error}"
            raise InputError(
                f"{' or '.join(map(str, suspects))} {said}, and cannot be used ({cause}). {MEND}"
            ) from error

    def arrays(self, relative: str) -> dict[str, np.ndarray]:
        """A finished stage's arrays, which must still have the hash that was recorded."""
        known = {k: v for record in self.finished.values() for k, v in record["outputs"].items()}
        if file_hash(self._existing(relative)) != known[relative]:
            raise self._damaged(relative)
        return read_arrays(self.path / relative)

    def _existing(self, relative: str) -> Path:
        if not (self.path / relative).is_file():
            raise InputError(f"{self.path / relative} is missing. Run the command that made it.")
        return self.path / relative

    def _damaged(self, relative: str) -> InputError:
        return InputError(
            f"{self.path / relative} is damaged. Move it away, and run the command that made it."
        )

    def pieces(self, stage: str) -> Keep:
        """Keeps the pieces of a stage that is running, until it is done."""
        return keep_in(self._pieces_folder(stage) / self._manifest["stages"][stage]["key"][:16])

    def _pieces_folder(self, stage: str) -> Path:
        return self.path / _PIECES / slug(stage)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table of a finished stage or derived from them, by name."""
        owned = [name for record in self.finished.values() for name in record["outputs"]]
        return self._tables_among([*owned, *self._manifest["derived"]])

    def derived_tables(self) -> dict[str, pd.DataFrame]:
        """Those that have not been deleted."""
        present = [name for name in self._manifest["derived"] if (self.path / name).exists()]
        return self._tables_among(present)

    def _tables_among(self, files: Sequence[str]) -> dict[str, pd.DataFrame]:
        paths = map(Path, files)
        return {path.stem: self.table(path.stem) for path in paths if path.parent.name == "tables"}

    def write_table(self, name: str, table: pd.DataFrame, *, derived: bool = False) -> None:
        relative = f"tables/{name}.csv"
        self.make_way([relative])
        write_table(self.path / relative, table)
        lines = (self.path / relative).read_bytes().count(b"\n")
        self._manifest.setdefault("lines", {})[relative] = lines
        columns = {} if table.columns.empty else columns_of(read_table(self.path / relative))
        self._manifest.setdefault("columns", {})[relative] = columns
        if derived:
            self.record_derived([relative])
        else:
            self._hashes[relative] = file_hash(self.path / relative)
            self._save()

    def make_way(self, names: Sequence[str]) -> None:
        """Call this before files are replaced. Any that is not as we wrote it is kept."""
        self._require_writable()
        for name in names:
            if not (self.path / name).is_file() or self._is_as_written(name):
                continue
            if self._kept_in is None or (self._kept_in / name).exists():
                self._kept_in = self._new_archive("edited")
            (self._kept_in / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).rename(self._kept_in / name)
            if name in self._hashes:
                note(f"Moved {name} to {self._kept_in}: it has changed since it was written.")

    def record_derived(self, names: Sequence[str]) -> None:
        """List files made from the stages' tables: they go when any stage is set aside."""
        self._manifest["derived"] = sorted({*self._manifest["derived"], *names})
        self._hashes |= {name: file_hash(self.path / name) for name in names}
        self._save()

    def forget_derived(self) -> None:
        """Have the next `ensure_derived` make the files afresh."""
        self._manifest["derived_from"] = None
        self._save()

    def ensure_derived(
        self, make: Callable[[], object], others: Sequence["RunFolder"] = (), also: str = ""
    ) -> Path:
        """Make the derived files afresh, unless they are as written and neither `also` nor a stage
        or a table, here or in `others`, has changed since. Returns the report's path."""
        sources = [record["key"] for run in (self, *others) for record in run.finished.values()]
        if also:
            sources.append(hashlib.sha256(also.encode()).hexdigest())
        if self.read_only and (self._manifest.get("derived_from") or [])[: len(sources)] == sources:
            return self.path / REPORT  # its tables are of these stages, which is all a reader needs
        names = self._manifest["derived"]
        edited = [run.path / name for run in others for name in run.edited_tables()]
        edited += [self.path / name for name in self.edited_tables() if name not in names]
        sources += map(file_hash, edited)
        whole = REPORT in names and all(map(self._is_as_written, names))
        if not whole or self._manifest.get("derived_from") != sources:
            self._manifest["gathered"] = [at for run in others for at in run._revisions()]
            self.forget_derived()
            self.make_way(names)
            with self._replacing_derived(), self.naming_edits(others):
                make()
            self._manifest["derived_from"] = sources
            self._save()
        return self.path / REPORT

    @contextmanager
    def _replacing_derived(self) -> Iterator[None]:
        """The earlier files go only once the new ones are made, so a failure loses no report."""
        earlier, self._manifest["derived"] = self._manifest["derived"], []
        try:
            yield
        except BaseException:
            self.record_derived([name for name in earlier if (self.path / name).exists()])
            raise
        for name in set(earlier) - set(self._manifest["derived"]):
            (self.path / name).unlink(missing_ok=True)

    def ensure(self, stage: Stage, compute: Callable[[], Mapping[str, Any] | None]) -> Record:
        """Run `compute` unless this very stage is finished. What it returns is kept as details."""
        stages = self._manifest["stages"]
        needs = {name: stages[name]["key"] for name in stage.needs}
        identity = {"settings": stage.settings, "seed": stage.seed, "inputs": stage.inputs}
        if stage.revision:  # left out until raised, so that earlier keys hold
            identity["revision"] = stage.revision
        identity = json.loads(json.dumps(identity | {"needs": needs}))
        key = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        earlier = stages.get(stage.name)
        verb = "Running"
        if earlier is None:
            pass
        elif earlier["key"] != key:
            self._set_aside(stage.name, f"it had {_difference(earlier, identity)}")
        elif earlier.get("witness", stage.witness) != stage.witness:
            self._set_aside(stage.name, "the same code gave other values then")
        elif earlier["state"] != "done":
            verb = "Resuming"
        elif changed := self._changed_outputs(earlier):
            self._set_aside(stage.name, f"{changed[0]} has changed since it was written")
        elif all((self.path / name).exists() for name in earlier["outputs"]):
            note(f"Reusing {stage.name}")
            return earlier

        note(f"{verb} {stage.name}")
        record = stages[stage.name] = identity | {
            "key": key,
            "state": "started",
            "device": stage.device,
            "versions": library_versions(),
            "outputs": dict.fromkeys(stage.outputs),
        }
        if stage.witness:
            record["witness"] = stage.witness
        self._save()
        started = time.monotonic()
        details = dict(compute() or {})
        # A stage may leave out a table that its design cannot support.
        written = [name for name in stage.outputs if (self.path / name).exists()]
        record.update(
            state="done",
            seconds=round(time.monotonic() - started, 1),
            details=details,
            outputs={name: self._hash(name) for name in written},
        )
        self._hashes |= {name: known for name, known in record["outputs"].items() if known}
        self._save()
        shutil.rmtree(self._pieces_folder(stage.name), ignore_errors=True)
        with suppress(OSError):  # unless another stage is under way
            (self.path / _PIECES).rmdir()
        return record

    def _hash(self, name: str) -> str | None:
        return file_hash(self.path / name) if (self.path / name).is_file() else None

    def _changed_outputs(self, record: Record) -> list[str]:
        outputs = record["outputs"].items()
        return [name for name, known in outputs if self._hash(name) not in (known, None)]

    def _set_aside(self, name: str, reason: str) -> None:
        """Move a stage, and all that was built on it, into a run folder of its own."""
        self._require_writable()
        stages = self._manifest["stages"]
        leaving = _with_dependants(name, stages)
        moved = {n: record for n, record in stages.items() if n in leaving}
        files = [file for record in moved.values() for file in record["outputs"]]
        for gone in leaving:
            del stages[gone]
        if any((self.path / file).exists() for file in files):
            archive = self._new_archive(name)
            derived = [file for file in self._manifest["derived"] if (self.path / file).exists()]
            kept = self._manifest | {"stages": moved, "derived": derived, "derived_from": None}
            write_text(archive / MANIFEST, json.dumps(kept, indent=1))
            # Noted first, so that whoever opens the folder next can finish an interrupted move.
            self._manifest.update(derived=[], moving_to=archive.name)
            note(f"Moved the earlier {name} to {archive}: {reason}.")
        self._save()
        self.finish_move()

    def finish_move(self) -> None:
        """Move the files of stages that were set aside, if the manifest notes such a move."""
        if "moving_to" not in self._manifest:
            return
        archive = self.path / "superseded" / slug(self._manifest.pop("moving_to"))
        for file in listed_files(read_manifest(archive / MANIFEST)):
            if (self.path / file).exists():
                (archive / file).parent.mkdir(parents=True, exist_ok=True)
                (self.path / file).rename(archive / file)
        self._save()

    def _new_archive(self, name: str) -> Path:
        number = 1
        while True:
            archive = self.path / "superseded" / f"{slug(name)}-{number}"
            if not archive.exists():
                return archive
            number += 1

    def _require_writable(self) -> None:
        if self.read_only:
            raise InputError(
                f"{self.path} is read-only, and this command has to write there. Use a copy of it."
            )

    def _save(self) -> None:
        self._require_writable()
        write_text(self.path / MANIFEST, json.dumps(self._manifest, indent=1))


def _with_dependants(name: str, stages: Mapping[str, Record]) -> set[str]:
    """A stage, and every stage that needs it, directly or through others."""
    found = {name}
    while True:
        more = {
            other
            for other, record in stages.items()
            if other not in found and not found.isdisjoint(record["needs"])
        }
        if not more:
            return found
        found |= more


def _difference(earlier: Record, identity: Record) -> str:
    names = ["seed"] if earlier["seed"] != identity["seed"] else []
    for group in ("settings", "inputs", "needs"):
        old, new = earlier[group], identity[group]
        names += [name for name in old | new if old.get(name) != new.get(name)]
    if not names:
        return "an earlier revision of the method"
    return f"other settings ({', '.join(dict.fromkeys(names))})"


def _manifest_in(path: Path, kind: str | None) -> Record:
    manifest = read_manifest(path / MANIFEST)
    if kind not in (None, manifest.get("kind")):
        raise InputError(
            f"{path} holds a run of the kind {manifest.get('kind')!r}, and this command needs "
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
        manifest: Record
        manifest = {"format_version": FORMAT_VERSION, "kind": kind, "stages": {}, "derived": []}
        if (path / MANIFEST).exists():
            manifest = _manifest_in(path, kind)
        run = RunFolder(path, manifest)
        run.finish_move()
        yield run
