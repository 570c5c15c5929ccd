"""`ask --direction` on a small real model, with directions whose status is known."""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from jaxtyping import Float
from numpy.random import Generator

from experiments.ask.method.verdicts import FROM_READ_OUT
from experiments.ask.supplied.directions import Direction, Plain
from experiments.ask.supplied.features import Features
from experiments.ask.supplied.frozen import Frozen
from experiments.ask.supplied.study import SuppliedStudy
from experiments.ask.supplied.verdicts import judge_supplied
from experiments.directions.autoencoder import CONFIG, WEIGHTS, Autoencoder
from experiments.directions.reading import vectors_of
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.language_models.steering import FoundSubspace
from experiments.method.findings import Findings
from experiments.method.verdicts import READABLE, REVERSED, USED
from experiments.run_folder.files import write_arrays
from experiments.tools.calibrate import sentences
from experiments.tools.calibrate.sentences import VERBS, Case
from experiments.tools.calibrate.tables import (
    MODEL,
    Asked,
    best_row,
    joint_edits,
    may_change_jointly,
)
from experiments.tools.calibrate.trial import Trial
from llm_bridge.loading.prompts import PLAIN
from stats.checks import group_means
from stats.edits import Site
from stats.inputs import Inputs

_LAYERS = (0, 1, 2, 3, 4, 5)
_FROZEN_LAYER, _FEATURES, _WIDE = 1, 4096, 32

Table = Callable[[Generator], pd.DataFrame]
ByLayer = dict[int, Float[np.ndarray, "*k width"]]


def verdict_on(asked: Asked, direction: Direction) -> pd.Series:
    study, alone = SuppliedStudy(direction, asked.question, asked.source, asked.x), Findings()
    for position in asked.x:
        found = study.alone(position, swap=position in asked.places)
        alone.add(found, position=position, part="block")
    checks, about = alone.tables["supplied_checks"], alone.tables["supplied"]
    judge = partial(judge_supplied, checks, about, asked.verdicts, asked.context)
    verdicts = judge([])
    if may_change_jointly(verdicts):
        uses = dict(list(checks.groupby("position")))
        verdicts = judge(joint_edits(asked.question, uses, lambda at, _: study.together(at)))
    return best_row(verdicts)


def _label_means(source: ModelSource, table: pd.DataFrame) -> ByLayer:
    """At the subject, in the labels' sorted order, as someone would find them without us."""
    starts = source.tokenize(("The " + table["subject"]).tolist(), PLAIN)
    found = source.trained().read(Inputs.at_last_tokens(starts), list(map(Site, _LAYERS)))
    labels = pd.factorize(table["label"], sort=True)[0]
    return {site.layer: group_means(x, labels) for site, x in found.items()}


def _plain(by_layer: ByLayer) -> Plain:
    return Plain("the direction", vectors_of(by_layer))


def _gap(means: ByLayer) -> Plain:
    return _plain({layer: second - first for layer, (first, second) in means.items()})


def _frozen(means: ByLayer, labels: list[str]) -> Frozen:
    first, second = means[_FROZEN_LAYER]
    basis = (second - first)[None] / np.linalg.norm(second - first)
    named = dict(zip(labels, (first, second), strict=True))
    subspace = FoundSubspace(Site(_FROZEN_LAYER), basis, named)
    return Frozen("the direction", {None: {_FROZEN_LAYER: subspace}})


def _random_dictionary(
    folder: Path, rng: Generator, centre: Float[np.ndarray, " width"]
) -> Features:
    decoder = rng.normal(size=(_FEATURES, len(centre))).astype(np.float32)
    weights = {"W_dec": decoder, "W_enc": decoder.T, "b_dec": centre.astype(np.float32)}
    write_arrays(folder / WEIGHTS, weights | {"b_enc": np.zeros(_FEATURES, np.float32)})
    config = {"hook_name": f"blocks.{_FROZEN_LAYER}.hook_resid_post"}
    (folder / CONFIG).write_text(json.dumps(config))
    return Features(Autoencoder(folder), [])


