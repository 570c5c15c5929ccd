"""Probes of few rows, by Newton's method in NumPy: sooner done than JAX is imported.

The best weights are a mixture of the fitted rows, so the unknowns are the rows' shares in it, and
the width does not matter.
"""

from collections.abc import Iterator

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.linalg import helmert
from scipy.special import log_softmax
from threadpoolctl import threadpool_limits

from jax_rasp.probes.axes import Fit, Problem, layer_of, scale_of

_MOST_UNKNOWNS = 320
_WEAKEST = 1e-9  # the shares grow as the penalty's inverse, and their sums would drown in rounding
_TOLERANCE = 1e-7
_HALVINGS = 30
_LAYERS_AT_ONCE = 16

Points = Float[np.ndarray, "layer row_and_bias contrast"]
"""Adding one number to all the logits changes nothing, so the contrasts are one fewer."""


def is_small(rows: int, classes: int, weakest: float) -> bool:
    return 0 < rows * (classes - 1) <= _MOST_UNKNOWNS and weakest >= _WEAKEST


class _Problems:
    """One for each layer, on the same rows."""

    def __init__(
        self,
        gram: Float[np.ndarray, "layer row row"],
        codes: Int[np.ndarray, " row"],
        contrasts: Float[np.ndarray, "contrast label"],
    ) -> None:
        self._design = np.pad(gram, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        self._labels, self._contrasts = np.eye(contrasts.shape[1])[codes], contrasts

    def _log_probabilities(self, points: Points) -> Float[np.ndarray, "layer row label"]:
        return log_softmax(self._design @ points @ self._contrasts, axis=2)

    def _loss(self, points: Points, penalty: float) -> Float[np.ndarray, " layer"]:
        """Summed over the rows."""
        shares = points[:, :-1]
        squares = (shares * (self._design[..., :-1] @ shares)).sum(axis=(1, 2))
        likelihood = (self._labels * self._log_probabilities(points)).sum(axis=(1, 2))
        return penalty / 2 * squares - likelihood

    def _step(self, points: Points, penalty: float) -> tuple[Points, Float[np.ndarray, " layer"]]:
        """Newton's, and the gain that it promises. At the minimum, each row's error cancels its
        share times the penalty, and the shares add up to 0, since the bias is free."""
        (layers, rows, _), contrasts = self._design.shape, self._contrasts
        chances = np.exp(self._log_probabilities(points))
        means, count = chances @ contrasts.T, len(contrasts)
        curvature = np.einsum("lnc,ac,bc->lnab", chances, contrasts, contrasts)
        curvature -= means[..., None] * means[..., None, :]
        matrix = np.zeros((layers, rows + 1, count, rows + 1, count))
        matrix[:, :-1] = curvature[:, :, :, None] * self._design[:, :, None, :, None]
        matrix[:, -1, :, :-1] = np.eye(count)[:, None]
        matrix = matrix.reshape(layers, (rows + 1) * count, -1)
        matrix[:, range(rows * count), range(rows * count)] += penalty
        errors, shares = means - self._labels @ contrasts.T, points[:, :-1]
        unmet = np.hstack([errors + penalty * shares, shares.sum(axis=1, keepdims=True)])
        step = -np.linalg.solve(matrix, unmet.reshape(layers, -1, 1)).reshape(points.shape)
        return step, -(unmet[:, :-1] * (self._design @ step)).sum(axis=(1, 2)) / 2

    def minimise(
        self, points: Points, strength: float, rounds: int
    ) -> tuple[Points, Bool[np.ndarray, " layer"]]:
        rows = len(self._labels)
        penalty, loss = rows * strength, self._loss(points, rows * strength)
        for _ in range(rounds):
            step, gain = self._step(points, penalty)
            if (is_done := gain <= _TOLERANCE * np.maximum(loss, 1e-2 * rows)).all():
                break
            step[is_done] = 0
            for _ in range(_HALVINGS):
                tried = self._loss(points + step, penalty)
                if not (is_worse := tried > loss).any():
                    break
                step[is_worse] /= 2
            points, loss = points + step, tried
        return points, is_done


def _fit_scaled(
    x: Float[np.ndarray, "layer row width"],
    codes: Int[np.ndarray, " row"],
    fitted: Bool[np.ndarray, "seed row"],
    strengths: Float[np.ndarray, " strength"],
    rounds: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Weights, biases and convergence, by layer, seed and strength."""
    contrasts, shape = helmert(codes.max() + 1), (len(x), len(fitted), len(strengths))
    shares = np.zeros((*shape, contrasts.shape[1], x.shape[1]))
    biases, converged = np.zeros(shares.shape[:-1]), np.zeros(shape, bool)
    with threadpool_limits(1, "blas"):  # threads slow down factorisations this small
        gram = x @ x.swapaxes(1, 2)
        for seed, rows in enumerate(fitted):
            problems = _Problems(gram[:, rows][:, :, rows], codes[rows], contrasts)
            points = np.zeros((len(x), rows.sum() + 1, len(contrasts)))
            for at in np.argsort(-strengths):  # each starts from a stronger one's minimum
                points, is_done = problems.minimise(points, strengths[at], rounds)
                by_label = (points @ contrasts).swapaxes(1, 2)
                shares[:, seed, at][..., rows] = by_label[..., :-1]
                biases[:, seed, at], converged[:, seed, at] = by_label[..., -1], is_done
        return shares @ x[:, None, None], biases, converged


def fit_directly(problem: Problem) -> Iterator[Fit]:
    x, codes, fitted, strengths, standardise, max_iterations = problem
    for first in range(0, x.shape[1], _LAYERS_AT_ONCE):
        some = [layer_of(x, at) for at in range(x.shape[1])[first : first + _LAYERS_AT_ONCE]]
        scales = np.stack([scale_of(rows, standardise) for rows in some])
        means = np.mean(some, axis=1)
        scaled = (some - means[:, None]) * scales[:, None]
        weights, biases, converged = _fit_scaled(scaled, codes, fitted, strengths, max_iterations)
        weights *= scales[:, None, None, None]
        biases -= np.einsum("lsrcw,lw->lsrc", weights, means)
        yield Fit(weights, biases, converged, scales)
