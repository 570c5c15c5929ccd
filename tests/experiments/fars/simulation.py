"""The simulated worlds of `calibrate`, by default on TriForm."""

from experiments.fars.built_in import TRIFORM
from experiments.tools.calibrate import world
from experiments.tools.calibrate.concepts import SETTINGS

__all__ = ["FULL_DESIGN", "SETTINGS", "World"]

FULL_DESIGN = TRIFORM.build(3, 0)


class World(world.World):
    def __init__(self, name, seed, design=FULL_DESIGN):
        super().__init__(name, seed, design)
