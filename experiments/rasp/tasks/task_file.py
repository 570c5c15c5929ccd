"""Read a task from a user's Python file. docs/own-task.md describes the file."""

import ast
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from experiments.rasp.tasks.token_names import TokenNames
from experiments.run_folder.files import digest
from experiments.user_code.guard import guarding
from experiments.user_code.python_file import CALL_SECONDS, run_file
from jax_rasp.language.program import BOS, EOS, NULL, Program
from jax_rasp.tasks.custom import MAX_ITEMS, MAX_SIZE, Recipe
from stats.errors import InputError

_FUNCTIONS = {"sample": "rng, size", "answer": "inputs"}


@dataclass(frozen=True)
class TaskFile:
    """What a task file defines, and the hashes that tell when it has changed."""

    recipe: Recipe
    settings: dict[str, str]
    source_hash: str
    data_hash: str
    """Leaves the program out, so that naming another intermediate does not retrain the model."""
    names: TokenNames
    programs: Mapping[str, Program]
    """By name. The task's own comes first. Without `PROGRAMS`, it has the file's name."""
    program_sources: Mapping[str, str]


def _guarded(path: Path, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        doing = f"in sample at size {arguments[1]}" if name == "sample" else f"in {name}"
        with guarding(path, doing, CALL_SECONDS):
            if (result := function(*arguments)) is None:
                raise InputError("it returned nothing.")
            return result

    return call


def _count_items(tokens: Any) -> int:
    if not isinstance(tokens, Mapping) or not tokens:
        raise InputError('TOKENS must map names to ids, such as {"digit": range(10), "plus": 10}.')
    owners: dict[int, str] = {BOS: "BOS", EOS: "EOS"}
    for name, ids in tokens.items():
        group = ids if isinstance(ids, range | list | tuple | set | np.ndarray) else [ids]
        for token in group:
            if isinstance(token, int | np.integer) and token in owners:
                raise InputError(
                    f"Token ids collide in TOKENS: {owners[int(token)]!r} and {name!r} both have "
                    f"{token}. Give each its own."
                )
            if not isinstance(token, int | np.integer) or not 0 <= token < MAX_ITEMS:
                raise InputError(
                    f"{name!r} in TOKENS must be from 0 to {MAX_ITEMS - 1}, not {token!r}."
                )
            owners[int(token)] = name
    return max(owners) + 1


def _recipe(path: Path, names: dict[str, Any], program: Program) -> Recipe:
    for name, arguments in _FUNCTIONS.items():
        if not callable(names.get(name)):
            raise InputError(f"{path} must define the function {name}({arguments}).")
    for name, value in {"BOS": BOS, "EOS": EOS, "NULL": NULL}.items():
        if names.get(name, value) != value:
            raise InputError(
                f"{path} sets {name} to {names[name]}, which can collide with a token's id. "
                f"Import it from jax_rasp.rasp, where it is {value}."
            )
    max_size = names.get("MAX_SIZE", MAX_SIZE)
    if not isinstance(max_size, int) or not 1 <= max_size <= MAX_SIZE:
        raise InputError(f"MAX_SIZE in {path} must be a whole number from 1 to {MAX_SIZE}.")
    sample, answer = (_guarded(path, name, names[name]) for name in _FUNCTIONS)
    items = _count_items(names["TOKENS"]) if "TOKENS" in names else None
    return Recipe(sample, answer, program, items, max_size)


def read_task_file(path: Path) -> TaskFile:
    """Runs the file, as Python would. Its hashes cover the helpers that it imports, but neither
    comments nor layout."""
    file = run_file(path, "task file")
    tree, helpers, names, functions = file.tree, file.helpers, file.names, file.programs("x")
    programs = {name: _guarded(path, "program", program) for name, program in functions.items()}
    recipe = _recipe(path, names, next(iter(programs.values())))
    settings = names.get("SETTINGS", {})
    if not isinstance(settings, Mapping):
        raise InputError(f'SETTINGS in {path} must be a dictionary, such as {{"depth": 3}}.')
    defined = {"program"}
    if len(functions) > 1 or "program" not in names:
        defined |= {"PROGRAMS", *(getattr(each, "__name__", "") for each in functions.values())}
    rest = [node for node in tree.body if not _is_program_or_import(node, defined)]
    # The samples stand in for whatever the sampler takes from libraries, data files or the program.
    samples = [recipe.survey(size) for size in range(1, min(recipe.max_size, 4) + 1)]
    overrides = {name: str(value) for name, value in settings.items()}
    source_hash = digest(ast.unparse(tree), *helpers.sources([tree]))
    own = [_without_kinds(ast.unparse(node)) for node in rest]
    data_hash = digest(own, samples, *map(_without_kinds, helpers.sources(rest)))
    token_names = TokenNames.of_single_ids(names.get("TOKENS", {}))
    sources = {name: file.source_of(each) for name, each in functions.items()}
    return TaskFile(recipe, overrides, source_hash, data_hash, token_names, programs, sources)


def _without_kinds(source: str) -> str:
    """A function that the program calls may name intermediates, whose kinds change no sample."""
    if not re.search(r"named\(.*\b(kind|period)=", source):
        return source
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func).split(".")[-1] == "named":
            node.keywords = [each for each in node.keywords if each.arg not in ("kind", "period")]
    return ast.unparse(tree)


def _is_program_or_import(node: ast.stmt, programs: Collection[str]) -> bool:
    if isinstance(node, ast.ImportFrom):
        return node.module == "jax_rasp.rasp"
    if isinstance(node, ast.Assign):
        return "PROGRAMS" in programs and ast.unparse(node.targets[0]) in programs
    return isinstance(node, ast.FunctionDef) and node.name in programs
