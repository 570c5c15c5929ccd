"""Activations with a known truth, put through every controlled analysis and verdict.

`python -m tests.experiments.simulation SEEDS` prints how often each claim is called supported.
"""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import stats
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.effects import Recording
from experiments.fars.causal.patch import patch_pair, replace_whole
from experiments.fars.causal.summary import effect_evidence
from experiments.fars.claims import judge
from experiments.fars.design import Design
from experiments.fars.geometry import alignment, analysis, controlled_subspaces, full_space
from experiments.fars.settings import Settings
from experiments.method.checks import Measure
from llm_bridge.forward.paths import PathChoice
from llm_bridge.triform import build_triform

DEPTH, WIDTH, RANK = 3, 48, 4
FULL_DESIGN = Design.of(build_triform())
SETTINGS = Settings(permutations=199, resamples=400, refits=0, left_out=(9,), splits=3)

# The size of each effect. "wording" is what one template a concept and form would leave behind.
WORLDS = {
    "noise": {},
    "form": {"form": 3},
    "instance": {"instance": 2},
    "wording": {"wording": 2},
    "planted": {"form": 3, "instance": 0.5, "concept": 4},
}


class World:
    """Two models of one world share its effects, each in directions of its own."""

    def __init__(self, name, seed, model=0, design=FULL_DESIGN):
        shared, own = np.random.default_rng([seed, 99]), np.random.default_rng([seed, model])
        sizes, self.design = WORLDS[name], design
        self.planted = stats.random_basis(RANK, WIDTH, seed=own)
        x = own.normal(size=(len(design.form), DEPTH, WIDTH))
        labels = {
            "form": design.form,
            "instance": design.item,
            "wording": design.concept * 6 + design.form,
        }
        for effect, codes in labels.items():
            latent = shared.normal(size=(codes.max() + 1, WIDTH))[codes]
            for layer in range(DEPTH):
                # A planted world is as the paper describes: least form-bound in the middle.
                faded = name == "planted" and effect == "form" and layer == 1
                size = sizes.get(effect, 0) * (0.05 if faded else 1)
                x[:, layer] += size * latent @ stats.random_basis(WIDTH, WIDTH, seed=own)
        concept = sizes.get("concept", 0) * shared.normal(size=(len(design.concepts), RANK))
        weight = np.where(design.form == design.forms.index("code"), 0.3, 1)
        x += (weight[:, None] * concept[design.concept] @ self.planted)[:, None]
        self.activations = x
        self.head = 0.1 * own.normal(size=(WIDTH, 60))
        if name == "planted":
            self.head += self.planted.T @ own.normal(size=(RANK, 60)) / 4

        # A stimulus's only token is its row.
        prompts = {row: [row] for row in range(len(x))}
        self.recording = Recording(self, design, prompts, x)
        self.path = PathChoice("simulated", 0.0, {})

    def logits(self, inputs, edits):
        """A model whose later layers pass an edit on unchanged to a linear head."""
        for text, (row,) in enumerate(inputs.ids):
            clean = self.activations[row]
            changes = [
                0 * clean[0] if edit.toward is None else edit.toward[text] - clean[edit.site.layer]
                for edit in edits
            ]
            yield text, torch.from_numpy((clean[-1] + np.stack(changes)) @ self.head)[:, None]


def _side(world, choices, settings):
    views = controlled_subspaces.fars_views(world.activations, world.design, choices, settings.k)
    return alignment.Side(world.activations[:, 1], {"trained": dict(views)})


def verdicts(name, seed):
    settings, world = replace(SETTINGS, seed=seed), World(name, seed)
    x, design = world.activations, world.design
    found = analysis.controlled_evidence({"trained": x}, design, settings, lambda: None)
    found.add(full_space.agnostic_neurons(x, design, "trained"))

    def run(intervene, *labels):
        return pd.concat(intervene(world.recording, own, [0], settings)[0] for own in labels)

    tables = {
        "patching": run(patch_pair, "en-math"),
        "patching_shared_ending": run(replace_whole, "en-math", "en-code"),
        "ablation": run(ablate_form, "math"),
    }
    found.evidence |= effect_evidence(tables)

    # The second model reads the layers that the first one chose.
    choices = controlled_subspaces.hidden_form_choices(found.tables["choices"], design, "trained")
    sides = [_side(own, choices, settings) for own in (world, World(name, seed, model=1))]
    found.add(alignment.align(*sides, design, settings))

    # Baselines exactly at chance: the hardest case, as they then stop no false claim.
    for key, measure in list(found.evidence.items()):
        if key.startswith("trained/"):
            for rival in ("untrained", "ngram"):
                at_chance = Measure(np.full_like(measure.values, measure.null))
                found.evidence[key.replace("trained", rival)] = at_chance
    return judge(found.evidence, "simulated", settings).tables["claims"].set_index("claim")


def supported_counts(name, seeds):
    return sum(verdicts(name, seed)["verdict"] == "supported" for seed in range(seeds))


if __name__ == "__main__":
    print(pd.DataFrame({name: supported_counts(name, int(sys.argv[1])) for name in WORLDS}))
