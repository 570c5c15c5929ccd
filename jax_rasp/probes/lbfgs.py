"""L-BFGS on many convex problems at once.

Each round evaluates every problem at one trial point, and a problem whose trial was worse tries a
shorter step in the next round. With no line search inside a round, the problems stay in step, and
the objective may stream its data from the host. Optax's L-BFGS needs it inside one compiled call.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jax_rasp.runtime.devices import place

MEMORY = 8
_ROUNDS_IN_FLIGHT = 5  # the host asks whether all have converged no more often than this

Points = Float[Array, "problem parameter"]
Values = Float[Array, " problem"]
Totals = tuple[Values, Points]
"""Each problem's value and gradient."""


class _State(NamedTuple):
    point: Points
    value: Values
    gradient: Points
    trial: Points
    step: Values
    moves: Float[Array, "memory problem parameter"]
    changes: Float[Array, "memory problem parameter"]
    inverse_curvatures: Float[Array, "memory problem"]
    calm_rounds: Int[Array, " problem"]


@jax.jit
def _initial_state(start: Points) -> _State:
    values = jnp.zeros(len(start))
    history = jnp.zeros((MEMORY, *start.shape))
    return _State(
        point=start,
        value=values + jnp.inf,
        gradient=jnp.zeros_like(start),
        trial=start,
        step=values + 1,
        moves=history,
        changes=history,
        inverse_curvatures=history[..., 0],
        calm_rounds=values.astype(jnp.int32),
    )


def _dot(a: Points, b: Points) -> Float[Array, "problem 1"]:
    return (a * b).sum(axis=-1, keepdims=True)


def _direction(state: _State, newest: Array, scales: Points) -> Points:
    """The two-loop recursion, from a diagonal guess at the inverse Hessian."""

    def pair(age: Array | int) -> tuple[Points, Points, Array]:
        slot = (newest - age) % MEMORY
        return state.moves[slot], state.changes[slot], state.inverse_curvatures[slot][:, None]

    def backward(q: Points, age: Array) -> tuple[Points, Array]:
        move, change, inverse = pair(age)
        weight = inverse * _dot(move, q)
        return q - weight * change, weight

    def forward(q: Points, age_and_weight: tuple[Array, Array]) -> tuple[Points, None]:
        age, weight = age_and_weight
        move, change, inverse = pair(age)
        return q + (weight - inverse * _dot(change, q)) * move, None

    ages = jnp.arange(MEMORY)
    q, weights = jax.lax.scan(backward, state.gradient, ages)
    _, change, inverse = pair(0)
    stretch = jnp.where(inverse > 0, 1 / (inverse * _dot(change, scales * change)), 1)
    return -jax.lax.scan(forward, stretch * scales * q, (ages, weights), reverse=True)[0]


@partial(jax.jit, donate_argnums=0)
def _advance(
    state: _State, value: Values, gradient: Points, scales: Points, round_: int, tolerance: float
) -> _State:
    move, change = state.trial - state.point, gradient - state.gradient
    # The problems are convex, so even a rejected trial tells the curvature.
    curvature = _dot(move, change)[:, 0]
    slot = jnp.asarray(round_) % MEMORY
    active = state.calm_rounds < 2
    accepted = active & (value <= state.value * (1 + 1e-6))  # float32 cannot tell closer values
    state = state._replace(
        point=jnp.where(accepted[:, None], state.trial, state.point),
        value=jnp.where(accepted, value, state.value),
        gradient=jnp.where(accepted[:, None], gradient, state.gradient),
        step=jnp.where(accepted, jnp.minimum(1, 4 * state.step), state.step / 2),
        moves=state.moves.at[slot].set(move),
        changes=state.changes.at[slot].set(change),
        inverse_curvatures=state.inverse_curvatures.at[slot].set(
            jnp.where(curvature > 1e-20, 1 / curvature, 0)
        ),
    )
    direction = _direction(state, slot, scales)
    expected_gain = -_dot(state.gradient, direction)[:, 0] / 2
    calm = ~active | (expected_gain <= tolerance * jnp.maximum(state.value, 1e-4))
    return state._replace(
        trial=state.point + (active * state.step)[:, None] * direction,
        calm_rounds=jnp.where(calm, state.calm_rounds + 1, 0),
    )


def minimise(
    objective: Callable[[Points, Bool[np.ndarray, " problem"]], Totals],
    start: Float[np.ndarray, "problem parameter"],
    scales: Float[np.ndarray, "problem parameter"],
    *,
    tolerance: float,
    max_rounds: int,
) -> tuple[Float[np.ndarray, "problem parameter"], Bool[np.ndarray, " problem"]]:
    """Minimise positive convex functions. `objective(points, active)` gives their values and
    gradients, and may return anything finite for a problem that is not active.

    `scales` guesses the diagonal of each inverse Hessian. The result is each problem's last
    accepted point, and whether it converged there: twice running, the next step promised less than
    `tolerance` of its value.
    """
    diagonal = place(scales)
    state = _initial_state(place(start))
    active = np.ones(len(start), dtype=bool)
    for round_ in range(1, max_rounds + 1):
        state = _advance(state, *objective(state.trial, active), diagonal, round_, tolerance)
        if round_ % _ROUNDS_IN_FLIGHT == 0 or round_ == max_rounds:
            active = np.asarray(state.calm_rounds) < 2
            if not active.any():
                break
    return np.asarray(state.point), ~active
