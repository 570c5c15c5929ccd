"""A model's gradient must be that of its forward pass. Call this in `frozen`, with gradients."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from llm_bridge.forward import layouts, passes
from llm_bridge.forward.sites import Sites
from llm_bridge.forward.state import input_device, to_host
from llm_bridge.loading.models import Model
from stats.edits import EMBEDDING, Edit, Site
from stats.errors import InputError
from stats.inputs import Inputs

_SITE = Site(EMBEDDING)
_TOKENS = 4
# As shares of the embeddings' norm. A long step meets curvature or changes a router's choice, and
# a short one drowns in rounding.
_STEPS = np.geomspace(0.1, 1e-6, 11)
_TOLERANCE, _HALF_TOLERANCE = 0.1, 0.5

Vectors = Float[np.ndarray, "token width"]


def _gradient(model: Model, sites: Sites, text: Inputs) -> Vectors:
    """Of the margin. A kernel without a backward pass is named here, since the stream carries a
    gradient around it and half precision would hide the difference."""
    width = sites.width(_SITE)

    def require_link(module: nn.Module, args: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        takes = any(isinstance(x, Tensor) and x.requires_grad for x in args)
        gives = isinstance(output, Tensor) and output.is_floating_point()
        if takes and gives and output.shape[-1:] == (width,) and not output.requires_grad:
            raise InputError(
                f"No gradient passes through {type(module).__name__}, as with experts in MXFP4 or "
                "layers that quantise their inputs. Load the model with those dequantised."
            )

    with ExitStack() as undo:
        for module in sites.blocks.modules():
            undo.enter_context(module.register_forward_hook(require_link))
        layout = layouts.whole_texts(model, text)
        nudge: Any = torch.zeros(len(text.ids[0]), width, device=input_device(model))
        nudged = Edit(_SITE, shift=nudge.requires_grad_())
        logits = passes.edited_logits(model, sites, layout, [nudged], skip_vocabulary=True)
    return to_host(passes.gradients_of(logits.diff().sum(), [nudge])[0])


@torch.no_grad()
def _error(
    model: Model, sites: Sites, text: Inputs, gradient: Vectors, direction: Vectors, usual: float
) -> float:
    """Of the slope along `direction`, as a share of the `usual` one, at the step that suits it."""
    shifts = np.concatenate([step * direction for step in (*_STEPS, *-_STEPS)])
    layout = layouts.whole_texts(model, text.take([0] * 2 * len(_STEPS)))
    steps = [Edit.steer(_SITE, shifts)]
    margins = passes.edited_logits(model, sites, layout, steps, skip_vocabulary=True).diff()
    ahead, behind = to_host(margins).reshape(2, -1)
    slopes = (ahead - behind) / (2 * _STEPS)
    settles = np.abs(np.diff(slopes)) < _TOLERANCE * np.abs(slopes[1:])
    if model.dtype.itemsize == 2 and not (settles[1:] & settles[:-1]).any():
        return 0  # rounding drowns the slope at every step, so it speaks against nothing
    return np.nan_to_num(np.abs(slopes - (gradient * direction).sum()), nan=np.inf).min() / usual


def prove_gradients(model: Model, sites: Sites, inputs: Inputs) -> None:
    """Compare it with central differences, on the end of the longest text."""
    if any(weights.is_inference() for weights in model.parameters()):
        raise InputError(
            "The model was loaded inside torch.inference_mode, so it has no gradients. Load it "
            "outside."
        )
    if sites.are_given:  # it may be built by hand, with steps, and no verdict needs a gradient
        return
    ids: Sequence[int] = max(inputs.ids, key=len)[-_TOKENS:]
    text = Inputs([ids], [range(len(ids))], [[0]])
    with torch.no_grad():
        layout = layouts.whole_texts(model, text)
        logits = passes.answer_logits(model, layout)
        (x,) = passes.read_marks(model, sites, layout, [_SITE], shortcut=False)
    text = replace(text, answers=[[int(logits.argmax())]], foils=[[int(logits.argmin())]])
    gradient = _gradient(model, sites, text)
    length, size = float(np.linalg.norm(gradient)), x.norm().item()
    if not length or (len(ids) > 1 and not gradient[:-1].any()):
        raise InputError(
            "No gradient passes through this model, as when its layers quantise their inputs. "
            "Use one that quantises only its weights."
        )
    is_half = model.dtype.itemsize == 2
    errors = [_error(model, sites, text, gradient, size * gradient / length, size * length)]
    # Half precision's rounding drowns the small slope along a random direction.
    for noise in np.random.default_rng(0).normal(size=(0 if is_half else 2, *gradient.shape)):
        direction, usual = size * noise / noise.size**0.5, size * length / noise.size**0.5
        errors.append(_error(model, sites, text, gradient, direction, usual))
    if not (error := max(errors)) <= (_HALF_TOLERANCE if is_half else _TOLERANCE):
        raise InputError(
            f"The gradient of {type(model).__name__} in {model.dtype} differs from finite "
            f"differences by {error:.0%}. Load it without custom kernels, or in float32."
        )
