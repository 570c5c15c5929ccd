"""JAX beside another framework's model. It is imported only if some work needs it."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from stats.errors import InputError


class _Model(NamedTuple):
    device: str
    free_memory: Callable[[], int]


_model: ContextVar[_Model | None] = ContextVar("model", default=None)


@contextmanager
def beside_model(device: str, free_memory: Callable[[], int]) -> Iterator[None]:
    """Inside, large probes are fitted on the model's device, or on the CPU if JAX cannot use that.
    `free_memory` gives the bytes there that neither framework has taken."""
    # JAX would take three quarters of a GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    previous = _model.set(_Model(device, free_memory))
    try:
        yield
    finally:
        _model.reset(previous)


@contextmanager
def started() -> Iterator[None]:
    """Around work in JAX, which then heeds `beside_model`."""
    from jax_rasp.runtime import compiling, devices

    if (model := _model.get()) is None:
        yield
        return
    compiling.keep_compiled()
    try:
        chosen = devices.choose_devices(model.device)
    except InputError:
        chosen = devices.choose_devices("cpu")
    with devices.using(chosen), devices.sharing_memory(model.free_memory):
        yield


def spans_hosts() -> bool:
    """Beside a model, it works on one."""
    if _model.get():
        return False
    from jax_rasp.runtime import devices

    return devices.spans_hosts()
