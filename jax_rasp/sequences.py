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

from jax_rasp.exact.compiled import exactly
from jax_rasp.exact.eager import TOO_LARGE, Whole, guarded, refusing_overflow
from jax_rasp.symbols import overloadable
from stats.errors import InputError

Array: TypeAlias = jax.Array | np.ndarray
Seq: TypeAlias = Int[Array, "*batch seq"]
Selection: TypeAlias = Bool[Array, "*batch query key"]
SeqLike: TypeAlias = Any  # a list, NumPy array or JAX array of integers or booleans

INT32 = np.iinfo(np.int32)


def namespace(*arrays: object) -> ModuleType:
    for array in arrays:
        if not isinstance(array, np.ndarray) and isinstance(array, jax.Array):  # a slow test
            return jnp
    return np


def is_traced(*arrays: object) -> bool:
    """Whether any of them stands for a value inside `jax.jit` or `jax.vmap`."""
    return any(isinstance(array, jax.core.Tracer) for array in arrays)


@overloadable
def as_sequence(x: SeqLike) -> Seq:
    """A copy in int32. Booleans and narrow integers are widened, so that negation is safe."""
    if isinstance(x, np.ndarray) and x.ndim and x.dtype in (np.int32, bool):
        return np.array(x, np.int32)  # nearly every call of an eager program
    if not isinstance(x, jax.Array):
        try:
            x = np.asarray(x)
        except ValueError as error:
            raise InputError("The sequences of a batch must have the same length.") from error
    if x.ndim == 0:
        raise InputError(f"Expected a sequence, got the scalar {x}. Use full(x, value).")
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact):
        raise InputError(f"RASP-L values are integers, not {x.dtype}.")
    if not is_traced(x) and not np.can_cast(x.dtype, np.int32):
        require_int32(np.asarray(x))
    return x.astype(np.int32)


@overloadable
def as_sequences(*inputs: SeqLike) -> list[Seq]:
    """Convert several sequences to one array library and one shape."""
    arrays = [as_sequence(x) for x in inputs]
    xp = namespace(*arrays)
    if xp is np and len({array.shape for array in arrays}) == 1:
        return arrays
    lengths = [array.shape[-1] for array in arrays]
    if len(set(lengths)) > 1:
        raise InputError(f"Sequences must have the same length, but have lengths {lengths}.")
    return list(xp.broadcast_arrays(*arrays))


def require_int32(x: np.ndarray) -> None:
    if x.size == 0 or x.dtype == bool:
        return
    if x.dtype == object and all(isinstance(value, int) for value in x.flat):
        raise InputError(TOO_LARGE)  # NumPy keeps integers past 64 bits as objects
    if x.dtype.kind not in "iuf" or (x.dtype.kind == "f" and (x != np.trunc(x)).any()):
        raise InputError(f"RASP-L values are integers, not {x.dtype}.")
    if float(x.min()) < INT32.min or float(x.max()) > INT32.max:
        raise InputError(TOO_LARGE)


def map_elements(func: Callable[..., Any], *arrays: Array, dtype: type) -> Array:
    """Apply a function of scalars to every element of the broadcast arrays.

    Its working is exact at any size. Under JAX, a function that passes 32 bits, uses floats or
    cannot be traced (it uses `if`, `and`, `max` or a dictionary) runs on the host instead.
    """
    shape = np.broadcast_shapes(*(array.shape for array in arrays))

    def on_host(*values: Any) -> np.ndarray:
        elements = np.broadcast(*(np.asarray(value) for value in values))
        convert = bool if dtype is bool else int
        with refusing_overflow():
            results = np.array([convert(func(*map(Whole, scalars))) for scalars in elements])
        require_int32(results)
        return results.astype(dtype).reshape(shape)

    if not is_traced(*arrays):
        return guarded(namespace(*arrays).asarray(on_host(*arrays)))
    compiled = jnp.vectorize(lambda *scalars: jnp.asarray(func(*scalars)).astype(dtype))
    return exactly(compiled, on_host, jax.ShapeDtypeStruct(shape, dtype), *arrays)
