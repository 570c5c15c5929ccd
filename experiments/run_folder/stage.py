"""A step of a study, and what decides whether its record in a manifest is of the same work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from experiments.run_folder.manifest import Record


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Its result is fixed by its settings, seed, inputs and the stages that it needs."""

    name: str
    title: str = ""
    """In a user's words, to follow "Running" or "Reusing". By default, the name."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 0
    inputs: Mapping[str, str] = field(default_factory=dict)
    witness: str = ""
    """A hash of values that the inputs should fix, but that code outside ours may change. Unlike
    an input, it counts only against a record that has one."""
    needs: Sequence[str] = ()
    device: str = "cpu"
    tables: Sequence[str] = ()
    """The names of those that it writes. It may leave out any that its design cannot support."""
    arrays: str | None = None
    """The file of its arrays."""
    outputs: Sequence[str] = ()
    """Any other files."""

    @property
    def files(self) -> list[str]:
        tables = [f"tables/{name}.csv" for name in self.tables]
        return [*self.outputs, *filter(None, [self.arrays]), *tables]


def difference(record: Record, wanted: Record) -> str | None:
    """Why a record is not of the `wanted` stage, or None if it is. The keys are not compared: a
    key only names one result, so it outlasts a migration of what it was made from."""
    names = ["seed"] if record["seed"] != wanted["seed"] else []
    for group in ("settings", "inputs", "needs"):
        old, new = record[group], wanted[group]
        names += [name for name in old | new if old.get(name, ...) != new.get(name, ...)]
    if names:
        return f"it had other settings ({', '.join(dict.fromkeys(names))})"
    if record["revision"] != wanted["revision"]:
        return "it had an earlier revision of the method"
    if record["witness"] not in ("", wanted["witness"]):
        return "the same code gave other values then"
    return None


def with_dependants(names: set[str], stages: Mapping[str, Record]) -> set[str]:
    """Some stages, and every stage that needs one of them, directly or through others."""
    more = {name for name, record in stages.items() if not names.isdisjoint(record["needs"])}
    return names if more <= names else with_dependants(names | more, stages)
