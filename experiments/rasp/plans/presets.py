"""The settings of each preset for each task."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from jax_rasp.decoder.settings import MAX_STEPS, DecoderConfig, DecoderSettings, TrainingConfig
from jax_rasp.tasks.config import DataConfig, from_values, require_at_most, require_numbers
from stats.errors import InputError, require_choice

Values = dict[str, Any]

_STUDY_LIMITS = {
    "probe_tokens": 10_000_000,
    "probe_splits": 100,
    "erase_lengths": 4096,
    "erase_samples": 100_000,
    "interchange_pairs": 1_000_000,
    "interchange_steps": 1_000_000,
    "rank_step": 1024,
}


@dataclass(frozen=True, kw_only=True)
class StudySizes:
    """How much each step of the study measures. docs/reference.md describes each field."""

    probe_tokens: int = 6000
    probe_splits: int = 2
    erase_lengths: int = 12
    erase_samples: int = 32
    interchange_pairs: int = 2048
    interchange_steps: int = 400
    rank_step: int = 2

    def __post_init__(self) -> None:
        require_numbers(self, _STUDY_LIMITS)


FIELDS = {
    field.name: field
    for config in (DecoderConfig, DataConfig, TrainingConfig, StudySizes)
    for field in fields(config)
}
"""Every setting, by the name that `--set` takes."""

OWN_TASK = "own"  # stands for any task file, which then sets its own vocabulary

_RANGES: dict[str, Values] = {
    "copy": {"positions": 128, "vocab_size": 100, "test_length": 120},
    "sort": {"positions": 128, "vocab_size": 100, "test_length": 120},
    "count": {"positions": 256, "vocab_size": 220, "test_length": 210},
    "dedup": {"positions": 128, "vocab_size": 100, "test_length": 120},
    OWN_TASK: {"positions": 128, "vocab_size": 100, "test_length": 60},
}

# Table 2 of Melamed and Huang.
_PAPER_COLUMNS = ("width", "dataset_size", "batch_size", "learning_rate", "final_learning_rate")
_PAPER_ROWS = {
    "copy": (256, 10_000_000, 1024, 1e-4, 1e-6),
    "sort": (768, 10_000_000, 1024, 1e-3, 1e-6),
    "count": (768, 1_000_000, 256, 1e-3, 1e-5),
    "dedup": (768, 5_000_000, 1024, 1e-3, 1e-6),
    OWN_TASK: (768, 5_000_000, 1024, 1e-3, 1e-6),
}

# The paper's model and optimiser, with fewer layers, items and steps. A probe over every item has
# a rank under half the width, so erasing it leaves something to measure.
_STANDARD: Values = {
    "depth": 3,
    "heads": 4,
    "width": 96,
    "vocab_size": 48,
    "positions": 64,
    "test_length": 52,
    "batch_size": 32,
    "learning_rate": 1e-3,
    "probe_splits": 1,
    "interchange_pairs": 1024,
    "interchange_steps": 100,
    "rank_step": 4,
}
_STANDARD_STEPS = {"copy": 3000, "sort": 4500, "count": 4500, "dedup": 9000, OWN_TASK: 4500}

_SMALL: Values = {
    "depth": 2,
    "heads": 4,
    "width": 64,
    "mlp_ratio": 2,
    "batch_size": 32,
    "learning_rate": 3e-3,
    "final_learning_rate": 1e-5,
    "weight_decay": 0.01,
    "clip_norm": 1.0,
    "wrap_offsets": True,
    # Positions start at zero and tokens large, so that the model leans on position only where it
    # must: distances that training never showed are what break longer sequences.
    "token_init": 0.3,
    "position_init": 0.0,
}
_SHARP: Values = {"muon": 0.4, "length_scaling": True}
# Sort and count need no positions, so gaps and decay discourage leaning on them. Fixed random
# tokens stay unlike one another, so that two far apart are never taken for the same.
_QUICK: dict[str, Values] = {
    "copy": {"dataset_size": 108_000, "heads": 2, "position_init": 0.3},
    "sort": {
        "dataset_size": 288_000,
        "weight_decay": 0.1,
        "position_gaps": 0.5,
        "position_decay": 1.0,
    },
    "count": {"dataset_size": 108_000, "heads": 1, "weight_decay": 0.3}
    | {"position_gaps": 0.5, "position_decay": 3.0}
    | {"fixed_tokens": True, "spread_tokens": True, "matching_head": True},
    "dedup": {"dataset_size": 288_000, "depth": 3, "fixed_tokens": True, "stick_breaking": True},
    OWN_TASK: {"dataset_size": 180_000, "depth": 3, "position_init": 0.3},
}
_SMOKE: Values = {
    "width": 16,
    "heads": 2,
    "dataset_size": 1000,
    "test_length": 32,
    "test_samples": 8,
    "probe_tokens": 200,
    "erase_lengths": 3,
    "erase_samples": 4,
    "interchange_pairs": 64,
    "interchange_steps": 5,
}

PRETRAINED_SETTINGS = [
    field.name for config in (DataConfig, StudySizes) for field in fields(config)
]


def pretrained_sizes(task: str, preset: str) -> dict[str, str]:
    """A pretrained model costs a thousand times as much a token, so `quick` gives it fewer."""
    sizes = {"rank_step": 4}
    if preset in ("quick", "standard"):
        sizes |= {"test_samples": 32, "probe_tokens": 2000, "probe_splits": 1}
        sizes |= {"erase_lengths": 3, "erase_samples": 16}
        sizes |= {"interchange_pairs": 128, "interchange_steps": 30}
    if task in _RANGES:  # a task file keeps its own lengths and tokens
        sizes |= {"vocab_size": 102, "train_length": 20, "test_length": 28}
    return {name: str(size) for name, size in sizes.items()}


def _preset_values(task: str, preset: str) -> Values:
    paper = dict(zip(_PAPER_COLUMNS, _PAPER_ROWS[task], strict=True))
    sequences = round(_STANDARD_STEPS[task] * _STANDARD["batch_size"] / (1 - DataConfig.holdout))
    standard = paper | _STANDARD | {"dataset_size": sequences}
    if task == "count":  # it has few sequences of each length, so erasure takes every length
        standard["erase_lengths"] = standard["vocab_size"] - 2
    if task == OWN_TASK:  # a file's lengths must fit under every preset
        del standard["positions"]
    presets = {
        "quick": _SMALL | _SHARP | _QUICK[task],
        "standard": standard,
        "paper": {"depth": 6, "heads": 8, **paper},
        "smoke": _SMALL | _SMOKE,
    }
    require_choice("preset", preset, presets)
    return _RANGES[task] | presets[preset]


def _parse(name: str, kind: Any, text: str) -> Any:
    if kind is str:
        return text.strip().lower()
    if kind is bool:
        require_choice(f"value of {name}", text.lower(), ("true", "false"))
        return text.lower() == "true"
    try:
        number = float(text)
        if kind is float or number.is_integer():
            return kind(number)
    except ValueError:
        pass
    raise InputError(f"{name} takes a {'whole ' if kind is int else ''}number, not {text!r}.")


def make_settings(
    task: str, preset: str, overrides: Mapping[str, str]
) -> tuple[DecoderSettings, StudySizes]:
    """A preset with some values replaced. `steps` sets `dataset_size` to give that many."""
    kinds = {name: field.type for name, field in FIELDS.items()} | {"steps": int}
    values = _preset_values(task, preset)
    for name, text in overrides.items():
        require_choice("setting", name, kinds)
        values[name] = _parse(name, kinds[name], text)
    if "steps" in values:
        if "dataset_size" in overrides or values["steps"] < 1:
            raise InputError("steps must be at least 1, and cannot be set with dataset_size.")
        require_at_most("steps", values["steps"], MAX_STEPS)
        batch_size = from_values(TrainingConfig, values).batch_size
        holdout = from_values(DataConfig, values).holdout
        values["dataset_size"] = round(values["steps"] * batch_size / (1 - holdout))
    return DecoderSettings.of(values), from_values(StudySizes, values)
