"""The label's subspaces in a run folder."""

import numpy as np

from experiments.language_models.steering import FoundSubspace
from experiments.method.examples import Codes
from experiments.method.fit import LabelSubspace
from experiments.run_folder.folder import RunFolder, unique_slug
from stats.edits import Site
from stats.errors import InputError


def subspace_file(position: str, part: str) -> str:
    return f"arrays/subspaces-{part}-{unique_slug(position)}.safetensors"


def _key(site: Site, field: str) -> str:
    return f"{site.layer}/{field}" if site.head is None else f"{site.layer}.{site.head}/{field}"


def subspace_arrays(site: Site, subspace: LabelSubspace) -> dict[str, np.ndarray]:
    return {
        _key(site, "basis"): subspace.basis.astype(np.float32),
        _key(site, "means"): subspace.means.astype(np.float32),
        "labels": subspace.labels,
    }


def label_codes(run: RunFolder) -> tuple[Codes, list[str]]:
    """Each example's label as the arrays number it, and the names that the table has for those."""
    examples, file = run.table("examples"), "tables/examples.csv"
    named = examples.reindex(columns=["label_code", "label"]).drop_duplicates()
    named = named.sort_values("label_code")
    if named["label_code"].tolist() != list(range(named["label"].nunique())):
        raise InputError(
            f"{run.path / file} was edited, and its labels cannot be matched with those that the "
            "subspaces were fitted to. Undo the edit, or run ask on the new labels."
        )
    return examples["label_code"].to_numpy(), named["label"].tolist()


def load_subspace(run: RunFolder, position: str, site: Site) -> FoundSubspace:
    file = subspace_file(position, site.part)
    is_there = any(file in stage["outputs"] for stage in run.finished.values())
    arrays = run.arrays(file) if is_there else {}
    if _key(site, "basis") not in arrays:
        raise InputError(
            f"{run.path} has no subspace for {site} at the position {position!r}. "
            "Its table sites lists those that were studied."
        )
    _, names = label_codes(run)
    labels = [names[code] for code in arrays["labels"]]
    means = dict(zip(labels, arrays[_key(site, "means")], strict=True))
    return FoundSubspace(site, arrays[_key(site, "basis")], means)
