"""AdamW with a warm-up and a cosine decay, and optionally orthogonalised updates."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from jax_rasp.decoder.settings import DecoderSettings

# The quintic Newton-Schulz iteration of Keller Jordan's Muon optimizer.
NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5


def learning_rate_schedule(settings: DecoderSettings) -> optax.Schedule:
    return optax.warmup_cosine_decay_schedule(
        init_value=0.0,
        peak_value=settings.training.learning_rate,
        warmup_steps=int(settings.training.warmup * settings.steps),
        decay_steps=settings.steps,
        end_value=settings.training.final_learning_rate,
    )


def orthogonalise(matrix: Float[Array, "inputs outputs"]) -> Float[Array, "inputs outputs"]:
    """The same singular vectors, with every singular value that is not tiny moved near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix /= jnp.linalg.norm(matrix) + 1e-9
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix


def _muon(size: float) -> optax.GradientTransformation:
    """Applied to Adam's update, not to momentum as in Optax's Muon, so that a checkpoint holds
    the same two moments either way."""

    def reshape(update: Array) -> Array:
        if update.ndim < 2:
            return update
        return size * max(update.shape) ** 0.5 * orthogonalise(update)

    return optax.stateless(
        lambda updates, _: updates | {"blocks": jax.tree.map(reshape, updates["blocks"])}
    )


def _only(part: str) -> Callable[[PyTree], PyTree]:
    return lambda params: {name: name == part for name in params}


def make_optimizer(settings: DecoderSettings) -> optax.GradientTransformation:
    is_matrix = partial(jax.tree.map, lambda param: param.ndim > 1)  # spares biases and norms
    training, steps = settings.training, []
    if training.clip_norm:
        steps.append(optax.clip_by_global_norm(training.clip_norm))
    steps.append(optax.scale_by_adam())
    if training.muon:
        steps.append(_muon(training.muon))
    steps.append(optax.add_decayed_weights(training.weight_decay, is_matrix))
    if training.position_decay:
        steps.append(optax.add_decayed_weights(training.position_decay, _only("positions")))
    if training.fixed_tokens:
        steps.append(optax.masked(optax.set_to_zero(), _only("tokens")))
    return optax.chain(*steps, optax.scale_by_learning_rate(learning_rate_schedule(settings)))
