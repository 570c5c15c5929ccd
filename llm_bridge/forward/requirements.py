"""What a model must be like to be read and edited at all. One that is not is refused."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial

from llm_bridge.forward import layouts
from llm_bridge.forward.passes import AllRead, mark_gradients
from llm_bridge.forward.sites import Hidden, Sites
from llm_bridge.forward.state import input_device
from llm_bridge.loading.models import Model
from stats.edits import EMBEDDING, Site
from stats.errors import InputError
from stats.inputs import Inputs


def require_finite(model: Model, layer: int, is_finite: bool) -> None:
    if not is_finite:
        raise InputError(
            f"Layer {layer} gives values that are not finite in {model.dtype}. "
            "Half precision can overflow: use the dtype bfloat16 or float32."
        )


def _block_outputs(model: Model, sites: Sites, ids: list[int]) -> list[Hidden]:
    outputs: list[Hidden] = []

    def keep(is_last: bool, hidden: Hidden) -> Hidden:
        outputs.append(hidden)
        if is_last:
            raise AllRead  # the head is not needed
        return hidden

    with ExitStack() as undo, suppress(AllRead):
        for layer in range(len(sites.blocks)):
            undo.enter_context(
                sites.hook(Site(layer), partial(keep, layer == len(sites.blocks) - 1), 1)
            )
        model(input_ids=layouts.pad_right([ids], input_device(model)), use_cache=False)
    return outputs


def require_a_row_a_token(model: Model, sites: Sites) -> None:
    """Every block must return `[batch, seq, width]`, ending with the text's own tokens. A soft
    prompt may come before them."""
    ids = [1, 2, 3]
    outputs = _block_outputs(model, sites, ids)
    name = type(sites.blocks[0]).__name__
    if len(outputs) != len(sites.blocks):
        raise InputError(
            f"{type(model).__name__} does not run each {name} once, so its layers have no numbers."
        )
    for hidden in outputs:
        if len(hidden) != 1 or hidden.shape[1] < len(ids):
            raise InputError(
                f"{name} returns shape {tuple(hidden.shape)} for one text of {len(ids)} tokens. "
                "Only blocks that return [batch, seq, width] are supported."
            )
    if any(hidden.shape[1] > len(ids) for hidden in outputs):
        # Causal rows change only from the changed token on, so a later one would be no token.
        changed = _block_outputs(model, sites, [*ids[:-1], 4])[0][0].float() - outputs[0][0].float()
        distances = changed.norm(dim=1)
        if distances[:-1].max() >= distances[-1] / 2:
            raise InputError(
                f"{type(model).__name__} adds rows after the text, so its last token cannot be "
                "found. Only rows before the text, such as a soft prompt, are supported."
            )


def require_gradients(model: Model, sites: Sites, ids: Sequence[int]) -> None:
    """Layers that round their inputs to integers pass back no gradient, or one of zeros."""
    earlier_tokens = layouts.whole_texts(model, Inputs([ids], [range(len(ids) - 1)], [[0]]))
    (gradient,) = mark_gradients(
        model, sites, earlier_tokens, [Site(EMBEDDING)], lambda logits: logits.max()
    )
    if not gradient.any():
        raise InputError(
            "No gradient passes through this model, as when its layers quantise their inputs. "
            "Use one that quantises only its weights."
        )
