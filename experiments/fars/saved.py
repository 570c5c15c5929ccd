"""The concept subspace in a run folder."""

import numpy as np

from experiments.fars.stages import array_stages
from experiments.language_models.steering import FoundSubspace
from experiments.run_folder.folder import RunFolder
from stats.checks import group_means
from stats.edits import Site
from stats.errors import InputError


def concept_subspace(run: RunFolder, position: str, site: Site) -> FoundSubspace:
    """The saved basis, which was fitted on all the stimuli, with each concept's centroid."""
    if (position, site.part) != ("last", "block"):
        raise InputError(f"{run.path} has subspaces only of blocks, at the last token.")
    bases = run.arrays(array_stages.BASES) if "bases" in run.finished else {}
    if "fars_basis" not in bases:
        raise InputError(f"{run.path} has no concept subspace. Run llm-extract on two concepts.")
    if site.layer not in range(len(bases["fars_basis"])):
        raise InputError(
            f"The layers run from 0 to {len(bases['fars_basis']) - 1}, not {site.layer}."
        )
    design, x = array_stages.extracted_design(run), array_stages.activations(run)[:, site.layer]
    centroids = group_means(x.astype(np.float64), design.concept).astype(np.float32)
    means = dict(zip(design.concepts, centroids, strict=True))
    return FoundSubspace(site, bases["fars_basis"][site.layer], means)