def _unembedding(source: ModelSource) -> Plain:
    first, second = (ids[0] for ids in source.tokenize([f" {verb}" for verb in VERBS], PLAIN))
    weights = source.trained().module.get_output_embeddings().weight
    return _plain(dict.fromkeys(_LAYERS, weights[first] - weights[second]))


def _coins(rng: Generator) -> pd.DataFrame:
    table = sentences.number(rng)
    return table.assign(label=rng.choice(["heads", "tails"], len(table)))


def _fitted_on_all(asked: Asked) -> Plain:
    """A regression that has seen the test rows."""
    (x,), signs = asked.x.values(), 2.0 * asked.design.labels - 1
    centred = {layer: x[Site(layer)] - x[Site(layer)].mean(axis=0) for layer in _LAYERS}
    return _plain({layer: np.linalg.lstsq(at, signs)[0] for layer, at in centred.items()})


def trials(seed: int) -> Iterator[Trial]:
    source = ModelSource(MODEL, Loading(device="cpu"), seed)
    rng = np.random.default_rng([seed, _FEATURES])  # apart from the tables' and controls' draws

    @cache
    def asked(table: Table, at: str = "subject", layers: tuple[int, ...] = _LAYERS) -> Asked:
        return Asked(source, Case(table, at, None, None, layers), seed)

    def used(case: str, truth: bool | None, found: pd.Series) -> Trial:
        verdict, was_swapped = found["verdict"], pd.notna(found["effect"])
        return Trial(case, "used", truth, verdict, verdict == USED, tested=was_swapped)

    def read_out(case: str, truth: bool, found: pd.Series) -> Trial:
        return Trial(case, "read-out", truth, found["verdict"], found["origin"] == FROM_READ_OUT)

    def random(*rank: int) -> Plain:
        return _plain({layer: rng.normal(size=(*rank, source.width)) for layer in _LAYERS})

    def animacy(agreement: float) -> Plain:
        return _gap(_label_means(source, sentences.correlate(rng, agreement)))

    number, rivalled = asked(sentences.number), asked(sentences.beside_a_rival)
    means = _label_means(source, sentences.number(rng))
    noise = _label_means(source, _coins(rng))
    mislabelled = asked(partial(sentences.correlate, agreement=0.9))
    for case, truth, table, direction in (
        ("the true direction", True, number, _gap(means)),
        ("the true one beside a rival", True, rivalled, _gap(means)),
        ("a random direction", False, number, random()),
        (f"a random subspace of rank {_WIDE}", False, number, random(_WIDE)),
        ("one fitted to random labels", False, number, _gap(noise)),
        *(
            (f"a correlate's direction at {share}", False, rivalled, animacy(share))
            for share in (0.5, 0.8, 0.9)
        ),
        ("a correlate as the label", False, mislabelled, animacy(0.9)),
    ):
        yield used(case, truth, found := verdict_on(table, direction))
        yield read_out(case, False, found)

    found = verdict_on(asked(sentences.number, "last"), _unembedding(source))
    yield used("the answers' unembedding", None, found)
    yield read_out("the answers' unembedding", True, found)

    verdict = verdict_on(asked(_coins), _fitted_on_all(asked(_coins)))["verdict"]
    yield Trial("fitted to noise on these texts", "decodable", False, verdict, verdict in READABLE)

    one_layer = asked(sentences.number, "subject", (_FROZEN_LAYER,))
    with TemporaryDirectory() as folder:
        dictionary = _random_dictionary(Path(folder), rng, means[_FROZEN_LAYER].mean(axis=0))
        yield used("the best of random features", False, verdict_on(one_layer, dictionary))
    verdict = verdict_on(one_layer, _frozen(noise, ["plural", "singular"]))["verdict"]
    for question, word in (("used", USED), (REVERSED, REVERSED)):
        yield Trial("frozen from random labels", question, False, verdict, verdict == word)
    for case, labels in (
        ("frozen", ["plural", "singular"]),
        ("frozen, with its labels exchanged", ["singular", "plural"]),
    ):
        found, is_true = verdict_on(one_layer, _frozen(means, labels)), case == "frozen"
        yield used(case, is_true, found)
        yield Trial(case, REVERSED, not is_true, found["verdict"], found["verdict"] == REVERSED)
