"""Activations with a known truth, put through every controlled analysis and verdict.

The baselines are the real ones: the test of spelling, and untrained transformers that read the
texts. `python -m tests.experiments.simulation SEEDS [FIRST]` prints how often each claim is
supported.
"""

import sys
from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import pandas as pd
import torch
from scipy.special import log_softmax

import llm_bridge
import stats
from experiments.fars.built_in import MATCHED, TRIFORM
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.answer_patch import patch_answers
from experiments.fars.causal.answer_summary import answer_evidence
from experiments.fars.causal.effects import Recording
from experiments.fars.causal.patch import patch_pair, replace_whole
from experiments.fars.causal.summary import effect_evidence
from experiments.fars.geometry import alignment, analysis, controlled_subspaces
from experiments.fars.geometry.spelling import spelling_scores
from experiments.fars.settings import Settings
from experiments.fars.verdicts import judge
from llm_bridge.forward.paths import PathChoice
from llm_bridge.stimuli.spelling import count_features, digit_blind_features
from llm_bridge.triform.problem import NATURAL_FORMS
from stats.inputs import Inputs, Scores
from tests.tiny_models import tiny_model, tiny_tokenizer

DEPTH, WIDTH, RANK = 3, 48, 4
FULL_DESIGN = TRIFORM.build(3, 0)
SETTINGS = Settings(permutations=199, resamples=400, refits=0, left_out=(9,), splits=3)

# The size of each effect. "wording" is what one template a concept and form would leave behind.
# Only the planted world's output reads the concept.
WORLDS = {
    "noise": {},
    "form": {"form": 3},
    "instance": {"instance": 2},
    "wording": {"wording": 2},
    "spelling": {"spelling": 6},
    "prose": {"form": 1, "concept": 2},
    "weak": {"form": 1, "instance": 0.5, "concept": 0.8},
    "planted": {"form": 3, "instance": 0.5, "concept": 4},
}
CASES = [(MATCHED, name) for name in WORLDS] + [(TRIFORM, "spelling"), (TRIFORM, "planted")]


@lru_cache(maxsize=2)
def _spelled(texts):
    return np.hstack([digit_blind_features(texts)[:, 0], count_features(texts)[:, 0] / 10])


class World:
    """Two models of one world share its effects, each in directions of its own."""

    depth = DEPTH

    def __init__(self, name, seed, model=0, design=FULL_DESIGN):
        shared, rng = np.random.default_rng([seed, 99]), np.random.default_rng([seed, model])
        sizes, self.design = WORLDS[name], design
        self.planted = stats.random_basis(RANK, WIDTH, seed=rng)
        x = rng.normal(size=(len(design.form), DEPTH, WIDTH))
        labels = {
            "form": design.form,
            "instance": design.item,
            "wording": design.concept * 6 + design.form,
        }
        if name == "planted":  # maths is written much as English is
            is_maths = design.form == design.forms.index("math")
            labels["form"] = np.where(is_maths, design.forms.index("en"), design.form)
        for effect, codes in labels.items():
            latent = shared.normal(size=(codes.max() + 1, WIDTH))[codes]
            for layer in range(DEPTH):
                # A planted world is as the paper describes: least form-bound in the middle.
                faded = name == "planted" and effect == "form" and layer == 1
                size = sizes.get(effect, 0) * (0.3 if faded else 1)
                x[:, layer] += size * latent @ stats.random_basis(WIDTH, WIDTH, seed=rng)
        codes = shared.normal(size=(len(design.concepts), RANK)) @ self.planted
        is_prose = np.isin(design.forms, NATURAL_FORMS)[design.form]
        weight = is_prose if name == "prose" else np.ones(len(x))
        x += sizes.get("concept", 0) * (weight[:, None] * codes[design.concept])[:, None]
        self.head = 0.1 * rng.normal(size=(WIDTH, 60))
        # Its columns vote for the concept that is applied to the text's own numbers.
        self.concept_head = 0.1 * rng.normal(size=(WIDTH, len(codes)))
        if name == "planted":
            self.head += self.planted.T @ rng.normal(size=(RANK, 60)) / 4
            self.concept_head += (codes / np.linalg.norm(codes, axis=1, keepdims=True)).T
        if name in ("prose", "weak"):
            for head in (self.head, self.concept_head):
                head -= self.planted.T @ self.planted @ head
        if "spelling" in sizes:
            spelled = _spelled(tuple(row.text for row in design.stimuli))
            x += sizes["spelling"] * (spelled @ rng.normal(size=(spelled.shape[1], WIDTH)))[:, None]
        self.activations = x

        # A stimulus's only token is its row.
        prompts = {row: [row] for row in range(len(x))}
        self.recording = Recording(self, design, prompts, x)
        self.path = PathChoice("simulated", 0.0, {})

    def _last_layers(self, text, row, edits):
        """Later layers pass an edit on unchanged."""
        clean = self.activations[row]
        changes = [
            0 * clean[0] if edit.toward is None else edit.toward[text] - clean[edit.site.layer]
            for edit in edits
        ]
        return clean[-1] + np.stack(changes)

    def logits(self, inputs, edits):
        for text, (row,) in enumerate(inputs.ids):
            yield text, torch.from_numpy(self._last_layers(text, row, edits) @ self.head)[:, None]

    def tokens(self, row, answer):
        """The concept that gives this answer in the row's instance, or -1."""
        design = self.design
        rows = (design.instance == design.instance[row]) & (design.form == design.form[row])
        answers = [design.answers[design.stimuli[other]] for other in np.flatnonzero(rows)]
        return [answers.index(answer) if answer in answers else -1]

    def inputs(self, rows, answers):
        return Inputs([[row] for row in rows], [[0]] * len(rows), answers)

    def run(self, inputs, edits):
        scores = np.full((len(edits), len(inputs)), -np.inf)
        for text, ((row,), (concept,)) in enumerate(zip(inputs.ids, inputs.answers, strict=True)):
            if concept >= 0:
                votes = self._last_layers(text, row, edits) @ self.concept_head
                scores[:, text] = log_softmax(votes, axis=1)[:, concept]
        return Scores(scores > np.log(0.5), scores)


