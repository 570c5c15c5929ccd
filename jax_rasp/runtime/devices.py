"""Choose the devices that JAX computes on, and spread arrays over them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from stats.errors import InputError

_ROWS = "rows"
_chosen: ContextVar[tuple[jax.Device, ...]] = ContextVar("devices", default=())
_free_on_device: ContextVar[Callable[[], int] | None] = ContextVar("free", default=None)


def choose_devices(name: str = "auto") -> list[jax.Device]:
    """All devices, on every joined host, of the default platform or of one such as `cpu`, `cuda`
    or `tpu`. With an index, as in `cuda:1`, that local device alone."""
    platform, _, index = name.partition(":")
    backend = None if name == "auto" else platform
    try:
        return [jax.local_devices(backend=backend)[int(index)]] if index else jax.devices(backend)
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"JAX cannot use the device {name!r} here. Choose auto or cpu, "
            "or install the cuda or tpu extra."
        ) from error


def _first_local(devices: Sequence[jax.Device]) -> jax.Device:
    return next(device for device in devices if device.process_index == jax.process_index())


def choose_device(name: str = "auto") -> jax.Device:
    """This host's first device among `choose_devices(name)`."""
    return _first_local(choose_devices(name))


@contextmanager
def using(devices: Sequence[jax.Device]) -> Iterator[None]:
    """Inside, training and probe sweeps shard over `devices`. The rest runs on one of them."""
    previous = _chosen.set(tuple(devices))
    try:
        with jax.default_device(_first_local(devices)):
            yield
    finally:
        _chosen.reset(previous)


def current_device() -> jax.Device:
    """Where JAX puts new arrays just now."""
    return jax.device_put(0).device


def active_devices() -> Sequence[jax.Device]:
    """Those of `using`; or else JAX's default device, if one was set; or else all local ones."""
    if chosen := _chosen.get():
        return chosen
    return [current_device()] if jax.config.jax_default_device else jax.local_devices()  # type: ignore[attr-defined]


def spans_hosts() -> bool:
    """Whether the active devices belong to more than one host."""
    return len({device.process_index for device in active_devices()}) > 1


def place(arrays: PyTree, split_axis: int | None = None) -> PyTree:
    """Put a copy of each array on every active device, or an equal part of `split_axis` on each.

    With several hosts, each must pass the same values.
    """
    axes = [] if split_axis is None else [None] * split_axis + [_ROWS]
    sharding = NamedSharding(Mesh(np.array(active_devices()), (_ROWS,)), PartitionSpec(*axes))
    if sharding.is_fully_addressable:
        return jax.device_put(arrays, sharding, may_alias=False)

    def local_parts(array: np.ndarray) -> jax.Array:  # device_put would compare the hosts' values
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(local_parts, jax.tree.map(np.array, arrays))


@contextmanager
def sharing_memory(free_on_device: Callable[[], int]) -> Iterator[None]:
    """Inside, another framework uses the same device. JAX counts only its own bytes, so
    `free_on_device` tells it how many neither has taken."""
    previous = _free_on_device.set(free_on_device)
    try:
        yield
    finally:
        _free_on_device.reset(previous)


def memory_to_use() -> int:
    """Bytes that one job may keep on a device: half of what is free, or 2 GB on a CPU."""
    usage = current_device().memory_stats() or {}
    # Hosts that divided their work differently would wait for each other for ever.
    in_use = 0 if spans_hosts() else usage.get("bytes_in_use", 0)
    limit = usage.get("bytes_limit", 2**32)
    if usage and (free_on_device := _free_on_device.get()):
        limit = min(limit, usage.get("pool_bytes", in_use) + free_on_device())
    return (limit - in_use) // 2
