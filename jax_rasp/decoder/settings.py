"""How a decoder is built, and how it is trained. docs/reference.md describes each field."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from jax_rasp.tasks.config import (
    MAX_VOCABULARY,
    DataConfig,
    from_values,
    require_at_most,
    require_numbers,
)
from stats.errors import InputError, require_choice

POSITION_ENCODINGS = ("learned", "none", "rope", "alibi")
MAX_STEPS = 10_000_000
_MAX_KEPT = 100
_MAX_WEIGHTS = 1_000_000_000
_DECODER_LIMITS = {
    "depth": 128,
    "width": 8192,
    "mlp_ratio": 64,
    "positions": 65_536,
    "vocab_size": MAX_VOCABULARY,
}
_TRAINING_LIMITS = {"batch_size": 65_536}


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    depth: int
    heads: int
    width: int
    positions: int
    vocab_size: int
    mlp_ratio: int = 4
    position_encoding: str = "learned"
    token_init: float = 0.02
    position_init: float = 0.02
    spread_tokens: bool = False
    matching_head: bool = False
    length_scaling: bool = False
    stick_breaking: bool = False

    def __post_init__(self) -> None:
        require_numbers(self, _DECODER_LIMITS)
        if self.width % self.heads:
            raise InputError(f"width ({self.width}) must be a multiple of heads ({self.heads}).")
        require_choice("position_encoding", self.position_encoding, POSITION_ENCODINGS)
        if self.position_encoding == "rope" and self.width % (2 * self.heads):
            raise InputError(
                f"rope turns pairs of coordinates, so width ({self.width}) must be a multiple of "
                f"twice the heads ({self.heads})."
            )
        blocks = self.depth * (4 + 2 * self.mlp_ratio) * self.width**2
        weights = blocks + (2 * self.vocab_size + self.positions) * self.width
        if weights > _MAX_WEIGHTS:
            raise InputError(
                f"This decoder would have {weights:,} weights, and the limit is {_MAX_WEIGHTS:,}. "
                "Lower width or depth."
            )


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    dataset_size: int
    batch_size: int
    learning_rate: float
    final_learning_rate: float
    weight_decay: float = 0.1
    warmup: float = 0.05
    clip_norm: float = 0.0
    muon: float = 0.0
    position_decay: float = 0.0
    position_gaps: float = 0.0
    wrap_offsets: bool = False
    fixed_tokens: bool = False
    full_precision: bool = False
    checkpoint_every: int = 1000
    keep_every: int = 0

    def __post_init__(self) -> None:
        require_numbers(self, _TRAINING_LIMITS)
        if self.position_gaps > 1:
            raise InputError("position_gaps is a share of sequences, so at most 1.")
        if self.warmup >= 1:
            raise InputError("warmup must be below 1.")
        if self.learning_rate == 0:
            raise InputError("learning_rate must be above 0.")


@dataclass(frozen=True)
class DecoderSettings:
    """All that one training run needs."""

    decoder: DecoderConfig
    data: DataConfig
    training: TrainingConfig

    def __post_init__(self) -> None:
        if self.decoder.positions < self.data.longest:
            raise InputError(
                f"positions ({self.decoder.positions}) must cover train_length and test_length."
            )
        if self.steps < 1:
            raise InputError("dataset_size, less the holdout, must fill at least one batch.")
        require_at_most("The number of steps that dataset_size gives", self.steps, MAX_STEPS)
        if self.training.keep_every and self.steps > _MAX_KEPT * self.training.keep_every:
            raise InputError(
                f"At most {_MAX_KEPT} checkpoints are kept. For {self.steps:,} steps, keep_every "
                f"must be at least {-(-self.steps // _MAX_KEPT):,}."
            )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "DecoderSettings":
        """From settings by name, as presets, `--set` and manifests have them."""
        return cls(
            from_values(DecoderConfig, values),
            from_values(DataConfig, values),
            from_values(TrainingConfig, values),
        )

    @property
    def values(self) -> dict[str, Any]:
        return asdict(self.decoder) | asdict(self.data) | asdict(self.training)

    @property
    def seed(self) -> int:
        """Of the first weights as well as the data."""
        return self.data.seed

    @property
    def steps(self) -> int:
        """One pass over the training part of the dataset."""
        sequences = round(self.training.dataset_size * (1 - self.data.holdout))
        return sequences // self.training.batch_size

    @property
    def kept_steps(self) -> list[int]:
        """Those whose checkpoint outlasts the training. The last step is always one."""
        period = self.training.keep_every or self.steps
        return [*range(period, self.steps, period), self.steps]
