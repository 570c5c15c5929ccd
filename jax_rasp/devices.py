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
