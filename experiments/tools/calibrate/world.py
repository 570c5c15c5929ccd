"""Simulated activations of a set of stimuli, with linear heads in the place of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from scipy.special import log_softmax

import stats
from experiments.fars.causal.effects import Extraction
from experiments.fars.design import Activations, Design
from llm_bridge.forward.paths import PathChoice
from llm_bridge.stimuli.spelling import count_features, digit_blind_features
from llm_bridge.triform.problem import NATURAL_FORMS
from stats.edits import Intervention, change_of, edits_of
from stats.inputs import Inputs, Ragged, Scores

DEPTH, WIDTH, RANK = 3, 48, 4
_VOCABULARY = 60


@dataclass(frozen=True)
class Effects:
    """The size of each, beside noise of size 1."""

    form: float = 0
    instance: float = 0
    wording: float = 0
    """A vector for each concept in each form, as one template apiece would leave behind."""
    spelling: float = 0
    concept: float = 0
    only_in_prose: bool = False
    as_published: bool = False
    """Form fades in the middle layer, maths is written much as English is, and the output reads
    the concept. In any other world, the output ignores it."""


WORLDS = {
    "noise": Effects(),
    "form": Effects(form=3),
    "instance": Effects(instance=2),
    "wording": Effects(wording=2),
    "spelling": Effects(spelling=6),
    "prose": Effects(form=1, concept=2, only_in_prose=True),
    "weak": Effects(form=1, instance=0.5, concept=0.8),
    "planted": Effects(form=3, instance=0.5, concept=4, as_published=True),
}


def _nuisance(
    effects: Effects, design: Design, shared: np.random.Generator, rng: np.random.Generator
) -> Activations:
    x, form = rng.normal(size=(len(design.form), DEPTH, WIDTH)), design.form
    form_sizes = np.full(DEPTH, float(effects.form))
    if effects.as_published:
        form = np.where(form == design.forms.index("math"), design.forms.index("en"), form)
        form_sizes[DEPTH // 2] *= 0.3
    for codes, sizes in (
        (form, form_sizes),
        (design.item, np.full(DEPTH, effects.instance)),
        (design.concept * len(design.forms) + design.form, np.full(DEPTH, effects.wording)),
    ):
        latent = shared.normal(size=(codes.max() + 1, WIDTH))[codes]
        for layer, size in enumerate(sizes):
            x[:, layer] += size * latent @ stats.random_basis(WIDTH, WIDTH, seed=rng)
    if effects.spelling:
        texts = [row.text for row in design.stimuli]
        spelled = np.concatenate([digit_blind_features(texts), count_features(texts) / 10], axis=2)
        x += effects.spelling * spelled @ rng.normal(size=(spelled.shape[2], WIDTH))
    return x


class World:
    """It stands in for a model and for its questions. A stimulus's only token is its row.

    Two models of one world share its effects, each in directions of its own.
    """

    depth = DEPTH
    path = PathChoice("simulated", 0.0, {})

    def __init__(self, name: str, seed: int, design: Design, model: int = 0) -> None:
        shared, rng = np.random.default_rng([seed, 99]), np.random.default_rng([seed, model])
        effects, self.design = WORLDS[name], design
        self.planted = stats.random_basis(RANK, WIDTH, seed=rng)
        self.activations = _nuisance(effects, design, shared, rng)
        codes = shared.normal(size=(len(design.concepts), RANK)) @ self.planted
        holds = np.isin(design.forms, NATURAL_FORMS)[design.form] | (not effects.only_in_prose)
        self.activations[holds] += effects.concept * codes[design.concept[holds], None]
        self._head = 0.1 * rng.normal(size=(WIDTH, _VOCABULARY))
        # Its columns vote for the concept that is applied to the text's own numbers.
        self._concept_head = 0.1 * rng.normal(size=(WIDTH, len(codes)))
        if effects.as_published:
            self._head += self.planted.T @ rng.normal(size=(RANK, _VOCABULARY)) / 4
            self._concept_head += (codes / np.linalg.norm(codes, axis=1, keepdims=True)).T
        elif effects.concept:
            for head in (self._head, self._concept_head):
                head -= self.planted.T @ self.planted @ head

    @property
    def extraction(self) -> Extraction:
        prompts = {row: [row] for row in range(len(self.activations))}
        return Extraction(self, self.design, prompts, self.activations)  # type: ignore[arg-type]

    def _last_layer(
        self, inputs: Inputs, interventions: Sequence[Intervention]
    ) -> Float[np.ndarray, "intervention text width"]:
        """The later layers pass an edit's change on as it is."""
        clean = self.activations[np.ravel(inputs.ids)]
        last = np.tile(clean[:, -1], (len(interventions), 1, 1))
        for changed, intervention in zip(last, interventions, strict=True):
            if edits := edits_of(intervention):
                changed += change_of(edits, clean[:, edits[0].site.layer])
        return last

    def logits(
        self, inputs: Inputs, interventions: Sequence[Intervention], reduce: Callable
    ) -> Float[np.ndarray, "text ..."]:
        logits = torch.from_numpy(self._last_layer(inputs, interventions) @ self._head)
        return np.stack([reduce(of_text) for of_text in logits.unbind(1)])

    def tokens(self, row: int, answer: str) -> list[int]:
        """The concept that gives this answer in the row's instance, or −1."""
        design = self.design
        rows = (design.instance == design.instance[row]) & (design.form == design.form[row])
        answers = [design.answers[design.stimuli[other]] for other in np.flatnonzero(rows).tolist()]
        return [answers.index(answer) if answer in answers else -1]

    def inputs(self, rows: Sequence[int], answers: Ragged) -> Inputs:
        return Inputs([[row] for row in rows], [[0]] * len(rows), answers)

    def run(self, inputs: Inputs, interventions: Sequence[Intervention]) -> Scores:
        votes = log_softmax(self._last_layer(inputs, interventions) @ self._concept_head, axis=2)
        concepts, likeliest = inputs.expected, votes.argmax(axis=2)
        scores = np.where(concepts >= 0, votes[:, np.arange(len(inputs)), concepts], -np.inf)
        return Scores(likeliest == concepts, scores, likeliest)
