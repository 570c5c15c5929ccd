"""Can the label be read at each site, on groups that the probe has not seen?"""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from experiments.ask.method.design import TEST, BySite, Codes, Design, site_columns
from experiments.ask.method.verdicts import site_checks
from experiments.method.checks import Check, Measure
from experiments.method.findings import Findings
from experiments.method.penalties import fit_probes
from stats.edits import Site
from stats.lookup import lookup

_GROUPS_FOR_ONE_SPLIT = 100
_MOST_SPLITS = 8
_FEW_NEW_TOKENS = 0.2  # of the test rows
_READING = (Check("beats chance", "probe"), Check("falls below chance", "error"))
_BASELINES = (
    Check("beats an untrained model", "probe", "untrained"),
    Check("beats the words alone", "probe", "words"),
    Check("an untrained model beats chance", "untrained"),
    Check("the words alone beat chance", "words"),
)


class Probes(NamedTuple):
    accuracies: dict[Site, Measure]
    """On the test rows, above chance."""
    site: Site
    """The one that did best on validation groups, the lowest on a tie."""

    def checks(self, tokens: Codes | None, design: Design) -> pd.DataFrame:
        """`tokens` are those at the position, if it has one in each text."""
        found = reading_checks(self.accuracies[self.site], self.site, design)
        return found.assign(
            token_accuracy=0.0 if tokens is None else token_accuracy(tokens, design)
        )


def fit_sites(activations: BySite, design: Design) -> Probes:
    """A fifth of a few groups would choose a site by luck, so a small table is split repeatedly."""
    x, known, new = np.stack(list(activations.values()), 1), design.learning_rows, design.rows(TEST)
    groups = design.groups[known]
    splits = min(_MOST_SPLITS, math.ceil(_GROUPS_FOR_ONE_SPLIT / len(set(groups))))
    seeds = range(design.seed, design.seed + splits)
    sweep = fit_probes(x[known], design.labels[known], groups, seeds=seeds)
    correct = (sweep.predict(x[new]) == design.labels[new]).mean(axis=1)
    best = sweep.validation_accuracy.mean(axis=1).max(axis=1).argmax()
    accuracies = dict(zip(activations, map(design.above_chance, correct), strict=True))
    return Probes(accuracies, list(activations)[best])


def token_accuracy(tokens: Codes, design: Design) -> float:
    """Of a lookup from the token, on the test rows whose token is known from the other splits. It
    is 0 if so many tokens are new that they make a test of their own."""
    known, new = design.learning_rows, design.rows(TEST)
    is_seen = np.isin(tokens[new], tokens[known])
    if is_seen.mean() < 1 - _FEW_NEW_TOKENS:
        return 0.0
    guesses = lookup(tokens[known], design.labels[known], tokens[new])
    return float((guesses == design.labels[new])[is_seen].mean())


def reading_checks(probe: Measure, site: Site, design: Design) -> pd.DataFrame:
    evidence = {"probe": probe, "error": Measure(-probe.values, null=0.0)}
    return site_checks("reading", _READING, evidence, site, design)


def probe_sites(
    trained: BySite,
    untrained: BySite,
    words: Bool[np.ndarray, " test_row"],
    tokens: Codes | None,
    design: Design,
) -> Findings:
    """The tables `sites` and `site_checks`, for the sites of one part at one position. `words`
    says where a classifier of the words alone is right. The untrained model gets the same choice
    of a site as the trained one."""
    probes = {"probe": fit_sites(trained, design), "untrained": fit_sites(untrained, design)}
    rows = [
        site_columns(site) | {"measure": name} | design.accuracy_columns(accuracy)
        for name, found in probes.items()
        for site, accuracy in found.accuracies.items()
    ]
    evidence = {name: found.accuracies[found.site] for name, found in probes.items()}
    evidence["words"] = design.above_chance(words)
    baselines = site_checks("baseline", _BASELINES, evidence, probes["probe"].site, design)
    checks = pd.concat([probes["probe"].checks(tokens, design), baselines])
    return Findings({"sites": pd.DataFrame(rows), "site_checks": checks})
