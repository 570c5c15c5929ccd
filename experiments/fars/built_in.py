"""The sets of stimuli that `--stimuli` takes by name."""

from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike

from experiments.fars.design import Design
from llm_bridge.matched import build_matched
from llm_bridge.stimuli.table import TableSource
from llm_bridge.triform import build_triform


@dataclass(frozen=True)
class BuiltIn:
    title: str
    instances: int
    """Of each concept, by default."""
    build: Callable[[int, int], Design]
    """Takes the number of instances and the seed."""


def _triform(instances: int, seed: int) -> Design:
    return Design.of(build_triform(instances, seed))


def _matched(instances: int, seed: int) -> Design:
    answers = build_matched(instances, seed)
    return Design.of(list(answers), answers)


TRIFORM = BuiltIn("TriForm", 3, _triform)
MATCHED = BuiltIn("matched", 6, _matched)


def built_in_set(stimuli: TableSource | None) -> BuiltIn | None:
    """None for a table."""
    if stimuli is None:
        return TRIFORM
    if not isinstance(stimuli, str | PathLike):
        return None
    return {"triform": TRIFORM, "matched": MATCHED}.get(str(stimuli).casefold())
