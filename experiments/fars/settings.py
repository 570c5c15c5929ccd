"""The sizes of the FARS study's analyses and controls, and their presets."""

from dataclasses import dataclass, replace
from typing import Any

from stats.errors import require_choice, require_seed

PROTOCOLS = ("controlled", "paper")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The defaults are those of the paper's Table 14."""

    seed: int = 0
    protocol: str = "controlled"
    k: int = 10
    alpha: float = 0.1
    permutations: int = 1000
    refits: int = 20
    """Shuffles of the labels under which a subspace is fitted and scored again."""
    resamples: int = 5000
    left_out: tuple[int, ...] = (3, 6, 9)
    splits: int = 10
    patch_layers: int = 8
    random_draws: int = 10

    @property
    def controlled(self) -> bool:
        return self.protocol == "controlled"

    def pick(self, *names: str) -> dict[str, Any]:
        """Some settings by name, as a stage records them."""
        return {name: getattr(self, name) for name in names}


_PRESETS = {
    "quick": Settings(),
    "paper": Settings(),
    "smoke": Settings(
        permutations=100, refits=2, resamples=200, splits=2, patch_layers=2, random_draws=2
    ),
}


def make_settings(preset: str = "quick", protocol: str = "controlled", seed: int = 0) -> Settings:
    require_choice("preset", preset, _PRESETS)
    require_choice("protocol", protocol, PROTOCOLS)
    return replace(_PRESETS[preset], protocol=protocol, seed=require_seed(seed))
