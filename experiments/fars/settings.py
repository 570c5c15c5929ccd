"""The settings of the language-model studies, and their presets."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from experiments.fars.design import Design
from experiments.fars.published import MODELS
from experiments.pages.console import note
from llm_bridge.stimuli.reader import read_stimulus_file
from llm_bridge.triform import build_triform
from stats.errors import InputError, require_choice

PAPER_PAIRS = ("en-math", "en-zh", "en-code", "code-math")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults of the analysis are those of the paper's Table 14."""

    models: tuple[str, ...] = ("openai-community/gpt2",)
    pairs: tuple[str, ...] = PAPER_PAIRS
    instances: int = 3
    seed: int = 0
    protocol: str = "controlled"
    device: str = "auto"
    dtype: str = "auto"
    gpu_dtype: str = "auto"
    """What `dtype="auto"` means on a GPU."""
    k: int = 10
    alpha: float = 0.1
    permutations: int = 1000
    refits: int = 20
    """Shuffles of the labels under which a subspace is fitted and scored again."""
    resamples: int = 5000
    left_out: tuple[int, ...] = (3, 6, 9)
    splits: int = 10
    layers: str | None = None
    patch_layers: int = 8
    random_draws: int = 10
    stimuli: Path | None = None
    """A table to use in place of TriForm."""
    bos: str = "tokenizer"
    chat_template: bool = False
    suffix: str = ""
    device_map: str | None = None

    @property
    def controlled(self) -> bool:
        return self.protocol == "controlled"

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}


_PRESETS = {
    "quick": Settings(),
    "paper": Settings(models=tuple(MODELS), gpu_dtype="float16"),
    "smoke": Settings(
        permutations=100, refits=2, resamples=200, splits=2, patch_layers=2, random_draws=2
    ),
}


def make_settings(preset: str = "quick", revision: str | None = None, **given: Any) -> Settings:
    """A preset, with each option that was given in place of its own."""
    require_choice("preset", preset, _PRESETS)
    changes = {name: value for name, value in given.items() if value not in (None, ())}
    if "stimuli" in changes and "instances" in changes:
        raise InputError("--instances sizes TriForm, so it cannot go with --stimuli.")
    settings = replace(_PRESETS[preset], **changes)
    if revision and (len(settings.models) > 1 or "@" in settings.models[0]):
        raise InputError("--revision is for one model. Otherwise, write each as NAME@REVISION.")
    return replace(settings, models=(f"{settings.models[0]}@{revision}",)) if revision else settings


def load_design(settings: Settings) -> Design:
    if not settings.stimuli:
        return Design.of(build_triform(settings.instances, settings.seed))
    file = read_stimulus_file(settings.stimuli)
    if empty := file.without_text:
        note(f"Leaving out {len(empty)} rows without a text, the first of them row {empty[0]}")
    return Design.of(file.stimuli)
