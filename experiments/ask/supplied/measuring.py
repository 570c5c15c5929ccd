"""The label's tests, within a supplied subspace."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from experiments.ask.method.probes import Reading, fit_sites, reading_checks
from experiments.ask.method.shifts import Shifts
from experiments.ask.method.site_checks import site_checks, site_columns
from experiments.ask.method.swaps import effect_rows
from experiments.ask.method.targets import Place, Supplied
from experiments.ask.method.transfer import backward_checks, nearest_means, read_by_means
from experiments.ask.method.use import unembedding_of, use_checks
from experiments.ask.new_words import word_checks
from experiments.ask.question import Question
from experiments.ask.saved import subspace_arrays
from experiments.ask.supplied.verdicts import CENTRED, FROZEN
from experiments.language_models.answers import members_of
from experiments.method.checks import Check, Measure
from experiments.method.examples import FIT, TEST, VALIDATION
from experiments.method.findings import Findings
from experiments.method.fit import fit_subspace
from experiments.method.model import BySite
from experiments.method.pairs import PairedExamples
from experiments.tables.layouts.words import WORD
from stats.checks import Matrix, one_hot
from stats.edits import Site
from stats.subspace import Basis

SuppliedAt = Mapping[Site, Supplied]

_MEASURES = {
    "shift": "supplied",
    "subspace": "supplied_swap",
    "erased": "supplied_erased",
    "random": "supplied_random",
}
_RANDOM = (
    Check("beats random directions", "probe", "random_probe"),
    Check("a random direction beats chance", "random_probe"),
)


def cosine(first: Basis, second: Basis) -> float:
    """Its root mean square over the principal angles, which has no sign."""
    angles = min(len(first), len(second))
    return float(np.linalg.norm(first @ second.T) / angles**0.5) if angles else np.nan


def _coordinates(x: BySite, supplied: SuppliedAt) -> BySite:
    """All that a probe may see. Zeros fill them up to one width."""
    rank = max(len(given.basis) for given in supplied.values())
    found = {site: (x[site] @ at.basis.T).astype(np.float32) for site, at in supplied.items()}
    return {site: np.pad(at, ((0, 0), (0, rank - at.shape[1]))) for site, at in found.items()}


def _best_control(x: BySite, site: Site, given: Supplied, examples: PairedExamples) -> Measure:
    """The same reading, along the random subspace whose means do best on the validation rows."""
    draws = map(fit_subspace(x[site], examples).confined_to, given.controls())
    best = max(draws, key=lambda at: nearest_means(x[site], at, examples, VALIDATION).scores.mean())
    control = given._replace(basis=best.basis, frozen=best if given.frozen else None)
    return _reading(x, {site: control}, examples).accuracies[site]


def _recentred(x: Matrix, given: Supplied, site: Site, examples: PairedExamples) -> pd.DataFrame:
    """Other texts may all lie on one side of a frozen threshold, with the labels still apart. So
    they are also read once their middle is moved to that of the frozen means."""
    assert given.frozen
    middle = fit_subspace(x, examples, FIT).means.mean(axis=0)
    moved = x - middle + given.frozen.means.mean(axis=0)
    lead = examples.above_chance(nearest_means(moved, given.frozen, examples, TEST).scores)
    checks = reading_checks(lead, site, examples)
    return checks.assign(role=CENTRED, check="recentred, it " + checks["check"])


def _reading(x: BySite, supplied: SuppliedAt, examples: PairedExamples) -> Reading:
    if frozen := {site: given.frozen for site, given in supplied.items() if given.frozen}:
        return read_by_means(x, frozen, examples)
    return fit_sites(_coordinates(x, supplied), examples)


def probe_supplied(
    question: Question, position: str, x: BySite, supplied: SuppliedAt, examples: PairedExamples
) -> Findings:
    """The tables `sites`, `supplied_checks` and `supplied`, and the arrays of the subspaces."""
    reading, texts = _reading(x, supplied, examples), question.table.texts
    site = reading.site
    checks = [reading.checks(question.tokens_at(position), examples)]
    random = _best_control(x, site, supplied[site], examples)
    evidence = {"probe": reading.accuracies[site], "random_probe": random}
    checks.append(site_checks("baseline", _RANDOM, evidence, site, examples))
    if texts.is_by_word:
        checks.append(
            word_checks(checks[0], _coordinates(x, supplied), texts.table[WORD], examples)
        )
    if supplied[site].frozen:
        checks.append(_recentred(x[site], supplied[site], site, examples))
    findings, probes, about = Findings(), [], []
    for site, given in supplied.items():
        own, scores = fit_subspace(x[site], examples), reading.accuracies[site]
        findings.arrays |= subspace_arrays(site, given.subspace(x[site], examples))
        probes.append(site_columns(site) | examples.accuracy_columns(scores))
        likeness = {
            "rank": len(given.basis),
            "features": ",".join(map(str, given.features)),
            "frozen": given.frozen is not None,
            "cosine": cosine(given.basis, own.basis),
            "random_cosine": (max(len(given.basis), len(own.basis)) / x[site].shape[1]) ** 0.5,
            "noise_cosine": max(cosine(at, own.basis) for at in given.of_noise(x[site], examples)),
        }
        about.append(site_columns(site) | likeness)
    findings.tables = {
        "sites": pd.DataFrame(probes).assign(measure="supplied_probe"),
        "supplied_checks": pd.concat(checks),
        "supplied": pd.DataFrame(about),
    }
    return findings


def unembedding_shares(place: Place, examples: PairedExamples) -> list[float]:
    """For each supplied site, how much of its shifts lies in the span of the answers' unembedding,
    on a scale from 0 for a random direction to 1."""
    rows, choices = examples.rows(TEST), place.choices
    sides = choices.answers, choices.foils
    written = [tuple(members_of(side[row])) for side in sides for row in rows]
    answers, foils = np.split(one_hot(pd.factorize(pd.Series(written))[0]), 2)
    # The other singular vectors come from the final norm, and follow the activations.
    contrasts = np.linalg.matrix_rank(answers - foils)
    span = np.linalg.svd(unembedding_of(place, rows), full_matrices=False)[2]
    span = span[: min(contrasts, span.shape[1] // 2)]
    chance, shares = len(span) / span.shape[1], []
    for site, given in place.supplied.items():
        means = place.subspace(site, examples).means
        means = means - means.mean(axis=0)
        share = ((means @ span.T) ** 2).sum() / max((means**2).sum(), 1e-300)
        if len(given.basis) <= answers.shape[1]:  # the answers' own rows span what they share, too
            share = max(share, cosine(given.basis, span) ** 2)
        shares.append((share - chance) / (1 - chance))
    return shares


def shift_supplied(place: Place, examples: PairedExamples) -> Findings:
    """More of the tables `sites` and `supplied_checks`."""
    shifts, rows = Shifts(place, list(place.supplied), examples), examples.swappable(TEST)
    edits = {(name, at): shifts.edit(name, at, rows) for at in shifts.sites for name in _MEASURES}
    clean, drops = shifts.choices.drops(place.model, rows, edits)
    effects = pd.DataFrame(effect_rows(drops, clean, examples, estimated=False))
    checks = [use_checks(shifts)]
    if any(given.frozen for given in place.supplied.values()):
        site = shifts.worst()  # where the validation rows suggest a reversal most
        tested = shifts.candidate(site, shifts.subspaces[site])
        checks.append(backward_checks(FROZEN, tested, drops["shift", site], clean))
    sites = effects.assign(measure=effects["measure"].map(_MEASURES))
    return Findings({"sites": sites, "supplied_checks": pd.concat(checks)})
