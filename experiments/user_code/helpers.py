"""The modules that a user's file imports from beside itself.

Python keeps one module of each name, so two such files would share their `helpers`. Here each
reading of a file gets a package of its own, and its `import` statements look there first.
"""

import ast
import builtins
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import jax_rasp

_PACKAGE = "subspan_task_helpers_"
_numbers = itertools.count()

_OUR_FOLDER = Path(jax_rasp.__file__).resolve().parent.parent
_OUR_NAMES = {"cli", "experiments", "jax_rasp", "llm_bridge", "stats", "subspan"}


class _HelperLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        """From the source, since cached bytecode misses an edit within the same second."""
        return self.source_to_code(self.get_data(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        package = sys.modules[module.__name__.partition(".")[0]]
        vars(module)["__builtins__"] = vars(package)["__builtins__"]
        super().exec_module(module)


class _HelperFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(fullname, path) if fullname.startswith(_PACKAGE) else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _HelperLoader(fullname, spec.loader.path)
        return spec


sys.meta_path.insert(0, _HelperFinder())


def _source_of(path: Path) -> Path | None:
    """The file of the package or module at `path`, which has no suffix."""
    files = (path / "__init__.py", path.with_name(f"{path.name}.py"))
    return next((file for file in files if file.is_file()), None)


def _imports(nodes: Iterable[ast.AST]) -> Iterator[tuple[int, list[str]]]:
    """Each dotted name that the code may import, at any depth, with its number of leading dots."""
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        if isinstance(node, ast.Import):
            yield from ((0, alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = node.module.split(".") if node.module else []
            yield from ((node.level, [*module, alias.name]) for alias in node.names)


class Helpers:
    """The helper modules of one reading of a user's file in `folder`."""

    def __init__(self, folder: Path) -> None:
        invalidate_caches()  # a helper may be newer than Python's listing of the folder
        self._folders = [str(folder)]
        self._path_before: list[str] | None = None
        self._homes: dict[str, Path | None] = {}
        self._loaded_by_name: list[Path] = []
        self.builtins = vars(builtins) | {"__import__": self._import}
        """For the file's `__builtins__`."""
        self._package = ModuleType(f"{_PACKAGE}{next(_numbers)}")
        vars(self._package).update(__path__=self._folders, __builtins__=self.builtins)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Run the file inside. The folders that it adds to `sys.path` become its own."""
        self._path_before, known = list(sys.path), set(sys.modules)
        sys.path.insert(0, self._folders[0])  # for `importlib`, which `__import__` does not see
        try:
            yield
        finally:
            self._adopt_folders()
            sys.path[:], self._path_before = self._path_before, None
            for name in sorted(set(sys.modules) - known):
                if self._home(name.partition(".")[0]):
                    file = getattr(sys.modules.pop(name), "__file__", None)
                    self._loaded_by_name += [Path(file)] if file else []

    def _adopt_folders(self) -> None:
        if self._path_before is None:
            return
        added = [entry for entry in sys.path if entry not in self._path_before]
        # A folder of installed packages holds libraries, which must be loaded only once.
        self._path_before += [entry for entry in added if any(Path(entry).glob("*.dist-info"))]
        own = [entry for entry in added if entry not in self._path_before]
        folders = [str(Path(entry).resolve()) for entry in (*own, *self._folders)]
        self._folders[:] = dict.fromkeys(folders)
        self._homes.clear()

    def _home(self, name: str) -> Path | None:
        """The folder that holds the helper `name`, if it is one."""
        if name not in self._homes:
            self._homes[name] = self._find_home(name)
        return self._homes[name]

    def _find_home(self, name: str) -> Path | None:
        if name in sys.stdlib_module_names:
            return None
        folders = [Path(folder) for folder in self._folders]
        folders = [each for each in folders if each != _OUR_FOLDER or name not in _OUR_NAMES]
        for folder in folders:
            if _source_of(folder / name):
                return folder
        # As in Python, a folder without `__init__.py` gives way to an installed package.
        bare = next((folder for folder in folders if (folder / name).is_dir()), None)
        installed = bare and (sys.modules.get(name) or PathFinder.find_spec(name))
        return None if getattr(installed, "__file__", getattr(installed, "origin", None)) else bare

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: dict[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        self._adopt_folders()
        top = name.partition(".")[0]
        if level or not self._home(top):
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        prefix = self._package.__name__
        sys.modules[prefix] = self._package
        module = builtins.__import__(f"{prefix}.{name}", globals, locals, fromlist or ())
        return module if fromlist else import_module(f"{prefix}.{top}")

    def _files(self, nodes: Iterable[ast.AST], importer: Path | None) -> Iterator[Path]:
        for level, parts in _imports(nodes):
            if level == 0:
                home = self._home(parts[0])
            else:
                home = importer.parents[:level][-1] if importer else None
            for end in range(1, len(parts) + 1):
                if home and (file := _source_of(home.joinpath(*parts[:end]))):
                    yield file

    def sources(self, nodes: Iterable[ast.AST]) -> list[str]:
        """The code, without comments or layout, of each helper that `nodes` import, directly or
        through another. An import counts whether or not it has run yet."""
        found: dict[Path, str] = {}
        waiting = [*self._files(nodes, None), *self._loaded_by_name]
        while waiting:
            file = waiting.pop()
            if file in found:
                continue
            try:
                tree = ast.parse(file.read_bytes())
            except (SyntaxError, ValueError):  # reported if it is ever imported
                found[file] = file.read_bytes().hex()
            else:
                found[file] = ast.unparse(tree)
                waiting += self._files([tree], file)
        return [found[file] for file in sorted(found)]
