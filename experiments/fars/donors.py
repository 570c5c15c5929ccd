"""Which stimulus lends its activation to which, in a patch."""

import numpy as np
from jaxtyping import Int

from experiments.fars.design import PARTS, Design


def _derangement(count: int, rng: np.random.Generator) -> Int[np.ndarray, " concept"]:
    order = rng.permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def donor_rows(
    design: Design, source: str, target: str, seed: int, *, donor: str, strict: bool
) -> Int[np.ndarray, " target"]:
    """For each row of the target form, the row of the source form that lends to it.

    A `same` donor has the target's concept, and an `other` donor does not; every concept lends
    equally often. A donor has the target's instance number or, if `strict`, one in the next part.
    """
    instances = design.instance.max() + 1
    targets, sources = design.rows_of(target), design.rows_of(source)
    concept, instance = design.concept[targets], design.instance[targets]
    if donor == "other":
        rng = np.random.default_rng(seed)
        others = np.stack([_derangement(len(design.concepts), rng) for _ in range(instances)])
        concept = others[instance, concept]
    if strict:
        instance = np.where(instance + 1 < instances, instance + 1, (instance + 1) % PARTS)
    row_of = np.empty((len(design.concepts), instances), dtype=int)
    row_of[design.concept[sources], design.instance[sources]] = sources
    return row_of[concept, instance]
