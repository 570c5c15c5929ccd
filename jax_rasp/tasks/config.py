"""Which sequences of a task exist, and which of them are held out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, TypeVar

from stats.errors import InputError, require_seed

Config = TypeVar("Config")

MAX_VOCABULARY = 100_000
_LIMITS = {
    "vocab_size": MAX_VOCABULARY,
    "train_length": 4096,
    "test_length": 4096,
    "test_samples": 100_000,
}
_MAX_HOLDOUT = 0.99  # training draws 1 / (1 − holdout) sequences for each that it keeps


def from_values(kind: type[Config], values: Mapping[str, Any]) -> Config:
    """A dataclass of those of the `values` that it has a field for."""
    names = [field.name for field in fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: values[name] for name in names if name in values})


def require_at_most(name: str, value: float, limit: float) -> None:
    if value > limit:
        raise InputError(f"{name} can be at most {limit:,}, not {value:,.10g}. Lower it.")


def require_numbers(config: Any, limits: Mapping[str, float]) -> None:
    """In a dataclass, a count is at least 1 unless its default is 0, any other number is at least
    0, and none is above its limit."""
    for field in fields(config):
        if field.type is str:
            continue
        value = getattr(config, field.name)
        least = 1 if field.type is int and field.default != 0 else 0
        if not least <= value < math.inf:
            raise InputError(f"{field.name} must be a number of at least {least}, not {value}.")
        require_at_most(field.name, value, limits.get(field.name, math.inf))


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """docs/reference.md describes each field."""

    vocab_size: int
    test_length: int
    train_length: int = 30
    holdout: float = 0.1
    test_samples: int = 128
    seed: int = 0

    def __post_init__(self) -> None:
        require_numbers(self, _LIMITS)
        require_seed(self.seed)
        if not 0 < self.holdout <= _MAX_HOLDOUT:
            raise InputError(f"holdout must lie between 0 and {_MAX_HOLDOUT}.")
        if self.vocab_size < 4:
            raise InputError("vocab_size must be at least 4, of which BOS and EOS take two.")

    @property
    def items(self) -> int:
        """The vocabulary without BOS and EOS."""
        return self.vocab_size - 2

    @property
    def longest(self) -> int:
        return max(self.train_length, self.test_length)
