"""What RASP-L accepts as a sequence, and which array library computes with it.

Lists and NumPy arrays are computed at once in NumPy, so that an eager program compiles nothing.
JAX arrays and tracers are computed in JAX. Every operation is written once, for both.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from stats.errors import InputError

Array: TypeAlias = jax.Array | np.ndarray
Seq: TypeAlias = Int[Array, "*batch seq"]
Selection: TypeAlias = Bool[Array, "*batch query key"]
SeqLike: TypeAlias = Any  # a list, NumPy array or JAX array of integers or booleans

INT32 = np.iinfo(np.int32)


def namespace(*arrays: object) -> ModuleType:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def as_sequence(x: SeqLike) -> Seq:
    """Widen booleans and narrow integers to int32, so that negation and defaults are safe."""
    if not isinstance(x, jax.Array):
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise InputError("The sequences of a batch must have the same length.") from error
    if x.ndim == 0:
        raise InputError(f"Expected a sequence, got the scalar {x}. Use full(x, value).")
    if isinstance(x, np.ndarray):
        _require_int32(x)
    elif jnp.issubdtype(x.dtype, jnp.inexact):
        raise InputError(f"RASP-L values are integers, not {x.dtype}.")
    return x.astype(np.int32)


def as_sequences(*inputs: SeqLike) -> list[Seq]:
    """Convert several sequences to one array library and one shape."""
    arrays = [as_sequence(x) for x in inputs]
    lengths = [array.shape[-1] for array in arrays]
    if len(set(lengths)) > 1:
        raise InputError(f"Sequences must have the same length, but have lengths {lengths}.")
    return list(namespace(*arrays).broadcast_arrays(*arrays))


def _require_int32(x: np.ndarray) -> None:
    if x.size == 0 or x.dtype == bool:
        return
    if x.dtype.kind not in "iuf" or (x.dtype.kind == "f" and (x != np.trunc(x)).any()):
        raise InputError(f"RASP-L values are integers, not {x.dtype}.")
    if x.min() < INT32.min or x.max() > INT32.max:
        raise InputError("RASP-L values must fit in 32 bits.")


def map_elements(func: Callable[..., Any], *arrays: Array, dtype: type) -> Array:
    """Apply a function of scalars to every element of the broadcast arrays.

    Under JAX, a function that cannot be traced (it uses `if`, `and`, `max` or a dictionary)
    runs on the host instead, which is slower and gives the same values.
    """

    def on_host(*values: Any) -> np.ndarray:
        elements = np.broadcast(*(np.asarray(value) for value in values))
        results = np.array([func(*scalars) for scalars in elements]).reshape(elements.shape)
        if dtype is not bool and results.dtype.kind != "b":
            _require_int32(np.trunc(results))
        return results.astype(dtype)

    if namespace(*arrays) is np:
        return on_host(*arrays)
    shape = np.broadcast_shapes(*(array.shape for array in arrays))
    try:
        return jnp.vectorize(lambda *scalars: jnp.asarray(func(*scalars)).astype(dtype))(*arrays)
    except (TypeError, IndexError):  # JAX's tracing errors derive from these
        result = jax.ShapeDtypeStruct(shape, dtype)
        return jax.pure_callback(on_host, result, *arrays, vmap_method="broadcast_all")
