"""Which stimulus lends its activation to which, in a patch."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from experiments.fars.design import PARTS, Design, DesignError
from experiments.fars.settings import Settings

Rows = Int[np.ndarray, " target"]


def _derangement(count: int, rng: np.random.Generator) -> Int[np.ndarray, " concept"]:
    order = rng.permutation(count)
    return np.roll(order, 1)[np.argsort(order)]


def donor_rows(
    design: Design, source: str, target: str, seed: int, *, donor: str, strict: bool
) -> Rows:
    """For each row of the target form, the row of the source form that lends to it, or -1.

    A `same` donor has the target's concept, and an `other` donor does not; in a full design every
    concept lends equally often. A donor has the target's instance number or, if `strict`, one in
    the next part. Where that cell is missing, another of the same part stands in.
    """
    instances = design.instance.max() + 1
    rng = np.random.default_rng(seed)
    targets, sources = design.rows_of(target), design.rows_of(source)
    concept, instance = design.concept[targets], design.instance[targets]
    if donor == "other":
        others = np.stack([_derangement(len(design.concepts), rng) for _ in range(instances)])
        concept = others[instance, concept]
    if strict:
        instance = np.where(instance + 1 < instances, instance + 1, (instance + 1) % PARTS)
    row_of = np.full((len(design.concepts), instances + PARTS), -1)
    row_of[design.concept[sources], design.instance[sources]] = sources
    rows = row_of[concept, instance]
    if strict or donor == "other":  # the paper's donor is one very instance
        for at in np.flatnonzero(rows < 0):
            shared = design.concept[sources] == design.concept[targets[at]]
            fits = (design.part[sources] == instance[at] % PARTS) & (shared == (donor == "same"))
            rows[at] = rng.choice(sources[fits]) if fits.any() else -1
    return rows


@dataclass(frozen=True)
class Donors:
    """The targets that have a donor of every kind in use, so that all methods see the same ones."""

    targets: Rows
    rows: dict[tuple[str, bool], Rows]
    """Each target's donor, by `same` or `other`, and by whether it is another instance."""

    @property
    def strict(self) -> bool:
        return ("same", True) in self.rows


def find_donors(design: Design, pair: str, settings: Settings) -> Donors:
    """The donors for a pair such as `en-math`, of as many kinds as the design supports."""
    source, target = design.split_pair(pair)
    kinds = [("same", False), ("other", False), ("same", True), ("other", True)]
    if not settings.controlled:
        counts = [1]
    elif design.why_no_controls:
        counts = [2, 1]
    else:
        counts = [4, 2, 1]
    # The strictest set of kinds that leaves two concepts to compare.
    for count in counts:
        found = {
            (donor, strict): donor_rows(
                design, source, target, settings.seed, donor=donor, strict=strict
            )
            for donor, strict in kinds[:count]
        }
        served = np.min(list(found.values()), axis=0) >= 0
        targets = design.rows_of(target)[served]
        if len(set(design.concept[targets])) >= 2:
            return Donors(targets, {kind: rows[served] for kind, rows in found.items()})
    raise DesignError(
        f"The pair {pair} needs two concepts with an instance in both of its forms. "
        "Give the forms of one instance the same instance label."
    )
