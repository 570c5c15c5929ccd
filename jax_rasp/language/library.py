"""The RASP-L library of Zhou et al., "What Algorithms can Transformers Learn?".

Each function can be written with the core alone. Where a scan or a gather gives the same values
without a square selection, that is used instead.
"""

import jax
import numpy as np

from jax_rasp.exact.compiled import never_wraps
from jax_rasp.exact.eager import guarded
from jax_rasp.language.core import equals, full, indices, kqv, sel_width, select
from jax_rasp.sequences import Seq, SeqLike, as_sequence, as_sequences, namespace
from jax_rasp.symbols import overloadable


@overloadable
def index_select(x: SeqLike, idx: SeqLike, default: int = 0) -> Seq:
    """`x[idx[i]]` where `0 <= idx[i] <= i`, else `default`."""
    x, idx = as_sequences(x, idx)
    visible = (idx >= 0) & (idx <= np.arange(x.shape[-1], dtype=np.int32))
    with never_wraps():
        gathered = namespace(x).take_along_axis(x, idx * visible, axis=-1)
    return where(visible, gathered, full(x, default))


def shift_right(x: SeqLike, n: int, default: int = 0) -> Seq:
    """The value `n` positions back, or `default` before the start."""
    return index_select(x, indices(x) - n, default=default)


@overloadable
def cumsum(bool_array: SeqLike) -> Seq:
    """How many values so far are not zero."""
    counted = as_sequence(bool_array) != 0
    with never_wraps():
        return guarded(counted.cumsum(axis=-1, dtype=np.int32))


@overloadable
def where(condition: SeqLike, x_if: SeqLike, y_else: SeqLike) -> Seq:
    """`x_if` where `condition` is not zero, else `y_else`."""
    condition, x_if, y_else = as_sequences(condition, x_if, y_else)
    return guarded(namespace(condition).where(condition != 0, x_if, y_else))


def mask(x: SeqLike, bool_mask: SeqLike, mask_val: int = 0) -> Seq:
    """`x` where `bool_mask` is not zero, else `mask_val`."""
    return where(bool_mask, x, full(x, mask_val))


@overloadable
def maximum(x: SeqLike) -> Seq:
    """The largest value so far."""
    x = as_sequence(x)
    if isinstance(x, jax.Array):
        return jax.lax.cummax(x, axis=x.ndim - 1)
    return guarded(np.maximum.accumulate(x, axis=-1))


def minimum(x: SeqLike) -> Seq:
    """The smallest value so far."""
    return ~maximum(~as_sequence(x))  # reverses the order like negation, and cannot overflow


def argmax(x: SeqLike) -> Seq:
    """The position of the largest value so far; the latest one on a tie."""
    return lasts(x, maximum(x))


def argmin(x: SeqLike) -> Seq:
    """The position of the smallest value so far; the latest one on a tie."""
    return lasts(x, minimum(x))


def num_prev(x: SeqLike, queries: SeqLike) -> Seq:
    """How many values so far equal `queries[i]`."""
    return sel_width(select(x, queries, equals))


def has_seen(x: SeqLike, queries: SeqLike) -> Seq:
    """1 where some value so far equals `queries[i]`, else 0."""
    return guarded(as_sequence(num_prev(x, queries) > 0))


def firsts(x: SeqLike, queries: SeqLike, default: int = -1) -> Seq:
    """The first position so far that holds `queries[i]`, else `default`."""
    return kqv(x, queries, indices(x), equals, default=default, reduction="min")


def lasts(x: SeqLike, queries: SeqLike, default: int = -1) -> Seq:
    """The last position so far that holds `queries[i]`, else `default`."""
    return kqv(x, queries, indices(x), equals, default=default, reduction="max")


def first_true(x: SeqLike, default: int = -1) -> Seq:
    """The position of the first value that is not zero, and `default` before it."""
    seen = cumsum(x) > 0
    return mask(cumsum(~seen), seen, default)


def mode(x: SeqLike) -> Seq:
    """The commonest value so far; on a tie, the one that reached that count last."""
    return index_select(x, argmax(num_prev(x, x)))


def binary_mode(x: SeqLike) -> Seq:
    """1 where ones so far outnumber zeros, else 0."""
    x = as_sequence(x)
    return guarded(as_sequence(cumsum(x == 1) > cumsum(x == 0)))


def induct_kqv(
    k: SeqLike, q: SeqLike, v: SeqLike, offset: int, default: int = 0, null_val: int = -999
) -> Seq:
    """`v` at `offset` positions after the first place where `k` holds `q[i]`.

    `null_val` must be negative and occur in neither `k` nor `q`.

    >>> induct([7, 8, 9, 7], [7, 8, 9, 7], 1, default=-1).tolist()
    [-1, -1, -1, 8]
    """
    earlier_keys = shift_right(k, offset, default=null_val)
    return index_select(v, firsts(earlier_keys, q, default=null_val), default=default)


def induct(k: SeqLike, q: SeqLike, offset: int, default: int = 0, null_val: int = -999) -> Seq:
    """`induct_kqv` with the keys as values."""
    return induct_kqv(k, q, k, offset, default=default, null_val=null_val)


def induct_prev(k: SeqLike, q: SeqLike, offset: int, default: int = 0, null_val: int = -999) -> Seq:
    """`induct` for a negative `offset`: a value from before the first match."""
    return index_select(k, firsts(k, q, default=null_val) + offset, default=default)
