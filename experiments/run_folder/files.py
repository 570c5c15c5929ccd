"""Atomic writes, and the table and array formats of a run folder."""

import csv
import hashlib
import io
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors import SafetensorError
from safetensors import numpy as safetensors

from stats.errors import InputError

# Read as text, so that labels such as NA and 01 stay as they were written.
_TEXT_COLUMNS = (
    "model",
    "other_model",
    "concept",
    "instance",
    "form",
    "domain",
    "text",
    "unit",
    "donor_concept",
    "donor_instance",
    "hidden_form",
    "other_form",
    "program",
    "of",
    "layers",
    "sites",
    "source",
    "target",
    "pair",
    "task",
    "variable",
    "run",
    "reason",
    "label",
    "group",
    "answer",
    "foil",
    "answer_tokens",
    "messages",
    "word",
    "table",
    "position",
    "token",
    "note",
    "detail",
    "prompt",
    "toward",
    "steered",
    "other_run",
    "across",
    "fitted_on",
    "tested_on",
    "within",
    "column",
    "failed_label",
    "origin",
    "apart_from",
    "same_as",
    "direction",
    "features",
)
USER_COLUMN = "table."  # starts the name of a column that is kept from a user's table
_FORMULA_STARTS = tuple("=+-@\t\r'")
_NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?|inf)")


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path to write, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    except OSError as error:  # a failed write does not say which file it was
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest(*parts: object) -> str:
    """Of plain Python values, for a stage's inputs."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def label_columns(columns: Collection[str]) -> list[str]:
    known = set(_TEXT_COLUMNS)
    if "unchanged" in columns:
        known.remove("source")  # it is a share of answers there
    if "measure" not in columns:
        known.add("rival")  # it is a program's name, and not the measure of a check
    return [name for name in columns if name in known or str(name).startswith(USER_COLUMN)]


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell) is not None


def _guarded(cell: object, *, is_label: bool) -> object:
    if not isinstance(cell, str) or not cell.startswith(_FORMULA_STARTS):
        return cell
    return cell if is_number(cell) and not is_label else f"'{cell}"


def _unguarded(cell: object) -> object:
    if isinstance(cell, str) and cell.startswith("'") and cell[1:].startswith(_FORMULA_STARTS):
        return cell[1:]
    return cell


def write_table(path: Path, table: pd.DataFrame) -> None:
    """UTF-8 CSV. A text that a spreadsheet would run as a formula gets a leading apostrophe."""
    guarded, labels = table.copy(), label_columns(table.columns)
    for name, values in table.items():
        is_label = name in labels
        if is_label:
            values = values.astype(object).where(values.notna(), "").astype(str)
        if not pd.api.types.is_numeric_dtype(values):
            cells = [_guarded(cell, is_label=is_label) for cell in values]
            guarded[name] = np.array(cells, dtype=object)
    content = guarded.to_csv(index=False, lineterminator="\n")
    if "\r" in content:  # the writer quotes only its own line ends
        content = guarded.to_csv(index=False, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    with atomic(path) as partial:
        # A null would end its cell for most readers, ours included.
        partial.write_bytes(content.replace("\0", "\ufffd").encode())


def read_table(path: Path, text: str | None = None) -> pd.DataFrame:
    """Read what `write_table` wrote, without the apostrophes that it added.

    `text` stands in for the file's content.
    """
    content = path.read_bytes() if text is None else text.encode()
    try:
        labels = label_columns(pd.read_csv(io.BytesIO(content), nrows=0).columns)
        table = pd.read_csv(
            io.BytesIO(content),
            dtype=dict.fromkeys(labels, str),
            keep_default_na=False,
            na_values=[""],
            low_memory=False,
        )
    except ValueError as error:
        raise InputError(f"Cannot read the table {path}: {str(error).strip()}") from error
    table[labels] = table[labels].fillna("")
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(_unguarded).astype(table[name].dtype)
    return table


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    with atomic(path) as partial:
        contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        # Not save_file, whose private temporary file would keep others from reading the result.
        partial.write_bytes(safetensors.save(contiguous))


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        return safetensors.load_file(path)
    except SafetensorError as error:
        raise InputError(f"Cannot read the arrays {path}: {error}") from error


def where(table: pd.DataFrame, **equal: object) -> pd.DataFrame:
    """The rows of `table` that have these values in these columns."""
    for column, value in equal.items():
        table = table[table[column] == value]
    return table
