"""Everything that decides how a decoder is built, trained and scored."""

import math
from dataclasses import dataclass, fields

from stats.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """docs/rasp.md describes each field."""

    depth: int
    heads: int
    width: int
    positions: int
    vocab_size: int
    dataset_size: int
    batch_size: int
    learning_rate: float
    final_learning_rate: float
    test_length: int
    weight_decay: float = 0.1
    warmup: float = 0.05
    clip_norm: float = 0.0
    holdout: float = 0.1
    train_length: int = 30
    mlp_ratio: int = 4
    token_init: float = 0.02
    position_init: float = 0.02
    wrap_offsets: bool = False
    test_samples: int = 128
    checkpoint_every: int = 1000
    seed: int = 0
    muon: float = 0.0
    position_decay: float = 0.0
    position_gaps: float = 0.0
    fixed_tokens: bool = False
    spread_tokens: bool = False
    matching_head: bool = False
    length_scaling: bool = False
    stick_breaking: bool = False
    full_precision: bool = False
    probe_tokens: int = 6000
    probe_splits: int = 2
    erase_lengths: int = 12
    erase_samples: int = 32
    interchange_pairs: int = 2048
    interchange_steps: int = 400

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            least = 1 if field.type is int and field.name != "seed" else 0
            if not least <= value < math.inf:
                raise InputError(f"{field.name} must be a number of at least {least}, not {value}.")
        rules = {
            f"width ({self.width}) must be a multiple of heads ({self.heads})": (
                self.width % self.heads == 0
            ),
            "holdout must lie between 0 and 1": 0 < self.holdout < 1,
            "position_gaps is a share of sequences, so at most 1": self.position_gaps <= 1,
            "warmup must be below 1": self.warmup < 1,
            "learning_rate must be above 0": self.learning_rate > 0,
            "vocab_size must be at least 4, of which BOS and EOS take two": self.vocab_size >= 4,
            f"positions ({self.positions}) must cover train_length and test_length": (
                self.positions >= max(self.train_length, self.test_length)
            ),
            "dataset_size, less the holdout, must fill at least one batch": self.steps >= 1,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InputError(f"{rule}.")

    @property
    def items(self) -> int:
        """The vocabulary without BOS and EOS."""
        return self.vocab_size - 2

    @property
    def steps(self) -> int:
        """One pass over the training part of the dataset."""
        return round(self.dataset_size * (1 - self.holdout)) // self.batch_size
