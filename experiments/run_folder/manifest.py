"""The format of `manifest.json`, and the checks on reading one."""

import json
import platform
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from stats.errors import InputError

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
REPORT = "report.html"

CONTENTS = ("tables", "arrays", "checkpoints", "figures", REPORT)
_RECORD_FIELDS = {"key", "state", "settings", "seed", "inputs", "needs"}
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


def read_manifest(path: Path) -> Record:
    """Refuses a manifest that is damaged, or of a newer format."""
    try:
        manifest = json.loads(path.read_text(encoding="utf-8"))
        if manifest["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {manifest['format_version']}, and this version reads up to "
                f"{FORMAT_VERSION}. Upgrade subspan."
            )
        whole = all(set(stage) >= _RECORD_FIELDS for stage in manifest["stages"].values())
        finished = [stage for stage in manifest["stages"].values() if stage["state"] == "done"]
        entries = [stage["outputs"] for stage in finished]
        entries += [manifest.get(name, {}) for name in ("hashes", "lines", "columns")]
        whole = whole and all(isinstance(entry, dict) for entry in entries)
        # Listed files get moved, so none may lie outside the folder.
        if whole and all(_is_content(Path(name)) for name in listed_files(manifest)):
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
