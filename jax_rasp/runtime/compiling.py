"""Settings of JAX's compiler."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import jax

from jax_rasp.runtime.devices import current_device

# On small arrays, YNNPACK's kernels and threads inside an operation cost more than they save.
_SMALL_ARRAYS = {"xla_cpu_experimental_ynn_fusion_type": "", "xla_cpu_multi_thread_eigen": False}


@cache
def _is_known(option: str) -> bool:
    try:
        jax.jit(lambda: 0, compiler_options={option: _SMALL_ARRAYS[option]}).lower().compile()
    except jax.errors.JaxRuntimeError:  # XLA's options come and go between versions
        return False
    return True


def options_for_width(width: int) -> dict[str, Any]:
    """Compiler options that speed up a narrow model on a CPU, and none otherwise."""
    if current_device().platform != "cpu" or width > 64:
        return {}
    return {option: value for option, value in _SMALL_ARRAYS.items() if _is_known(option)}


def keep_compiled() -> None:
    """Turn on JAX's compilation cache in the user's cache folder, unless they chose a folder."""
    if jax.config.jax_compilation_cache_dir:  # type: ignore[attr-defined]
        return
    with suppress(OSError, RuntimeError):  # without a writable home, only time is lost
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "subspan"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder / "compiled"))
            jax.config.update("jax_compilation_cache_max_size", 2**30)
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
