"""The files of a run folder. Each is checked as it is read, and none that was edited is lost."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd

from experiments.console import note
from experiments.run_folder.edited_table import MEND, columns_of, read_edited_table
from experiments.run_folder.files import file_hash, read_arrays, read_table, write_table, write_text
from experiments.run_folder.manifest import MANIFEST, REPORT, Record, listed_files
from experiments.run_folder.migration import with_todays_columns
from stats.errors import InputError

_FROM_BAD_TABLES = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)


class Contents:
    """Files are named by their path within the folder, and tables by their path within `tables`,
    without the ending."""

    def __init__(self, path: Path, manifest: Record, *, read_only: bool = False) -> None:
        self.path, self.report, self.read_only = path, path / REPORT, read_only
        self._manifest = manifest
        self._hashes: dict[str, str] = manifest["hashes"]
        self._kept_in: Path | None = None

    def _hash(self, file: str) -> str | None:
        return file_hash(self.path / file) if (self.path / file).is_file() else None

    def _is_as_written(self, file: str) -> bool:
        return file in self._hashes and self._hash(file) == self._hashes[file]

    def _edited(self, files: Iterable[str]) -> list[str]:
        """Those that are known to have changed."""
        known = [file for file in files if file in self._hashes]
        return [file for file in known if self._hash(file) not in (self._hashes[file], None)]

    def _listed_tables(self) -> list[str]:
        return [file for file in listed_files(self._manifest) if file.endswith(".csv")]

    def edited_tables(self) -> list[str]:
        return self._edited(self._listed_tables())

    def _existing(self, file: str) -> Path:
        if not (self.path / file).is_file():
            raise InputError(f"{self.path / file} is missing. Run the command that made it.")
        return self.path / file

    def table(self, name: str) -> pd.DataFrame:
        """A table may have been edited, but must keep its rows, and its columns and their kinds."""
        file = f"tables/{name}.csv"
        path, is_edited = self._existing(file), not self._is_as_written(file)
        columns, lines = (
            self._manifest["columns"].get(file, {}),
            self._manifest["lines"].get(file, 1),
        )
        table = read_edited_table(path, columns, lines) if is_edited else read_table(path)
        return with_todays_columns(name, table, is_edited=is_edited)

    def _tables_among(self, files: Iterable[str]) -> dict[str, pd.DataFrame]:
        paths = map(Path, files)
        return {path.stem: self.table(path.stem) for path in paths if path.parent.name == "tables"}

    def derived_tables(self) -> dict[str, pd.DataFrame]:
        """Those that have not been deleted."""
        return self._tables_among(self._present(self._manifest["derived"]))

    def _present(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if (self.path / file).exists()]

    def arrays(self, file: str) -> dict[str, np.ndarray]:
        """A finished stage's arrays, which must still have the hash that was recorded."""
        path = self._existing(file)
        if not self._is_as_written(file):
            raise InputError(f"{path} is damaged. Move it away, and run the command that made it.")
        return read_arrays(path)

    @contextmanager
    def naming_edits(self, others: Sequence["Contents"] = ()) -> Iterator[None]:
        """Work on the tables inside. If it fails and some were edited, the error names them."""
        try:
            yield
        except InputError:
            raise
        except _FROM_BAD_TABLES as error:
            suspects = [
                str(run.path / file)
                for run in (self, *others)
                for file in run._present(run._listed_tables())
                if not run._is_as_written(file)
            ]
            if not suspects:
                raise
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            if isinstance(error, KeyError):
                cause = f"a column or a value is missing: {error}"
            raise InputError(
                f"{' or '.join(suspects)} may have been edited, and cannot be used ({cause}). "
                f"{MEND}"
            ) from error

    def write_table(self, name: str, table: pd.DataFrame, *, derived: bool = False) -> None:
        file = f"tables/{name}.csv"
        path = self.path / file
        self.make_way([file])
        write_table(path, table)
        self._manifest["lines"][file] = path.read_bytes().count(b"\n")
        self._manifest["columns"][file] = (
            {} if table.columns.empty else columns_of(read_table(path))
        )
        self._hashes[file] = file_hash(path)
        self.record_derived([file] if derived else [])

    def record_derived(self, files: Sequence[str]) -> None:
        """List files made from the stages' tables: they go when a stage is set aside."""
        self._manifest["derived"] = sorted({*self._manifest["derived"], *files})
        self._hashes |= {file: file_hash(self.path / file) for file in files}
        self._save()

    def make_way(self, files: Sequence[str]) -> None:
        """Call this before files are replaced. Any that is not as we wrote it is kept."""
        self._require_writable()
        for file in files:
            if not (self.path / file).is_file() or self._is_as_written(file):
                continue
            if self._kept_in is None or (self._kept_in / file).exists():
                self._kept_in = self._new_archive("edited")
            self._move(file, self._kept_in)
            if file in self._hashes:
                note(f"Moved {file} to {self._kept_in}: it has changed since it was written.")

    def _new_archive(self, name: str) -> Path:
        archives = (self.path / "superseded" / f"{name}-{number}" for number in count(1))
        return next(archive for archive in archives if not archive.exists())

    def _move(self, file: str, archive: Path) -> None:
        (archive / file).parent.mkdir(parents=True, exist_ok=True)
        (self.path / file).rename(archive / file)

    def _require_writable(self) -> None:
        if self.read_only:
            raise InputError(
                f"{self.path} is read-only, and this command has to write there. Use a copy of it."
            )

    def _save(self) -> None:
        self._require_writable()
        write_text(self.path / MANIFEST, json.dumps(self._manifest, indent=1))
