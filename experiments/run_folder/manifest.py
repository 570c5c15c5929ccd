"""The format of `manifest.json`, and the checks on reading one."""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from experiments.run_folder.migration import from_format_1
from stats.errors import InputError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
REPORT = "report.html"

CONTENTS = ("tables", "arrays", "checkpoints", "figures", REPORT)
_RECORD_FIELDS = {"key", "state", "settings", "seed", "inputs", "needs", "revision", "witness"}
_LIBRARIES = (
    "subspan",
    "numpy",
    "scipy",
    "scikit-learn",
    "jax",
    "flax",
    "optax",
    "orbax-checkpoint",
    "torch",
    "transformers",
)

Record = dict[str, Any]


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        found = next(iter(metadata.distributions(name=name)), None)
        versions[name] = found.version if found else "not installed"
    return versions


def new_manifest(kind: str | None) -> Record:
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind,
        "about": {},
        "stages": {},
        "derived": [],  # the files that are made from the stages' tables
        "derived_from": [],  # the keys of those stages
        "drawn_from": "",  # a hash of all that the derived files depend on
        "gathered": [],  # the kind of folder, name and revision of other folders' stages in them
        # Of each file as it was written, and of each table:
        "hashes": {},
        "lines": {},
        "columns": {},
    }


def _is_whole(manifest: Record) -> bool:
    fields = {name: type(value) for name, value in new_manifest("").items() if name != "kind"}
    return all(isinstance(manifest[name], kind) for name, kind in fields.items()) and all(
        set(stage) >= _RECORD_FIELDS and isinstance(stage["outputs"], dict)
        for stage in manifest["stages"].values()
    )


def read_manifest(path: Path) -> Record:
    """In today's format. Refuses one that is damaged, or of a newer format."""
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {manifest['format_version']}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade subspan."
            )
        # Listed files get moved, so none may lie outside the folder.
        if all(_is_content(Path(name)) for name in listed_files(manifest)):
            manifest = new_manifest(None) | manifest
            if manifest["format_version"] == 1:
                from_format_1(manifest, path.parent)
            if _is_whole(manifest):
                return manifest
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise InputError(f"{path} is damaged, or not a subspan manifest. Choose another --out.")


def listed_files(manifest: Record) -> list[str]:
    """The stages' outputs and the derived files, relative to the folder."""
    owned = [name for stage in manifest["stages"].values() for name in stage["outputs"]]
    return [*owned, *manifest["derived"]]


def _is_content(relative: Path) -> bool:
    return relative.parts[0] in CONTENTS and ".." not in relative.parts
