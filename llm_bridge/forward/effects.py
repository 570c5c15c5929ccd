"""Measures of logits: the scores of answers, and how far the next token lies from a reference."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from llm_bridge.forward.passes import Logits
from llm_bridge.forward.state import beside
from stats.inputs import NO_TOKEN, Inputs

TOP_TOKENS = 10
_ROWS_AT_ONCE = 8  # keeps the copies inside a CPU's cache
_WORDS_A_BLOCK = 64
_LARGEST_RISE = 60  # of a logit. Past it, a probability that float32 rounds to 0 could matter.

Variants = Float[Tensor, "variant vocab"]
References = Float[Tensor, "reference vocab"]
Effects = Float[Tensor, "variant reference"]


def _of_sets(logits: Logits, inputs: Inputs) -> Float[Tensor, "intervention answer"]:
    members = beside(inputs.members, logits)
    own = logits
    if inputs.foils is None:
        own = logits.take_along_dim(members.clamp(min=0).flatten(1)[None], dim=2)
    own = own.unflatten(2, members.shape[1:]).masked_fill(members == NO_TOKEN, -torch.inf)
    totals = own.logsumexp(dim=3)
    return totals[..., 0] - (logits.logsumexp(dim=2) if inputs.foils is None else totals[..., 1])


def log_probabilities(logits: Logits, inputs: Inputs) -> Float[Tensor, "intervention answer"]:
    if inputs.sets is not None:
        return _of_sets(logits, inputs)
    if inputs.foils is not None:
        return logits[..., 0] - logits[..., 1]
    expected = beside(inputs.expected, logits)[None, :, None]
    return logits.take_along_dim(expected, dim=2)[..., 0] - logits.logsumexp(dim=2)


def _likeliest(logits: Variants) -> Int[Tensor, "variant top"]:
    """They lie in the blocks of words with the highest peaks, which are far quicker to find."""
    blocks, device = logits.shape[1] // _WORDS_A_BLOCK, logits.device
    if blocks <= TOP_TOKENS:
        return logits.topk(TOP_TOKENS).indices
    whole = blocks * _WORDS_A_BLOCK
    best = logits[:, :whole].unflatten(1, (blocks, -1)).amax(dim=2).topk(TOP_TOKENS).indices
    words = best[..., None] * _WORDS_A_BLOCK + torch.arange(_WORDS_A_BLOCK, device=device)
    rest = torch.arange(whole, logits.shape[1], device=device).expand(len(logits), -1)
    words = torch.cat([words.flatten(1), rest], dim=1)
    return words.gather(1, logits.gather(1, words).topk(TOP_TOKENS).indices)


def _divergences(variants: Variants, probabilities: References) -> Effects:
    """In float64, since the KL of a random patch is small enough to drown in float32's rounding."""
    entropy = torch.special.entr(probabilities).sum(dim=-1)
    return -variants.double().log_softmax(dim=-1) @ probabilities.T - entropy


def _divergences_by_change(
    variants: Variants, references: References, probabilities: References
) -> Effects:
    """The same in float32, which a CPU does several times as fast, from terms that do not cancel.

    With d the change of the first reference's logits, centred under its distribution p,
    KL(q ‖ variant) = log Σ p exp(d) − Σ q d + KL(q ‖ p), and exp(d) − d − 1 is never negative.
    """
    to_first = _divergences(references[:1], probabilities)[0]
    to_first[0] = 0
    weights = probabilities.where(probabilities > 1e-36, 0).float()  # subnormal numbers are slow
    parts = []
    for rows in variants.split(_ROWS_AT_ONCE):
        change = rows - references[0]
        change -= (change @ weights[0])[:, None]
        if change.max() > _LARGEST_RISE or not change.min().isfinite():
            parts.append(_divergences(rows, probabilities))
            continue
        means = (change @ weights.T).double()
        excess = (change.expm1().sub_(change) @ weights[0]).double()
        parts.append((excess + means[:, 0]).log1p()[:, None] - means + to_first)
    return torch.cat(parts)


def measure_effects(variants: Variants, references: References) -> tuple[Effects, Effects]:
    """The share of the reference's ten likeliest tokens that are among the variant's, and
    KL(reference ‖ variant) in nats. Both stay on the device. The clean reference comes first."""
    top, reference_top = _likeliest(variants), _likeliest(references)
    shared = (top[:, None, :, None] == reference_top[None, :, None, :]).sum(dim=(2, 3))
    probabilities = references.double().softmax(dim=-1)
    if variants.is_cpu and variants.dtype == torch.float32:
        divergences = _divergences_by_change(variants, references, probabilities)
    else:
        divergences = _divergences(variants, probabilities)
    return shared.double() / TOP_TOKENS, divergences.clamp(min=0)
