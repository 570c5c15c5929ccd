"""Choose the device that JAX computes on."""

import jax

from stats.errors import InputError


def choose_device(name: str = "auto") -> jax.Device:
    """`auto`, or a platform such as `cpu`, `cuda` or `tpu` with an optional `:index`."""
    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=None if name == "auto" else platform)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError) as error:
        raise InputError(
            f"JAX cannot use the device {name!r} here. Choose auto or cpu, "
            "or install the cuda or tpu extra."
        ) from error


def current_device() -> jax.Device:
    """Where JAX puts new arrays just now."""
    return jax.device_put(0).device


def memory_to_use() -> int:
    """Bytes that one job may keep on the current device: half of what is free, or 2 GB on a CPU."""
    usage = current_device().memory_stats() or {}
    return (usage.get("bytes_limit", 2**32) - usage.get("bytes_in_use", 0)) // 2
