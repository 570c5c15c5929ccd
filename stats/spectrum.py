"""Centring and decomposing a matrix without losing its weak directions to rounding."""

import numpy as np
from jaxtyping import Bool, Float

from stats.checks import Matrix

Singular = Float[np.ndarray, " component"]
Axes = Float[np.ndarray, "component width"]

# Each is a share of the largest singular value.
GRAM_ACCURATE = 1e-4  # a Gram matrix squares the ratio, so it has 8 digits left here
FINEST = 1e-11  # anything weaker may be the rounding of float64 itself

_ROUNDING_STEPS = 8  # computed values are off by a few steps of their type


def centre(x: Matrix) -> tuple[Matrix, Float[np.ndarray, " width"]]:
    """`x` less its mean row, and that mean.

    The first row is taken off first. That leaves a constant column at exactly zero, and keeps a
    large offset out of the sum.
    """
    centred = x - x[0]
    mean = centred.mean(axis=0)
    centred -= mean
    return centred, x[0] + mean


def numerical_rank(singular: Singular, precision: float = 1e-7) -> int:
    """How many of the descending singular values exceed `precision` times the first."""
    return int((singular > precision * singular[0]).sum())


def axes_by_gram(centred: Matrix, count: int | None = None) -> tuple[Singular, Axes]:
    """Falling singular values, and the unit axes of the first `count`: fast, but right only down
    to `GRAM_ACCURATE`."""
    if len(centred) < centred.shape[1]:
        squares, mixtures = np.linalg.eigh(centred @ centred.T)
        axes = np.ascontiguousarray(mixtures.T[::-1][:count]) @ centred
        lengths = np.linalg.norm(axes, axis=1, keepdims=True)
        axes /= np.where(lengths > 0, lengths, 1)
    else:
        squares, columns = np.linalg.eigh(centred.T @ centred)
        axes = columns.T[::-1][:count]
    return np.sqrt(squares[::-1].clip(min=0)), axes


def refined(centred: Matrix, singular: Singular, axes: Axes, count: int) -> tuple[Singular, Axes]:
    """The result of `axes_by_gram` if its first `count` are accurate, and otherwise an SVD's."""
    if singular[count - 1] > GRAM_ACCURATE * singular[0]:
        return singular, axes
    if len(centred) > centred.shape[1]:  # the triangle has the same axes, and far fewer rows
        centred = np.asarray(np.linalg.qr(centred, mode="r"))
    return np.linalg.svd(centred, full_matrices=False)[1:]


def rounding_of(x: np.ndarray) -> Float[np.ndarray, " width"]:
    """How far rounding may have moved each column's entries.

    Values that float32 holds exactly were probably computed in it, whatever their type is now.
    """
    with np.errstate(over="ignore"):
        is_single = x.dtype.kind == "f" and np.array_equal(x.astype(np.float32, copy=False), x)
    step = float(np.finfo(np.float32 if is_single else np.float64).eps)
    return _ROUNDING_STEPS * step * np.sqrt(np.square(x, dtype=np.float64).mean(axis=0))


def above_rounding(
    singular: Singular, axes: Axes, rounding: Float[np.ndarray, " width"], rows: int
) -> Bool[np.ndarray, " component"]:
    """Which axes hold more than the `rounding` of the columns that they draw on."""
    noise = np.linalg.norm(axes * rounding, axis=1) * np.sqrt(max(rows, len(rounding)))
    return singular > np.maximum(noise, FINEST * singular[0])
