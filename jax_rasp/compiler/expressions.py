"""A sequence as a table over the values of a few variables. Maps compose without any layer."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from jax_rasp.compiler.lookups import Box, boxes, lookup
from jax_rasp.compiler.variables import Variable
from jax_rasp.exact.eager import guarded
from jax_rasp.symbols import Symbol
from stats.errors import InputError

MAX_VALUES = 2000
SMALLER = "Lower vocab_size or the lengths, or give the program's values a narrower range."

_MAX_CELLS = 4_000_000
_MAX_BOXES = 20_000
# Past these, a part of a map gets a layer of its own.
_FUSED_CELLS = 200_000
_FUSED_BOXES = 160


def refuse(what: str) -> NoReturn:
    raise InputError(
        f"{what} cannot be compiled. Use the functions of jax_rasp.rasp, and Python's operators "
        "on sequences."
    )


@dataclass(frozen=True)
class Graph:
    """What one program has built so far."""

    tokens: Variable
    positions: Variable
    named: dict[str, Variable] = field(default_factory=dict)
    stored: dict[Hashable, Variable] = field(default_factory=dict)
    """By what computes it, so that nothing is computed twice."""


class Expression(Symbol, NDArrayOperatorsMixin):
    """`table` has an axis for each of the `variables`."""

    def __init__(self, graph: Graph, variables: tuple[Variable, ...], table: Any) -> None:
        table = np.asarray(table)
        matters = [(table != table.take([0], axis)).any() for axis in range(table.ndim)]
        self.graph = graph
        self.variables = tuple(one for one, kept in zip(variables, matters, strict=True) if kept)
        self.table = np.asarray(table[tuple(slice(None) if kept else 0 for kept in matters)])

    @classmethod
    def of(cls, graph: Graph, variable: Variable) -> "Expression":
        return cls(graph, (variable,), variable.values)

    @property
    def start(self) -> Any:
        """Its value at position 0."""
        return self.table[tuple(variable.start for variable in self.variables)]

    @cached_property
    def _values_and_codes(self) -> tuple[np.ndarray, np.ndarray]:
        values, codes = np.unique(self.table, return_inverse=True)
        return values, codes.reshape(self.table.shape)

    def boxes(self, most: int) -> list[Box] | None:
        return boxes(self._values_and_codes[1], most)

    def store(self, *, just_in_time: bool = False) -> Variable:
        """A new variable, which an MLP writes."""
        values, codes = self._values_and_codes
        found = self.boxes(_MAX_BOXES)
        if found is None or len(values) > MAX_VALUES:
            raise InputError(
                f"A map from {_sizes(self.variables)} values to {len(values):,} does not fit: the "
                f"limits are {_MAX_BOXES:,} cases and {MAX_VALUES:,} results. {SMALLER}"
            )
        steps = lookup(self.variables, codes, found, just_in_time=just_in_time)
        return Variable(values, int(np.searchsorted(values, self.start)), steps)

    def stored(self) -> "Expression":
        """The same sequence as a function of one variable at most, which is linear in it."""
        if len(self.variables) < 2:
            return self
        key = self.variables, self.table.tobytes()
        if key not in self.graph.stored:
            self.graph.stored[key] = self.store()
        return Expression.of(self.graph, self.graph.stored[key])

    def along(self, variables: tuple[Variable, ...]) -> np.ndarray:
        """The table, ready to broadcast over more variables."""
        order = np.argsort([variables.index(variable) for variable in self.variables])
        shape = [len(variable) if variable in self.variables else 1 for variable in variables]
        return self.table.transpose(order.tolist()).reshape(shape)

    def astype(self, dtype: Any) -> "Expression":
        return combine(lambda values: values.astype(dtype), self)

    def copy(self) -> "Expression":
        return self

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **named: Any) -> Any:
        if ufunc is np.divmod:
            return combine(np.floor_divide, *operands), combine(np.remainder, *operands)
        # `x += 1` names an output, and makes a new sequence all the same.
        if method != "__call__" or ufunc.signature or named.keys() - {"out"}:
            refuse(f"np.{ufunc.__name__}.{method}")
        return combine(ufunc, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, named: Any) -> Any:
        if function not in (np.where, np.clip) or named or len(operands) != 3:
            refuse(f"np.{function.__name__}")
        return combine(function, *operands)

    def __array__(self, dtype: Any = None, copy: Any = None) -> NoReturn:
        refuse("A sequence that is used as an array")

    def __getitem__(self, index: Any) -> NoReturn:
        refuse("Indexing a sequence")

    def __len__(self) -> NoReturn:
        refuse("The length or truth of a whole sequence")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        refuse(f"The .{name} of a sequence")


def _sizes(variables: tuple[Variable, ...]) -> str:
    return " × ".join(f"{len(variable):,}" for variable in variables)


def _tabulate(
    function: Callable[..., Any], operands: tuple[Any, ...], variables: tuple[Variable, ...]
) -> np.ndarray:
    # With a leading axis, even a constant is an array, and has the eager program's arithmetic.
    arrays = [
        guarded(operand.along(variables)[None]) if isinstance(operand, Expression) else operand
        for operand in operands
    ]
    with np.errstate(divide="ignore", invalid="ignore"):
        table = np.asarray(function(*arrays))
    return np.broadcast_to(table, (1, *map(len, variables)))[0]


def combine(function: Callable[..., Any], *operands: Any) -> Expression:
    """An elementwise `function` of arrays, on expressions and numbers."""
    parts = [operand for operand in operands if isinstance(operand, Expression)]
    others = [operand for operand in operands if not isinstance(operand, Expression)]
    if any(isinstance(other, Symbol) or np.ndim(other) for other in others):
        refuse("A fixed array or a selection beside a sequence")
    variables = tuple(dict.fromkeys(variable for part in parts for variable in part.variables))
    cells = math.prod(map(len, variables))
    compound = [part for part in parts if len(part.variables) > 1]
    if not compound:
        if cells > _MAX_CELLS:
            raise InputError(
                f"A map of {_sizes(variables)} values does not fit: the limit is {_MAX_CELLS:,} "
                f"combinations. {SMALLER}"
            )
        return Expression(parts[0].graph, variables, _tabulate(function, operands, variables))
    largest = max(compound, key=lambda part: part.table.size)
    if cells <= max(_FUSED_CELLS, largest.table.size):
        fused = Expression(largest.graph, variables, _tabulate(function, operands, variables))
        if fused.boxes(max(_FUSED_BOXES, len(largest.boxes(_MAX_BOXES) or ()))) is not None:
            return fused
    stored = largest.stored()
    return combine(function, *(stored if operand is largest else operand for operand in operands))
