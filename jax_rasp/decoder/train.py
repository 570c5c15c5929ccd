"""Train a decoder on a task, with the loss on the output only."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jaxtyping import Array, Float, PyTree

from jax_rasp.decoder.batches import Batch, training_batches
from jax_rasp.decoder.model import Decoder
from jax_rasp.decoder.optimizer import make_optimizer
from jax_rasp.decoder.precision import FULL, Precision, float32_products, training_precision
from jax_rasp.decoder.settings import DecoderConfig, DecoderSettings
from jax_rasp.runtime.compiling import options_for_width
from jax_rasp.runtime.devices import active_devices, place
from jax_rasp.tasks.task import Task
from stats.errors import InputError

_STEPS_IN_FLIGHT = 50  # the host waits for the device no more often than this


@dataclass(frozen=True)
class Snapshot:
    """All that training needs to carry on: weights, Adam's moments, and each loss so far."""

    params: PyTree
    first_moment: PyTree
    second_moment: PyTree
    losses: Float[np.ndarray, " step"]

    @property
    def step(self) -> int:
        return len(self.losses)


def initial_params(settings: DecoderSettings) -> PyTree:
    """Weights as nested dictionaries with string keys, which is how checkpoints hold them."""
    with float32_products():
        decoder = Decoder(settings.decoder, rngs=nnx.Rngs(settings.seed))
    return _rekeyed(nnx.to_pure_dict(nnx.state(decoder)), str)


def _rekeyed(params: PyTree, key_type: type) -> PyTree:
    return params | {"blocks": {key_type(key): block for key, block in params["blocks"].items()}}


def initial_snapshot(settings: DecoderSettings) -> Snapshot:
    params = jax.jit(partial(initial_params, settings))()
    first, second = (jax.tree.map(lambda p: np.zeros(p.shape, p.dtype), params) for _ in range(2))
    return Snapshot(params, first, second, np.zeros(0, dtype=np.float32))


def decoder_builder(
    config: DecoderConfig, precision: Precision = FULL
) -> Callable[[PyTree], Decoder]:
    """A function from weights to a model, to call inside plain `jax.jit`.

    `nnx.jit` walks the module graph on every call, which costs more than a small model's step.
    """
    graph = nnx.graphdef(
        nnx.eval_shape(lambda: Decoder(config, rngs=nnx.Rngs(0), precision=precision))
    )
    return lambda params: nnx.merge(graph, _rekeyed(params, int))


def output_loss(model: Decoder, batch: Batch) -> Float[Array, ""]:
    logits = model(jnp.asarray(batch.inputs), jnp.asarray(batch.positions)).logits
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    return jnp.mean(losses, where=batch.scored)


class Stepper:
    """Weights and optimizer state on every active device, which each take a part of a batch."""

    def __init__(self, settings: DecoderSettings, precision: Precision | None = None) -> None:
        build = decoder_builder(settings.decoder, precision or training_precision(settings))
        self._optimizer = optimizer = make_optimizer(settings)
        products = float32_products if settings.training.full_precision else nullcontext

        @partial(
            jax.jit,
            donate_argnums=(0, 1),
            compiler_options=options_for_width(settings.decoder.width),
        )
        def step(params: PyTree, state: PyTree, batch: Batch) -> tuple[PyTree, PyTree, Array]:
            with products():
                loss, gradients = jax.value_and_grad(lambda p: output_loss(build(p), batch))(params)
                updates, state = optimizer.update(gradients, state, params)
            return optax.apply_updates(params, updates), state, loss

        self._step = step

    def restart(self, snapshot: Snapshot) -> None:
        state = optax.tree_utils.tree_set(
            jax.eval_shape(self._optimizer.init, snapshot.params),
            count=np.int32(snapshot.step),
            mu=snapshot.first_moment,
            nu=snapshot.second_moment,
        )
        # Copies, because a step donates its buffers and the caller still owns the snapshot's.
        self._params, self._state = place(jax.tree.map(np.array, (snapshot.params, state)))

    def step(self, batch: Batch) -> Float[Array, ""]:
        """Queue one step, and return its loss without waiting for it."""
        if filler := -len(batch.inputs) % len(active_devices()):  # unscored rows add no loss
            batch = Batch(*(np.pad(array, ((0, filler), (0, 0))) for array in batch))
        parts = place(batch, 0) if len(active_devices()) > 1 else batch
        self._params, self._state, loss = self._step(self._params, self._state, parts)
        return loss

    def snapshot(self, losses: Sequence[float]) -> Snapshot:
        moments = (optax.tree_utils.tree_get(self._state, name) for name in ("mu", "nu"))
        weights, first, second = jax.tree.map(np.array, (self._params, *moments))
        return Snapshot(weights, first, second, np.array(losses, dtype=np.float32))


def train(
    task: Task,
    settings: DecoderSettings,
    start: Snapshot | None = None,
    *,
    on_progress: Callable[[int, float], None] = lambda steps, loss: None,
    on_checkpoint: Callable[[Snapshot], None] = lambda snapshot: None,
) -> Snapshot:
    """Train from `start` to the last step. The result does not depend on where `start` was cut.

    `on_progress` is told how many steps have passed since its last call, and their mean loss.
    """
    snapshot = start or initial_snapshot(settings)
    stepper = Stepper(settings)
    stepper.restart(snapshot)
    losses, pending, kept_steps = list(snapshot.losses), [], set(settings.kept_steps)
    batches = training_batches(task, settings, snapshot.step)
    for step, batch in enumerate(batches, start=snapshot.step + 1):
        pending.append(stepper.step(batch))
        checkpoint_due = step % settings.training.checkpoint_every == 0 or step in kept_steps
        if checkpoint_due or len(pending) == _STEPS_IN_FLIGHT:
            recent, pending = jax.device_get(pending), []
            if not np.isfinite(recent).all():
                raise InputError(f"Training diverged by step {step}. Lower learning_rate.")
            losses += recent
            on_progress(len(recent), float(np.mean(recent)))
        if checkpoint_due:
            snapshot = stepper.snapshot(losses)
            on_checkpoint(snapshot)
    return snapshot
