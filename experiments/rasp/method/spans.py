"""Swap a variable's subspace in a span of layers at once, so that no later one can undo it."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool

from experiments.method.controls import RANDOM_DRAWS, random_bases
from experiments.method.findings import Findings
from experiments.method.interchange.tables import halfway, share_of
from experiments.method.interchange.verdicts import run_checks
from experiments.method.intervene import Conditions, Key, all_correct, intervene
from experiments.method.model import BySite, Model
from experiments.method.pairs import Counterfactuals, PairSets
from experiments.method.together import (
    SHARE_FOR_A_SPAN,
    carried_up,
    site_list,
    smallest_set,
    spans,
    together_table,
)
from experiments.rasp.plans.steps import SPANS
from stats.edits import Edit, Intervention, Site
from stats.subspace import Basis


def _swaps(source: BySite, bases: Mapping[Site, Basis], span: Sequence[Site]) -> Intervention:
    widened = zip(span, carried_up([bases[site] for site in span]), strict=True)
    return tuple(Edit.swap(site, source[site], basis) for site, basis in widened)


def _agreement(
    model: Model, pairs: Counterfactuals, conditions: Conditions[Key]
) -> dict[Key, Bool[np.ndarray, "*draw outcome"]]:
    return intervene(model, all_correct(pairs.base, pairs.outcomes), conditions)


def _chosen_span(
    model: Model, pairs: Counterfactuals, bases: Mapping[Site, Basis]
) -> Sequence[Site]:
    candidates, source = spans(list(bases), 2), model.read(pairs.source, list(bases))
    conditions = dict(enumerate(_swaps(source, bases, span) for span in candidates))
    scores = [
        found[pairs.changed].mean() for found in _agreement(model, pairs, conditions).values()
    ]
    return smallest_set(candidates, scores, SHARE_FOR_A_SPAN * max(scores))


def swap_spans(
    model: Model, sets: PairSets, bases: Mapping[Site, Basis], position: str, seed: int
) -> Findings:
    """`bases` are the subspaces of the labels' means. Validation pairs choose the span."""
    bases = {at: basis for at, basis in bases.items() if len(basis) and at.layer < model.depth - 1}
    if len(bases) < 2:
        return Findings()
    span, pairs = _chosen_span(model, sets["validation"], bases), sets["test"]
    source, wrong = model.read(pairs.source, span), model.read(pairs.wrong_source, span)
    width = source[span[0]].shape[1]
    draws = [random_bases(len(bases[at]), width, RANDOM_DRAWS, [seed, at.layer]) for at in span]
    randoms = [dict(zip(span, draw, strict=True)) for draw in zip(*draws, strict=True)]
    conditions = {
        "best": [_swaps(source, bases, span)],
        "random": [_swaps(source, draw, span) for draw in randoms],
        "wrong_source": [_swaps(wrong, bases, span)],
    }
    found = _agreement(model, pairs, conditions)
    evidence = {name: share_of(correct, pairs, pairs.changed) for name, correct in found.items()}
    controls = {name: evidence[name] for name in ("random", "wrong_source")}
    measures = {"accuracy": evidence["best"]} | controls
    if pairs.kept.any():
        measures["kept"] = share_of(found["best"], pairs, pairs.kept)
    intervals = {name: measure.interval(seed) for name, measure in measures.items()}
    checks = run_checks(evidence | {"halfway": halfway(*controls.values())}, seed)
    return Findings(
        {
            SPANS: together_table(position, span, intervals),
            "span_checks": checks.assign(sites=site_list(span)),
        }
    )
