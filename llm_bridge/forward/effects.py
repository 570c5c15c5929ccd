"""How far next-token distributions lie from a reference one."""

import torch
from jaxtyping import Float
from torch import Tensor

TOP_TOKENS = 10
_ROWS_AT_ONCE = 16  # keeps the float64 copies inside a CPU's cache


def measure_effects(
    variants: Float[Tensor, "variant vocab"], references: Float[Tensor, "reference vocab"]
) -> tuple[Float[Tensor, "variant reference"], Float[Tensor, "variant reference"]]:
    """The share of the reference's ten likeliest tokens that are among the variant's, and
    KL(reference ‖ variant) in nats. Both stay on the device."""
    top, reference_top = (logits.topk(TOP_TOKENS).indices for logits in (variants, references))
    shared = (top[:, None, :, None] == reference_top[None, :, None, :]).sum(dim=(2, 3))
    # Float64, since the KL of a random patch is small enough to drown in float32's rounding.
    probabilities = references.double().softmax(dim=-1)
    entropy = torch.special.entr(probabilities).sum(dim=-1)
    rows = _ROWS_AT_ONCE if variants.is_cpu else len(variants)
    cross_entropy = torch.cat(
        [-part.double().log_softmax(dim=-1) @ probabilities.T for part in variants.split(rows)]
    )
    return shared.double() / TOP_TOKENS, (cross_entropy - entropy).clamp(min=0)
