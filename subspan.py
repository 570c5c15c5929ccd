"""Does this transformer hold this variable in a linear subspace, and does it use it?

    result = subspan.ask("agreement.csv", "openai-community/gpt2")

Each name is imported when it is first used, so `import subspan` loads no framework.
"""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.api.ask import ask as ask
    from experiments.api.result import Result as Result
    from experiments.api.result import load as load
    from experiments.api.wrap import wrap as wrap
    from experiments.fars.loaded import study_model as study_model
    from jax_rasp.probe import probe_sweep as probe_sweep
    from stats import *  # noqa: F403
    from stats.edits import Edit as Edit
    from stats.edits import Site as Site
    from stats.naming import named as named

_HOMES = {
    "ask": "experiments.api.ask",
    "wrap": "experiments.api.wrap",
    "load": "experiments.api.result",
    "Result": "experiments.api.result",
    "study_model": "experiments.fars.loaded",
    "probe_sweep": "jax_rasp.probe",
    "Edit": "stats.edits",
    "Site": "stats.edits",
    "named": "stats.naming",
}


def _require_our_packages() -> None:
    """Python looks in the working folder first, where a user's file may have one of our names.

    The check is here because any other module of ours could be the one that is hidden.
    """
    home = Path(__file__).resolve().parent
    # `experiments` is a namespace, which a user's folder of that name joins.
    parts = {path.stem for path in (home / "experiments").glob("[a-z]*")}
    names = ["stats", "jax_rasp", "llm_bridge", "experiments"]
    for name in [*names, *(f"experiments.{part}" for part in sorted(parts))]:
        spec = find_spec(name)
        if spec is None or (name == "experiments" and spec.origin is None):
            continue
        found = Path(spec.origin or next(iter(spec.submodule_search_locations or [])))
        ours = home.joinpath(*name.split("."))
        if found.resolve() not in (
            ours,
            (ours / "__init__.py").resolve(),
            ours.with_suffix(".py").resolve(),
        ):
            raise ImportError(
                f"{found} hides subspan's own {name!r}. Rename it, or start Python in another "
                "folder or with -P. The subspan command is not affected."
            )


_require_our_packages()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name in _HOMES or (not name.startswith("_") and name in __dir__()):
        return getattr(import_module(_HOMES.get(name, "stats")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *import_module("stats").__all__]
