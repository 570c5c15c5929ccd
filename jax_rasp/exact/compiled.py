"""Compile integer arithmetic together with a check that none of it wrapped.

The check only decides whether the compiled values can be used. If they cannot, the eager
interpreter computes them, and it is exact or refuses.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, Bool, PyTree

Flag = Bool[Array, ""]

# Each of these can wrap, and is repeated in floats to see whether it did.
_GROWING = {
    *("add", "sub", "mul", "div", "neg", "abs", "square", "integer_pow"),
    *("reduce_sum", "reduce_prod", "cumsum", "cumprod", "dot_general"),
}
_BOUNDED = {
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "sign", "rem"),
    *("shift_right_arithmetic", "shift_right_logical", "max", "min", "clamp", "select_n"),
    *("reduce_max", "reduce_min", "reduce_and", "reduce_or", "cummax", "cummin"),
    *("argmax", "argmin", "sort", "iota", "copy", "stop_gradient", "broadcast_in_dim"),
    *("reshape", "squeeze", "transpose", "rev", "pad", "concatenate", "stack", "split", "tile"),
    *("slice", "dynamic_slice", "gather"),
}
_TRUSTED = "never_wraps"

_checking: ContextVar[bool] = ContextVar("checking", default=False)


class Unchecked(Exception):
    """A function does something whose compiled result could differ from its eager one."""


def never_wraps() -> AbstractContextManager[None]:
    """Spares the operations inside it their check, which on a square selection is costly."""
    return jax.named_scope(_TRUSTED)


def _differs(estimate: Array, result: Array) -> Flag:
    """A result that wrapped is wrong by a multiple of 2**bits, which is far more than rounding."""
    bits = 8 * result.dtype.itemsize
    return ~(abs(estimate - result.astype(jnp.float32)) < 2.0 ** (bits - 1)).all()


def _bind(step: JaxprEqn, operands: Sequence[Any], changes: dict[str, Any]) -> list[Array]:
    results = step.primitive.bind(*operands, **(step.params | changes))
    return results if step.primitive.multiple_results else [results]


def _run_step(step: JaxprEqn, operands: Sequence[Any], flags: list[Flag]) -> list[Array]:
    name = step.primitive.name
    if _TRUSTED in str(step.source_info.name_stack):
        return _bind(step, operands, {})
    if name == "jit":
        return _run(step.params["jaxpr"], operands, flags)
    if name not in {*_GROWING, *_BOUNDED, "shift_left", "convert_element_type"}:
        raise Unchecked(name)
    results = _bind(step, operands, {})
    if any(jnp.issubdtype(result.dtype, jnp.inexact) for result in results):
        raise Unchecked("JAX's floats are narrower than NumPy's")
    if name in _BOUNDED or results[0].dtype == bool:
        return results
    if name == "convert_element_type" and np.can_cast(jnp.result_type(*operands), results[0].dtype):
        return results
    floats = [jnp.asarray(operand).astype(jnp.float32) for operand in operands]
    if name == "convert_element_type":
        estimate = floats[0]
    elif name == "shift_left":
        estimate = floats[0] * 2 ** floats[1]
    else:
        dtypes = {"preferred_element_type", "out_dtype"} & set(step.params)
        (estimate,) = _bind(step, floats, dict.fromkeys(dtypes))
    flags.append(_differs(estimate, results[0]))
    return results


def _run(steps: ClosedJaxpr, inputs: Sequence[Any], flags: list[Flag]) -> list[Array]:
    """Evaluate `steps`, and add to `flags` whether each operation wrapped."""
    given = [*steps.jaxpr.constvars, *steps.jaxpr.invars]
    values = dict(zip(given, [*steps.consts, *inputs], strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [atom.val if isinstance(atom, Literal) else values[atom] for atom in atoms]

    for step in steps.jaxpr.eqns:
        values.update(zip(step.outvars, _run_step(step, read(step.invars), flags), strict=True))
    return read(steps.jaxpr.outvars)


def _has_wide_constant(function: Callable[..., PyTree], arguments: Sequence[PyTree]) -> bool:
    """JAX cuts a 64-bit NumPy constant to 32 bits before any operation sees it."""
    with jax.enable_x64():
        steps = jax.make_jaxpr(function)(*arguments)
    atoms = [atom for step in steps.jaxpr.eqns for atom in step.invars]
    constants = [*steps.consts, *(atom.val for atom in atoms if isinstance(atom, Literal))]
    arrays = [np.asarray(each) for each in constants if not isinstance(each, jax.core.Tracer)]
    return any(
        array.dtype.kind in "iu" and (array != array.astype(np.int32)).any() for array in arrays
    )


def with_check(function: Callable[..., PyTree], *arguments: PyTree) -> tuple[PyTree, Flag]:
    """`function(*arguments)` in JAX, and whether any of its arithmetic wrapped or divided by zero.

    Raises `Unchecked` if it cannot be traced, or uses floats, loops or host callbacks.
    """
    previous = _checking.set(True)
    try:
        steps, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        is_wide = _has_wide_constant(function, arguments)
    except Exception as error:  # a program may be any Python, and refuse a tracer in any way
        raise Unchecked("it cannot be traced") from error
    finally:
        _checking.reset(previous)
    if is_wide:
        raise Unchecked("a constant needs more than 32 bits")
    flags = [jnp.asarray(False)]
    results = _run(steps, jax.tree.leaves(arguments), flags)
    return jax.tree.unflatten(jax.tree.structure(shapes), results), jnp.stack(flags).any()


def exactly(
    function: Callable[..., PyTree],
    on_host: Callable[..., PyTree],
    shapes: PyTree,
    *arguments: PyTree,
) -> PyTree:
    """Inside a JAX transformation: `function` where it is exact, and else the eager `on_host`."""
    if _checking.get():  # an enclosing `with_check` sees these operations too
        return function(*arguments)

    def call_host() -> PyTree:
        return jax.pure_callback(on_host, shapes, *arguments, vmap_method="sequential")

    try:
        values, wrapped = with_check(function, *arguments)
    except Unchecked:
        return call_host()
    return jax.lax.cond(wrapped, call_host, lambda: values)
