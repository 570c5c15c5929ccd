"""Hooks on Hugging Face causal language models, and the stimuli to run them on.

Shapes are named as follows: `text` counts inputs, `layer` blocks (0 is the first block's output),
`variant` the patches of one prompt, `width` the residual stream.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from llm_bridge.last_token import extract, patched_logits
    from llm_bridge.loading.models import load_model
    from llm_bridge.stimuli.reader import read_stimuli

__all__ = ["extract", "load_model", "patched_logits", "read_stimuli"]

_HOMES = {
    "extract": "last_token",
    "load_model": "loading.models",
    "patched_logits": "last_token",
    "read_stimuli": "stimuli.reader",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the stimuli can be had without loading PyTorch.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
