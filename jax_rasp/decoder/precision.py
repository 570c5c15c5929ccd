"""How training computes on this device: the products' dtype, and whether attention is fused."""

import time
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jax_rasp.decoder.settings import DecoderSettings
from jax_rasp.runtime.devices import active_devices, current_device, spans_hosts

Heads = Float[Array, "batch head seq size"]
Kernel = Literal["cudnn", "xla"]

_WIDE = 256  # a narrower model waits on kernel launches, whatever its dtype


class Precision(NamedTuple):
    """Weights, the residual stream, norms, softmax, the loss and Adam are float32 regardless."""

    dtype: Any = jnp.float32
    fused: Kernel | None = None


FULL = Precision()


def float32_products() -> AbstractContextManager[None]:
    """Products traced inside keep every bit. By default, a GPU rounds their float32 operands to
    TF32, and a TPU to bfloat16."""
    return jax.default_matmul_precision("highest")


def fused_attention(query: Heads, key: Heads, value: Heads, kernel: Kernel) -> Heads:
    seq = query.shape[2]
    # cuDNN's backward pass needs an even length. No real position sees the padding.
    padding = ((0, 0), (0, seq % 2), (0, 0), (0, 0))
    parts = (jnp.pad(x.swapaxes(1, 2).astype(value.dtype), padding) for x in (query, key, value))
    mixed = jax.nn.dot_product_attention(*parts, is_causal=True, implementation=kernel)
    return mixed[:, :seq].swapaxes(1, 2)


def _trial(kernel: Kernel, x: Heads) -> tuple[float, Heads]:
    """The best time of attention's gradient, and that gradient."""
    attend = partial(fused_attention, kernel=kernel)
    gradient, seconds = jax.jit(jax.grad(lambda x: attend(x, x, x).astype(jnp.float32).sum())), []
    for _ in range(5):
        start = time.perf_counter()
        found = gradient(x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return min(seconds), found.astype(jnp.float32)


@cache
def cudnn_is_faster(shape: tuple[int, ...]) -> bool:
    """Whether cuDNN's fused attention runs on heads of this shape, agrees, and takes less time."""
    x = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    plain_seconds, truth = _trial("xla", x)
    try:
        seconds, found = _trial("cudnn", x)
    except Exception:  # JAX and cuDNN refuse a device or a shape with errors of many kinds
        return False
    return seconds < plain_seconds and bool(abs(found - truth).max() < 0.05 * abs(truth).max())


def training_precision(settings: DecoderSettings) -> Precision:
    device, decoder = current_device(), settings.decoder
    has_bfloat16 = device.platform == "tpu" or float(getattr(device, "compute_capability", 0)) >= 8
    if settings.training.full_precision or decoder.width < _WIDE or not has_bfloat16:
        return FULL
    is_plain = not decoder.stick_breaking and decoder.position_encoding != "alibi"
    # Hosts that timed the kernels apart could choose differently.
    if device.platform != "gpu" or not is_plain or spans_hosts():
        return Precision(jnp.bfloat16)
    rows = -(-settings.training.batch_size // len(active_devices()))
    shape = rows, decoder.heads, settings.data.train_length - 1, decoder.width // decoder.heads
    return Precision(jnp.bfloat16, "cudnn" if cudnn_is_faster(shape) else None)
