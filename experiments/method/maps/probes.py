"""Can the label be read at each site, on groups that the probe has not seen?"""

import math

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from experiments.method.checks import Check, Measure
from experiments.method.findings import Findings
from experiments.method.maps.design import TEST, BySite, Design, site_columns
from experiments.method.maps.verdicts import site_checks
from experiments.method.penalties import fit_probes

_GROUPS_FOR_ONE_SPLIT = 100
_MOST_SPLITS = 8
_CHECKS = (
    Check("beats chance", "probe"),
    Check("beats an untrained model", "probe", "untrained"),
    Check("beats the words alone", "probe", "words"),
    Check("an untrained model beats chance", "untrained"),
    Check("the words alone beat chance", "words"),
)


def _probe(activations: BySite, design: Design) -> tuple[list[Measure], Float[np.ndarray, " site"]]:
    """Each site's test accuracy above chance, and its accuracy on the probe's validation groups.

    A fifth of a few groups would choose a site by luck, so a small table is split several times.
    """
    x, is_test = np.stack(list(activations.values()), axis=1), design.splits == TEST
    groups = design.groups[~is_test]
    splits = min(_MOST_SPLITS, math.ceil(_GROUPS_FOR_ONE_SPLIT / len(set(groups))))
    seeds = range(design.seed, design.seed + splits)
    sweep = fit_probes(x[~is_test], design.labels[~is_test], groups, seeds=seeds)
    correct = (sweep.predict(x[is_test]) == design.labels[is_test]).mean(axis=1)
    validation = sweep.validation_accuracy.mean(axis=1).max(axis=1)
    return [design.above_chance(row) for row in correct], validation


def probe_sites(
    trained: BySite, untrained: BySite, words: Bool[np.ndarray, " test_row"], design: Design
) -> Findings:
    """The tables `sites` and `site_checks`, for the sites of one part at one position. `words`
    says where a classifier of the words alone is right.

    The checks are at the site that did best on validation groups, the lowest on a tie. The
    untrained model gets the same choice.
    """
    sites, rows = list(trained), []
    evidence, chosen = {"words": design.above_chance(words)}, {}
    for name, activations in (("probe", trained), ("untrained", untrained)):
        measures, validation = _probe(activations, design)
        chosen[name] = int(validation.argmax())
        evidence[name] = measures[chosen[name]]
        rows += [
            site_columns(site) | {"measure": name} | design.accuracy_columns(measure)
            for site, measure in zip(sites, measures, strict=True)
        ]
    checks = site_checks(_CHECKS, evidence, sites[chosen["probe"]], design)
    return Findings({"sites": pd.DataFrame(rows), "site_checks": checks})
