"""RASP-L's selections and aggregations as attention heads with very large scores.

A softmax cannot select nothing, so a head falls back on position 0. That position always holds
BOS, so all that it holds is known in advance.
"""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from jaxtyping import Bool, Float

from jax_rasp.compiler.expressions import MAX_VALUES, SMALLER, Expression, Graph, combine, refuse
from jax_rasp.compiler.variables import Head, Linear, Steps, Variable
from jax_rasp.symbols import Symbol
from stats.errors import InputError

_STEP = 32.0  # between scores. Half of it leaves the loser a weight of 10⁻⁷.


def linear_in_one(sequence: Expression) -> tuple[Variable, np.ndarray]:
    """A variable, and the sequence's value for each of that variable's."""
    stored, positions = sequence.stored(), sequence.graph.positions
    if stored.variables:
        return stored.variables[0], stored.table
    return positions, np.full(len(positions), stored.table)


@dataclass(frozen=True, eq=False)
class Selection(Symbol):
    graph: Graph
    key: Variable
    query: Variable
    selects: Bool[np.ndarray, "query_value key_value"]

    @property
    def takes_start(self) -> Expression:
        """Whether position 0 is selected."""
        return Expression(self.graph, (self.query,), self.selects[:, self.key.start])

    @property
    def is_single(self) -> bool:
        """Whether no query can select two positions."""
        return self.key is self.graph.positions and self.selects.sum(axis=1).max() <= 1

    def _refuse(self, *_: Any) -> NoReturn:
        refuse("An operator on a selection")

    __and__ = __or__ = __xor__ = __invert__ = __mul__ = __array__ = _refuse


def _scores(
    selection: Selection, gain: float, at_start: Float[np.ndarray, " query_value"]
) -> tuple[Linear, Linear]:
    """Queries and keys whose product is `gain` where selected, plus `at_start` at position 0.
    The last feature is left to the caller."""
    kinds, kind_of_key = np.unique(selection.selects, axis=1, return_inverse=True)
    is_used = kinds.any(axis=0)
    queries, keys = Linear(is_used.sum() + 2), Linear(is_used.sum() + 2)
    by_query = np.column_stack([gain * kinds[:, is_used], at_start])
    if np.ptp(by_query, axis=0).any():
        queries.of(selection.query)[:, :-1] = by_query
    else:
        queries.bias[:-1] = by_query[0]
    keys.of(selection.key)[:, :-2] = np.eye(kinds.shape[1])[kind_of_key.ravel()][:, is_used]
    keys.of(selection.graph.positions)[0, -2] = 1
    return queries, keys


def extreme(selection: Selection, values: Expression, default: Any, *, largest: bool) -> Expression:
    """The largest or smallest selected value. The head ranks the values by its scores, and writes
    one more value, for position 0."""
    graph, (value, table) = values.graph, linear_in_one(values)
    distinct, codes = np.unique(table, return_inverse=True)
    ranks = codes if largest else codes.max() - codes
    if selection.is_single:
        ranks = np.zeros_like(codes)
    gain, takes_start = _STEP * (ranks.max() + 2), selection.selects[:, selection.key.start]
    # Selected, position 0 loses a tie. If not, it lies between the selected and the rest.
    fallback = gain - _STEP * (1 + ranks[value.start])
    queries, keys = _scores(selection, gain, np.where(takes_start, -_STEP / 2, fallback))
    written, one_hot = Linear(len(distinct) + 1), np.eye(len(distinct) + 1)
    written.of(graph.positions)[0] = one_hot[-1] - one_hot[codes[value.start]]
    if len(distinct) == 1:
        written.bias += one_hot[0]
    else:
        written.of(value)[...] += one_hot[codes]
    if ranks.any():
        queries.bias[-1] = _STEP
        keys.of(value)[:, -1] = ranks
    key = selection.key, selection.query, selection.selects.tobytes(), value, codes.tobytes()
    fresh = Variable(np.arange(len(written)), len(distinct), Head(queries, keys, written))
    found = graph.stored.setdefault((*key, largest), fresh)

    def result(code: np.ndarray, takes_start: np.ndarray, default: Any) -> np.ndarray:
        at_start = np.where(takes_start, values.start, default)
        return np.where(code == len(distinct), at_start, distinct.take(code, mode="clip"))

    return combine(result, Expression.of(graph, found), selection.takes_start, default)


def _rounded(
    head: Head, values: np.ndarray, start: int, lows: np.ndarray, highs: np.ndarray
) -> Variable:
    """Reads a head's real number. After the i-th of the `values`, it is never between `lows[i]`
    and `highs[i]`."""
    real, tests, one_hot = Variable(np.ones(1), 0, head), Linear(len(lows)), np.eye(len(values))
    tests.of(real)[0] = 1 / (highs - lows)
    tests.bias -= (highs + lows) / 2 / (highs - lows)
    return Variable(values, start, Steps(tests, np.diff(one_hot, axis=0), one_hot[0]))


def count(selection: Selection) -> Expression:
    """Position 0 always shares the weight with the m others, and so gets 1 / (m + 1) of it."""
    graph = selection.graph
    at_start = _STEP * ~selection.selects[:, selection.key.start]
    weight = Linear(1)
    weight.of(graph.positions)[0] = 1
    others = graph.positions.values[::-1]
    shares = 1 / (others + 1)
    head = Head(*_scores(selection, _STEP, at_start), weight)
    found = _rounded(head, others, len(others) - 1, shares[:-1], shares[1:])
    return Expression.of(graph, found) + selection.takes_start


def mean(selection: Selection, values: Expression, default: Any) -> Expression:
    graph, lowest, highest = values.graph, int(values.table.min()), int(values.table.max())
    if selection.is_single or lowest == highest:
        return extreme(selection, values, default, largest=True)
    if highest - lowest >= MAX_VALUES:
        raise InputError(
            f"A mean of values from {lowest:,} to {highest:,} does not fit: it can have up to "
            f"{MAX_VALUES:,} results. {SMALLER}"
        )

    def scaled(numbers: np.ndarray) -> np.ndarray:
        return 2 * (numbers - lowest) / (highest - lowest) - 1

    # A mean tolerates the least noise of all, so it reads a copy that an MLP has just restored.
    fresh, total = values.store(just_in_time=True), Linear(1)
    total.of(fresh)[:, 0] = scaled(fresh.values)
    head = Head(*_scores(selection, _STEP, np.zeros(len(selection.query))), total)
    # A mean of n values is a multiple of 1/n, and it is cut toward zero.
    results, gap = np.arange(lowest, highest + 1, dtype=np.int32), 1 / len(graph.positions)
    lows = np.where(results[1:] > 0, results[1:] - gap, results[:-1])
    found = _rounded(head, results, values.start - lowest, scaled(lows), scaled(lows + gap))
    selects_any = extreme(selection, Expression(graph, (), np.int32(1)), 0, largest=True)
    return combine(np.where, selects_any, Expression.of(graph, found), default)
