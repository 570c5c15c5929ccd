"""Our decoder and its optimizer in PyTorch, as a peer for the training step.

It covers the switches of `count`'s presets, and starts from the same weights.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jaxtyping import Float, PyTree
from torch import Tensor
from torch.nn import functional

from jax_rasp.decoder.batches import Batch
from jax_rasp.decoder.optimizer import NEWTON_SCHULZ, NEWTON_SCHULZ_STEPS, learning_rate_schedule
from jax_rasp.decoder.settings import DecoderSettings

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def _linear(x: Tensor, layer: PyTree) -> Tensor:
    return torch.addmm(layer["bias"], x, layer["kernel"])


def _norm(x: Tensor, layer: PyTree) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], layer["scale"], layer["bias"], 1e-6)


def _loss(settings: DecoderSettings, params: PyTree, batch: Any) -> Tensor:
    inputs, targets, scored, positions = batch
    x = functional.embedding(inputs, params["tokens"]["embedding"])
    x = (x + functional.embedding(positions, params["positions"]["embedding"])).flatten(0, 1)
    for block in params["blocks"].values():
        qkv = _linear(_norm(x, block["attention_norm"]), block["qkv"])
        query, key, value = qkv.view(*inputs.shape, 3, settings.decoder.heads, -1).permute(
            2, 0, 3, 1, 4
        )
        if settings.decoder.matching_head:
            key = torch.cat([query[:, :1], key[:, 1:]], dim=1)
        if settings.decoder.length_scaling:
            query = query * torch.arange(2.0, inputs.shape[1] + 2, device=x.device).log()[:, None]
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + _linear(mixed.transpose(1, 2).reshape(x.shape), block["attention_out"])
        hidden = _linear(_norm(x, block["mlp_norm"]), block["mlp_in"])
        x = x + _linear(functional.gelu(hidden, approximate="tanh"), block["mlp_out"])
    logits = _linear(_norm(x, params["final_norm"]), params["head"])
    return functional.cross_entropy(logits, targets.where(scored, -100).flatten())


def _orthogonalise(matrix: Tensor) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    matrix = (matrix.T if tall else matrix) / (matrix.norm() + 1e-9)
    linear, cubic, quintic = NEWTON_SCHULZ
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix.T if tall else matrix


def trainer(
    settings: DecoderSettings, start: PyTree, device: str, *, compiled: bool
) -> Callable[[Sequence[Batch]], Float[np.ndarray, " step"]]:
    """A function that trains from `start` on some batches, and gives each step's loss."""
    params = jax.tree.map(lambda leaf: torch.tensor(np.asarray(leaf), device=device), start)
    frozen = ["tokens"] if settings.training.fixed_tokens else []
    parts = [
        (path[0].key, leaf.requires_grad_()) for path, leaf in jax.tree.leaves_with_path(params)
    ]
    every = [leaf for _, leaf in parts]
    initial = [leaf.detach().clone() for leaf in every]
    first, second = ([torch.zeros_like(leaf) for leaf in every] for _ in range(2))
    rates = np.asarray(learning_rate_schedule(settings)(np.arange(settings.steps))).tolist()

    @torch.no_grad()
    def update(gradients: list[Tensor], step: Tensor, rate: Tensor) -> None:
        if settings.training.clip_norm:
            norm = torch.stack(torch._foreach_norm(gradients)).norm()
            torch._foreach_mul_(gradients, (settings.training.clip_norm / norm).clamp(max=1))
        torch._foreach_lerp_(first, gradients, 1 - _BETAS[0])
        torch._foreach_mul_(second, _BETAS[1])
        torch._foreach_addcmul_(second, gradients, gradients, 1 - _BETAS[1])
        sizes = torch._foreach_sqrt(torch._foreach_div(second, 1 - _BETAS[1] ** step))
        torch._foreach_add_(sizes, _EPSILON)
        moves = torch._foreach_div(torch._foreach_div(first, 1 - _BETAS[0] ** step), sizes)
        for (part, leaf), move in zip(parts, moves, strict=True):
            if leaf.ndim > 1:
                if settings.training.muon and part == "blocks":
                    move = settings.training.muon * max(leaf.shape) ** 0.5 * _orthogonalise(move)
                decay = settings.training.weight_decay
                if part == "positions":
                    decay += settings.training.position_decay
                move = move.add(leaf, alpha=decay)
            if part not in frozen:
                leaf.sub_(rate * move)

    prepare: Any = torch.compile if compiled else lambda function: function
    loss_of, apply = prepare(lambda batch: _loss(settings, params, batch)), prepare(update)

    def train(batches: Sequence[Batch]) -> np.ndarray:
        with torch.no_grad():
            torch._foreach_copy_(every, initial)
            torch._foreach_zero_([*first, *second])
        losses = []
        for step, batch in enumerate(batches):
            tensors = [torch.tensor(array, device=device) for array in batch]
            loss = loss_of([part if part.dtype == torch.bool else part.long() for part in tensors])
            numbers = (torch.tensor(value, device=device) for value in (step + 1.0, rates[step]))
            apply(list(torch.autograd.grad(loss, every)), *numbers)
            losses.append(loss.detach())
        return torch.stack(losses).cpu().numpy()

    return train