def _aligned(models, choices, design, settings, features):
    """The second model reads the layers that the first one chose."""
    choices = controlled_subspaces.read_choices(choices, design, features)
    sides = []
    for x in models:
        views = controlled_subspaces.fars_views(x, design, choices, settings.k)
        sides.append(alignment.Side(x[:, 1].astype(float), {features: dict(views)}))
    return alignment.align(*sides, design, settings).evidence


_tokenizer = cache(tiny_tokenizer)


@lru_cache(maxsize=4)
def _baselines(stimuli, seed):
    design, settings = stimuli.build(stimuli.instances, seed), replace(SETTINGS, seed=seed)
    texts = [row.text for row in design.stimuli]
    models = [
        llm_bridge.extract(tiny_model("llama", 2 * seed + model), _tokenizer(), texts)
        for model in range(2)
    ]
    found = analysis.beside_baselines({"untrained": models[0]}, design, settings, lambda: None)
    aligned = _aligned(models, found.tables["choices"], design, settings, "untrained")
    return design, found.evidence | aligned, spelling_scores(design)


def verdicts(stimuli, name, seed):
    design, baselines, spelling = _baselines(stimuli, seed)
    settings, world = replace(SETTINGS, seed=seed), World(name, seed, design=design)
    x = world.activations
    found = analysis.controlled_evidence({"trained": x}, design, settings, lambda: None)

    def run(intervene, *labels):
        return pd.concat(intervene(world.recording, label, [0], settings)[0] for label in labels)

    tables = {
        "patching": run(patch_pair, "en-math"),
        "patching_shared_ending": run(replace_whole, "en-math", "en-code"),
        "ablation": run(ablate_form, "math"),
    }
    evidence = baselines | found.evidence | effect_evidence(tables)
    if design.answers:
        evidence |= answer_evidence(patch_answers(world, world, x, "en-fr", [1], settings))
    models = [x, World(name, seed, model=1, design=design).activations]
    evidence |= _aligned(models, found.tables["choices"], design, settings, "trained")
    claims = judge(evidence, "simulated", settings, spelling=spelling).tables["claims"]
    return claims.set_index("claim")["verdict"]


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    found = pd.concat(
        {
            (stimuli.title, name, seed): verdicts(stimuli, name, seed)
            for seed in range(first, first + count)
            for stimuli, name in CASES
        }
    )
    for verdict in ("supported", "not supported", "confounded"):
        counts = (found == verdict).groupby(level=[0, 1, 3], sort=False).sum()
        print(
            f"{verdict}, of {count} seeds", counts.unstack([0, 1], sort=False).to_string(), sep="\n"
        )
