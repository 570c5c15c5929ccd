"""Does this transformer hold this variable in a linear subspace, and does it use it?

    result = subspan.ask("agreement.csv", "openai-community/gpt2")

Each name is imported when it is first used, so `import subspan` loads no framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from experiments.ask import ask as ask
    from experiments.fars.loaded import study_model as study_model
    from experiments.result import Result as Result
    from experiments.result import load as load
    from jax_rasp.probe import probe_sweep as probe_sweep
    from stats import *  # noqa: F403

_HOMES = {
    "ask": "experiments.ask",
    "load": "experiments.result",
    "Result": "experiments.result",
    "study_model": "experiments.fars.loaded",
    "probe_sweep": "jax_rasp.probe",
}


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return __dir__()
    if name in _HOMES or (not name.startswith("_") and name in __dir__()):
        return getattr(import_module(_HOMES.get(name, "stats")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *import_module("stats").__all__]
