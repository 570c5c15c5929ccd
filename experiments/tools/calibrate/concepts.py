"""Every FARS claim in each simulated world. The baselines are the real ones: the test of spelling,
and untrained transformers that read the texts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import pandas as pd
from transformers import LlamaConfig

from experiments.fars.built_in import MATCHED, TRIFORM, BuiltIn
from experiments.fars.causal.ablate import ablate_form
from experiments.fars.causal.answer_patch import patch_answers
from experiments.fars.causal.answer_summary import answer_evidence
from experiments.fars.causal.patch import patch_pair, replace_whole
from experiments.fars.causal.summary import effect_evidence
from experiments.fars.claims import CLAIMS
from experiments.fars.design import Activations, Design
from experiments.fars.geometry import alignment, analysis, controlled_subspaces
from experiments.fars.geometry.features import Features
from experiments.fars.geometry.spelling import spelling_scores
from experiments.fars.settings import Settings
from experiments.fars.verdicts import judge_claims
from experiments.method.checks import Evidence
from experiments.method.verdicts import CONFOUNDED, NOT_TESTED, SUPPORTED
from experiments.tools.calibrate.trial import Trial
from experiments.tools.calibrate.world import DEPTH, WIDTH, WORLDS, World
from llm_bridge.last_token import read_last_tokens
from llm_bridge.loading.models import build_untrained
from llm_bridge.model import HookedModel

SETTINGS = Settings(permutations=199, resamples=400, refits=0, left_out=(9,), splits=3)

_CASES = [*((MATCHED, name) for name in WORLDS), (TRIFORM, "spelling"), (TRIFORM, "planted")]
_CAUSAL = {claim.name for claim in CLAIMS if claim.is_causal}


def _truth(world: str, claim: str) -> bool | None:
    effects = WORLDS[world]
    if effects.as_published or not effects.concept:
        return effects.as_published
    # The concept is as strong in every layer, and the output ignores it.
    known = dict.fromkeys([*_CAUSAL, "middle_peak"], False)
    return (known | {"fars_shared": True, "fars_rsa": not effects.only_in_prose}).get(claim)


def _untrained(design: Design, seed: int) -> Activations:
    """A small Llama with random weights, whose tokens are bytes."""
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=WIDTH,
        intermediate_size=WIDTH,
        num_hidden_layers=DEPTH,
        num_attention_heads=4,
    )
    model = HookedModel(build_untrained(config, seed=seed, device="cpu", dtype="float32"))
    return read_last_tokens(model, [list(row.text.encode()) for row in design.stimuli])


def _aligned(
    models: Sequence[Activations], choices: pd.DataFrame, design: Design, settings: Settings
) -> Evidence:
    """The second model reads the layers that the first one chose."""
    features = choices["features"].iloc[0]
    chosen, sides = controlled_subspaces.read_choices(choices, design, features), []
    for x in models:
        views = controlled_subspaces.fars_views(x, design, chosen, settings.k)
        sides.append(alignment.Side(x[:, 1].astype(float), {features: dict(views)}))
    return alignment.align(sides[0], sides[1], design, settings).evidence


@lru_cache(maxsize=2)
def _baselines(stimuli: BuiltIn, seed: int) -> tuple[Design, Evidence]:
    design, settings = stimuli.build(stimuli.instances, seed), replace(SETTINGS, seed=seed)
    models = [_untrained(design, 2 * seed + model) for model in range(2)]
    control = {"untrained": Features.of(models[0])}
    found = analysis.controlled_evidence(control, design, settings)
    return design, found.evidence | _aligned(models, found.tables["choices"], design, settings)


def _interventions(world: World, settings: Settings) -> Evidence:
    extraction = world.extraction
    ended = [replace_whole(extraction, pair, [0], settings)[0] for pair in ("en-math", "en-code")]
    tables = {
        "patching": patch_pair(extraction, "en-fr", [0], settings)[0],
        "patching_shared_ending": pd.concat(ended),
        "ablation": ablate_form(extraction, "math", [0], settings)[0],
    }
    evidence = effect_evidence(tables)
    if world.design.answers:
        stand_in: Any = world
        patched = patch_answers(stand_in, stand_in, world.activations, "en-fr", [1], settings)
        evidence |= answer_evidence(patched)
    return evidence


def verdicts(stimuli: BuiltIn, name: str, seed: int, beside: str | None = None) -> pd.Series:
    """By claim. The second model is of the same world, or of the one named `beside`."""
    design, baselines = _baselines(stimuli, seed)
    settings, world = replace(SETTINGS, seed=seed), World(name, seed, design)
    models = [world.activations, World(beside or name, seed, design, model=1).activations]
    trained = {"trained": Features.of(models[0])}
    found = analysis.controlled_evidence(trained, design, settings)
    evidence = baselines | found.evidence | _interventions(world, settings)
    evidence |= _aligned(models, found.tables["choices"], design, settings)
    judged = judge_claims(evidence, name, settings, spelling=spelling_scores(design))
    return judged.tables["claims"].set_index("claim")["verdict"]


def _trial(case: str, claim: str, truth: bool | None, verdict: str) -> Trial:
    """Where spelling alone passes, the stimuli put no claim to the test."""
    tested = verdict not in (CONFOUNDED, NOT_TESTED)
    return Trial(case, claim, truth, verdict, verdict == SUPPORTED, tested)


def trials(seed: int) -> Iterator[Trial]:
    for stimuli, name in _CASES:
        for claim, verdict in verdicts(stimuli, name, seed).items():
            yield _trial(f"{name} ({stimuli.title})", claim, _truth(name, claim), verdict)
    verdict = verdicts(MATCHED, "planted", seed, beside="wording")["cca"]
    yield _trial("planted beside wording", "cca", False, verdict)
