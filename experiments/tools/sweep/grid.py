"""Read a sweep's TOML file. docs/scale.md describes it."""

import math
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from experiments.console import note
from experiments.run_folder.folder import unique_slug
from llm_bridge.stimuli.decoding import find_encoding
from stats.errors import InputError, require_choice

MAX_BYTES = 2**20
MAX_JOBS = 1000
COMMANDS = (
    "ask",
    "rasp-train",
    "rasp-probe",
    "rasp-erase",
    "rasp-interchange",
    "rasp-study",
    "llm-extract",
    "llm-analyze",
    "llm-patch",
    "llm-study",
)
_KEYS = {
    "command": str,
    "launcher": str,
    "parallel": int,
    "grid": dict,
    "options": dict,
    "slurm": dict,
}
_KINDS = {str: "a text in quotes", int: "a whole number", dict: "a table, under a [heading]"}


@dataclass(frozen=True)
class Job:
    """One point of the grid, and the command line that runs it."""

    name: str
    point: Mapping[str, Any]
    """Its value on each axis of the grid."""
    arguments: tuple[str, ...]


@dataclass(frozen=True)
class Sweep:
    folder: Path
    """Of the file. Jobs run there, so paths are relative to it."""
    jobs: list[Job]
    on_slurm: bool
    parallel: int
    slurm: Mapping[str, Any]


def _read(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"The sweep file {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a sweep file.")
    try:
        encoding = find_encoding(path, None)
    except InputError as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if encoding.note:
        note(f"{path} is {encoding.note}")
    try:
        # Some Windows tools end a file with \x1a.
        return tomllib.loads(path.read_text(encoding.name).removeprefix("\ufeff").rstrip("\x1a"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error


def _flat(table: Mapping[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """Each option with its values. A setting is named `set.NAME`."""
    for key, given in table.items():
        is_settings = key == "set" and isinstance(given, dict)
        named = {f"set.{k}": v for k, v in given.items()} if is_settings else {key: given}
        for name, entry in named.items():
            values = entry if isinstance(entry, list) else [entry]
            if not values or not all(isinstance(value, str | int | float) for value in values):
                raise InputError(
                    f"{name} takes a text, a number, true or false, or a list of them."
                )
            if name in ("out", "json", "help", "seeds"):
                raise InputError(f"A sweep cannot set {name}. Its runs go under its own --out.")
            yield name, values


def _words(name: str, value: Any) -> list[str]:
    if name.startswith("set."):
        return [f"--set={name.removeprefix('set.')}={value}"]
    option = f"--{name.replace('_', '-')}"
    if isinstance(value, bool):
        return [option] if value else []
    return [f"{option}={value}"]


def _job(command: str, point: Mapping[str, Any], fixed: Mapping[str, list[Any]]) -> Job:
    given = {**fixed, **{name: [value] for name, value in point.items()}}
    arguments = [str(value) for name in ("task", "table") for value in given.pop(name, [])]
    options = []
    for name, values in given.items():
        for value in values:
            options += _words(name, value)
    parts = (
        str(value) if name in ("task", "model") else f"{name.removeprefix('set.')}-{value}"
        for name, value in sorted(point.items(), key=lambda item: (item[0] != "task", item[0]))
    )
    return Job(unique_slug("-".join(parts)), point, (command, *options, "--", *arguments))


def read_sweep(path: Path) -> Sweep:
    """Check a sweep file, and make a job for each point of its grid."""
    file = _read(path)
    for key, value in file.items():
        require_choice(f"key in {path}", key, _KEYS)
        if type(value) is not _KEYS[key]:
            raise InputError(f"{key} in {path} must be {_KINDS[_KEYS[key]]}.")
    axes = dict(_flat(file.get("grid", {})))
    fixed = dict(_flat(file.get("options", {})))
    if not axes:
        raise InputError(f'{path} needs a [grid] with a line such as task = ["copy", "sort"].')
    if both := sorted(set(axes) & set(fixed)):
        raise InputError(f"{both[0]} is under both [grid] and [options] in {path}. Keep one.")
    count = math.prod(map(len, axes.values()))
    if count > MAX_JOBS:
        raise InputError(f"{path} has {count:,} jobs, and the limit is {MAX_JOBS:,}.")
    usual = "ask" if "table" in axes | fixed else "llm-study"
    command = file.get("command", "rasp-study" if "task" in axes | fixed else usual)
    require_choice("command for a sweep", command, COMMANDS)
    launcher = file.get("launcher", "local")
    require_choice("launcher", launcher, ("local", "slurm"))
    parallel = file.get("parallel", MAX_JOBS if launcher == "slurm" else 1)
    if parallel < 1:
        raise InputError(f"parallel in {path} must be at least 1.")
    jobs = [
        _job(command, dict(zip(axes, values, strict=True)), fixed)
        for values in product(*axes.values())
    ]
    if len({job.name for job in jobs}) < len(jobs):
        raise InputError(f"A value comes twice on one line of [grid] in {path}.")
    return Sweep(path.resolve().parent, jobs, launcher == "slurm", parallel, file.get("slurm", {}))
