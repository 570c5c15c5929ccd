"""The primitives of RASP-L: maps stand for an MLP, and `kqv` for a causal attention head.

Every function works along the last axis, so leading axes are a batch.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_rasp.exact.compiled import never_wraps
from jax_rasp.exact.eager import guarded
from jax_rasp.sequences import (
    INT32,
    Selection,
    Seq,
    SeqLike,
    as_sequence,
    as_sequences,
    is_traced,
    map_elements,
    namespace,
    require_int32,
)
from jax_rasp.symbols import overloadable
from stats.errors import InputError, require_choice

Predicate = Callable[[Any, Any], Any]

_LONGEST_MEAN = 2**14  # the sums of more 16-bit halves could wrap

equals, leq, lt, geq, gt = operator.eq, operator.le, operator.lt, operator.ge, operator.gt
COMPARISONS = (equals, leq, lt, geq, gt)
"""These are known to broadcast, so they need no loop over elements."""


def _apply_pairwise(func: Predicate, x: Seq, y: Seq, dtype: type) -> Any:
    if func in COMPARISONS:
        return func(x, y).astype(dtype)
    return map_elements(func, x, y, dtype=dtype)


@overloadable
def full(x: SeqLike, const: int) -> Seq:
    """`const` at every position of `x`."""
    x = as_sequence(x)
    is_small = isinstance(const, int) and abs(const) <= INT32.max
    if not is_small and not is_traced(const):
        require_int32(np.asarray(const))
    return guarded(namespace(x, const).full(x.shape, const, dtype=np.int32))


@overloadable
def indices(x: SeqLike) -> Seq:
    """The positions 0, 1, 2, ... of `x`."""
    x = as_sequence(x)
    positions = np.arange(x.shape[-1], dtype=np.int32)
    with never_wraps():
        return guarded(namespace(x).zeros_like(x) + positions)


@overloadable
def tok_map(x: SeqLike, func: Callable[[Any], Any]) -> Seq:
    """`func(x[i])` at each position, truncated to an integer."""
    return map_elements(func, as_sequence(x), dtype=np.int32)


@overloadable
def seq_map(x: SeqLike, y: SeqLike, func: Predicate) -> Seq:
    """`func(x[i], y[i])` at each position, truncated to an integer."""
    x, y = as_sequences(x, y)
    return guarded(_apply_pairwise(func, x, y, np.int32))


@overloadable
def select(k: SeqLike, q: SeqLike, pred: Predicate, causal: bool = True) -> Selection:
    """Row i marks the positions j <= i where `pred(k[j], q[i])` holds."""
    k, q = as_sequences(k, q)
    keys, queries = k[..., None, :], q[..., :, None]
    if not causal:
        return guarded(_apply_pairwise(pred, keys, queries, bool))
    visible = np.tri(k.shape[-1], dtype=bool)
    # A hidden key is swapped for the query's own, so `pred` never meets a pair from the future.
    keys = namespace(k).where(visible, keys, k[..., :, None])
    return guarded(_apply_pairwise(pred, keys, queries, bool) & visible)


@overloadable
def sel_width(A: Selection) -> Seq:
    """How many positions each row selects."""
    with never_wraps():
        return guarded(namespace(A).asarray(A, dtype=bool).sum(axis=-1, dtype=np.int32))


def _selected_values(A: Selection, v: SeqLike, filler: int) -> Any:
    """`v` laid along each row of `A`, with `filler` where it is not selected."""
    v = as_sequence(v)
    xp = namespace(A, v)
    A = xp.asarray(A, dtype=bool)
    if A.shape[-2:] != (v.shape[-1],) * 2:
        raise InputError(f"A selection of shape {A.shape} does not fit {v.shape[-1]} values.")
    return xp.where(A, v[..., None, :], np.int32(filler))


def _or_default(A: Selection, values: Seq, default: int) -> Seq:
    selects_any = namespace(A).asarray(A, dtype=bool).any(axis=-1)
    defaults = as_sequence(full(values, default))
    return guarded(namespace(values, default).where(selects_any, values, defaults))


@overloadable
def aggr_mean(A: Selection, v: SeqLike, default: int = 0) -> Seq:
    """The mean of the selected values, truncated toward zero; `default` if there are none."""
    if np.shape(A)[-1] > _LONGEST_MEAN:
        raise InputError(f"A mean takes sequences of up to {_LONGEST_MEAN:,} values.")
    values = _selected_values(A, v, 0)
    count = namespace(values).maximum(as_sequence(sel_width(A)), 1)
    with never_wraps():
        # Long division on 16-bit halves: a plain int32 sum of large values would overflow.
        high, carry = divmod((values >> 16).sum(axis=-1, dtype=np.int32), count)
        lows = (values & 0xFFFF).sum(axis=-1, dtype=np.int32)
        low, remainder = divmod((carry << 16) + lows, count)
        floor = (high << 16) + low
        mean = floor + ((floor < 0) & (remainder != 0))
    return _or_default(A, mean, default)


@overloadable
def aggr_max(A: Selection, v: SeqLike, default: int = 0) -> Seq:
    """The largest selected value; `default` if there is none."""
    return _or_default(A, _selected_values(A, v, INT32.min).max(-1, initial=INT32.min), default)


@overloadable
def aggr_min(A: Selection, v: SeqLike, default: int = 0) -> Seq:
    return _or_default(A, _selected_values(A, v, INT32.max).min(-1, initial=INT32.max), default)


def aggr(A: Selection, v: SeqLike, default: int = 0, reduction: str = "mean") -> Seq:
    """Reduce the selected values by their `mean`, `max` or `min`."""
    reductions = {"mean": aggr_mean, "max": aggr_max, "min": aggr_min}
    require_choice("reduction", reduction, reductions)
    return reductions[reduction](A, v, default)


def kqv(
    k: SeqLike, q: SeqLike, v: SeqLike, pred: Predicate, default: int = 0, reduction: str = "mean"
) -> Seq:
    """At position i, reduce `v[j]` over the j <= i where `pred(k[j], q[i])` holds.

    >>> kqv([3, 1, 2], [3, 1, 2], [3, 1, 2], gt, default=-1, reduction="min").tolist()
    [-1, 3, 3]
    """
    k, q, v = as_sequences(k, q, v)
    return aggr(select(k, q, pred), v, default=default, reduction=reduction)
