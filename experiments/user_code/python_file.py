"""Run a file as Python would, and find its programs."""

import ast
import sys
from collections.abc import Callable, Mapping
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from experiments.user_code.guard import guarding
from experiments.user_code.helpers import Helpers
from stats.errors import InputError

MAX_BYTES = 2**20
CALL_SECONDS = 10
LOAD_SECONDS = 60  # importing a large library from a network disk is slow


def is_listing(offered: object) -> bool:
    """Whether it is a dictionary from names to functions."""
    return isinstance(offered, Mapping) and all(
        isinstance(name, str) and name and callable(program) for name, program in offered.items()
    )


class PythonFile(NamedTuple):
    path: Path
    text: str
    tree: ast.Module
    helpers: Helpers
    names: dict[str, Any]
    """What it defines."""

    def programs(self, argument: str) -> dict[str, Callable[..., Any]]:
        """`program` comes first, if there is one. Without `PROGRAMS`, it has the file's name."""
        offered, own = self.names.get("PROGRAMS", {}), self.names.get("program")
        if callable(own) and not is_listing(offered):
            return {self.path.stem: own}
        if not (is_listing(offered) and (offered or callable(own))):
            raise InputError(
                f"{self.path} must define the function program({argument}), or PROGRAMS as a "
                "dictionary from names to such functions."
            )
        if not callable(own):
            return dict(offered)
        name = next((name for name in offered if offered[name] is own), self.path.stem)
        return {name: own} | {other: offered[other] for other in offered if other != name}

    def source_of(self, program: object) -> str:
        """The function's own lines, or the whole file if that gets it in another way."""
        body = {node.name: node for node in self.tree.body if isinstance(node, ast.FunctionDef)}
        node = body.get(getattr(program, "__name__", ""), body.get("program"))
        return (ast.get_source_segment(self.text, node) if node else None) or self.text


def run_file(path: Path, what: str) -> PythonFile:
    """`what` is its name in a message, such as "task file"."""
    if not path.is_file():
        raise InputError(f"The {what} {path} does not exist.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than 1 MB, the limit for a {what}.")
    with guarding(path, "on loading", LOAD_SECONDS):
        content = path.read_bytes()
        tree = ast.parse(content, str(path))
        helpers, module = Helpers(path.resolve().parent), ModuleType("subspan_task_file")
        vars(module).update(__file__=str(path), __builtins__=helpers.builtins)
        sys.modules[module.__name__] = module  # dataclasses look their module up
        with helpers.loading():
            exec(compile(tree, str(path), "exec"), vars(module))
    return PythonFile(path, decode_source(content), tree, helpers, vars(module))
