"""How far next-token distributions lie from a reference one."""

from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

TOP_TOKENS = 10
_ROWS_AT_ONCE = 16  # keeps the float64 copies inside a CPU's cache


@dataclass(frozen=True)
class Effects:
    overlap: Float[np.ndarray, "variant reference"]
    """The share of the reference's ten likeliest tokens that are among the variant's."""
    kl: Float[np.ndarray, "variant reference"]
    """KL(reference ‖ variant), in nats."""


def effects_on_device(
    variants: Float[Tensor, "variant vocab"], references: Float[Tensor, "reference vocab"]
) -> tuple[Float[Tensor, "variant reference"], Float[Tensor, "variant reference"]]:
    """The overlap and the KL, without waiting for the device."""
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


def measure_effects(
    variants: Float[Tensor, "variant vocab"], references: Float[Tensor, "reference vocab"]
) -> Effects:
    return Effects(*(part.cpu().numpy() for part in effects_on_device(variants, references)))
