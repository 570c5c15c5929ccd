"""Which models cannot have several variants in one row, by their structure.

A trial cannot be trusted to show these faults, since half precision's rounding may hide them.
"""

from torch import nn

from llm_bridge.forward.layouts import accepted_inputs
from llm_bridge.forward.sites import Sites, attention_output, other_mixer
from llm_bridge.loading.models import Model, text_config

_TAKE_ANY_MASK = ("sdpa", "eager")
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}


def exceeds_window(model: Model, length: int) -> bool:
    config = text_config(model)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    windows = [getattr(config, size, None) for kind, size in _WINDOWS.items() if kind in kinds]
    return any(window and 0 < window < length for window in windows)


def _only_attends(model: Model, sites: Sites) -> bool:
    kinds = getattr(text_config(model), "layer_types", None) or []
    return (
        set(kinds) <= {"attention", "full_attention", *_WINDOWS}
        and all(attention_output(block) and not other_mixer(block) for block in sites.blocks)
        and not any(isinstance(module, nn.Conv1d) for module in sites.blocks.modules())
    )


def why_not_packed(model: Model, sites: Sites, length: int) -> str | None:
    """`length` is that of the longest prompt."""
    config = text_config(model)
    attention = config._attn_implementation
    if not _only_attends(model, sites):
        return "a layer mixes tokens by a convolution or a recurrence, which no mask controls"
    if attention not in _TAKE_ANY_MASK:  # flash attention would read out of bounds, and crash
        return f"the attention {attention} does not take an arbitrary mask"
    if getattr(config, "alibi", False) or "position_ids" not in accepted_inputs(model):
        return "positions are counted along the row, as with ALiBi"
    if "local" in getattr(config, "attention_layers", ()):
        return "a local window is counted along the row"
    if exceeds_window(model, length):
        return "a prompt is longer than the model's attention window"
    return None
