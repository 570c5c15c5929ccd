"""When each variable is written and cleared, where it lies, and how large a decoder that takes.

Time counts sublayers. The embedding is time 0, and block b's attention and MLP are 2b + 1 and
2b + 2.
"""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count

import numpy as np
from jaxtyping import Int

from jax_rasp.compiler.expressions import SMALLER, Graph
from jax_rasp.compiler.primitives import build_graph
from jax_rasp.compiler.variables import Head, Steps, Variable
from jax_rasp.decoder.settings import DecoderConfig
from jax_rasp.language.program import Program
from stats.errors import InputError

MAX_WEIGHTS = 100_000_000
_MAX_MLP_RATIO = 64

Coordinates = Int[np.ndarray, " value"]
Times = dict[Variable, int]


def _inputs(variable: Variable) -> list[Variable]:
    return variable.source.inputs if variable.source else []


def _earliest(wanted: Iterable[Variable]) -> Times:
    """For the `wanted` variables and all that they are computed from."""
    times: Times = {}

    def visit(variable: Variable) -> int:
        if variable not in times:
            after = max(map(visit, _inputs(variable)), default=0)
            parity = 1 if isinstance(variable.source, Head) else 0
            times[variable] = after + 2 - (after + parity) % 2 if variable.source else 0
        return times[variable]

    for variable in wanted:
        visit(variable)
    return times


@dataclass(frozen=True)
class StreamLayout:
    graph: Graph
    output: Variable

    @cached_property
    def _kept(self) -> list[Variable]:
        """These have coordinates of their own, and stay to the end."""
        return [self.graph.tokens, self.graph.positions, *self.graph.named.values(), self.output]

    @cached_property
    def written(self) -> Times:
        times = _earliest(self._kept)
        for reader in list(times):
            for variable in _inputs(reader):
                if isinstance(variable.source, Steps) and variable.source.just_in_time:
                    times[variable] = times[reader] - 1
        return times

    @cached_property
    def _last_read(self) -> Times:
        """Of the variables that are not kept: the time of the MLP that clears each."""
        times: Times = {}
        for reader, time in self.written.items():
            for variable in _inputs(reader):
                if variable not in self._kept:
                    times[variable] = max(times.get(variable, 0), time + time % 2)
        return times

    @cached_property
    def coordinates(self) -> dict[Variable, Coordinates]:
        unused = count()
        found = {kept: np.array([next(unused) for _ in kept.values]) for kept in self._kept}
        free: list[int] = []
        for time in range(1, 2 * self.depth + 1):
            for variable in self._cleared_variables(time):
                free += found[variable].tolist()
            for variable in self.written_at(time):
                if variable not in found:
                    taken = [free.pop() if free else next(unused) for _ in variable.values]
                    found[variable] = np.array(taken)
        return found

    @property
    def depth(self) -> int:
        return max(self.written.values()) // 2

    @property
    def size(self) -> int:
        """How many coordinates are in use."""
        return 1 + max(int(coordinates.max()) for coordinates in self.coordinates.values())

    def written_at(self, time: int) -> list[Variable]:
        return [variable for variable, written in self.written.items() if written == time]

    def _cleared_variables(self, time: int) -> list[Variable]:
        return [variable for variable, last in self._last_read.items() if last == time]

    def cleared_at(self, time: int) -> list[int]:
        """An MLP clears what is no longer needed. It also clears what is about to be written, so
        that an edit's stray noise does not end up there."""
        fresh = [*self.written_at(time), *self.written_at(time + 1)]
        variables = [*self._cleared_variables(time), *fresh]
        return sorted({int(at) for variable in variables for at in self.coordinates[variable]})

    def layer_of(self, variable: Variable) -> int:
        """The first block whose output holds it."""
        return (self.written[variable] - 1) // 2

    def is_read(self, variable: Variable) -> bool:
        """Whether the output is computed from it."""
        return variable in _earliest([self.output])

    @cached_property
    def config(self) -> DecoderConfig:
        sources = [(variable.source, time) for variable, time in self.written.items()]
        heads = [(head, time) for head, time in sources if isinstance(head, Head)]
        head_count = max(Counter(time for _, time in heads).values(), default=1)
        head_size = max((max(len(head.keys), len(head.values)) for head, _ in heads), default=1)
        tests = {time: len(self.cleared_at(time)) for time in range(2, 2 * self.depth + 1, 2)}
        for steps, time in sources:
            if isinstance(steps, Steps):
                tests[time] += len(steps.tests)
        hidden = 2 * max(tests.values())
        # One more direction is lost to the layer norm, which removes the mean.
        least_width = max(self.size + 1, hidden / _MAX_MLP_RATIO)
        width = head_count * max(head_size, math.ceil(least_width / head_count))
        ratio = math.ceil(hidden / width)
        weights = self.depth * (4 + 2 * ratio) * width**2
        if weights > MAX_WEIGHTS:
            raise InputError(
                f"The compiled program would need {self.depth} layers of width {width:,}, with "
                f"{weights:,} weights, and the limit is {MAX_WEIGHTS:,}. {SMALLER}"
            )
        return DecoderConfig(
            depth=self.depth,
            heads=head_count,
            width=width,
            mlp_ratio=ratio,
            positions=len(self.graph.positions),
            vocab_size=len(self.graph.tokens),
        )


def lay_out(program: Program, vocab_size: int, positions: int) -> StreamLayout:
    """For every sequence that starts with BOS and has up to `positions` tokens. It makes no
    weights, so a program that does not fit is refused at once."""
    if vocab_size + positions > math.isqrt(MAX_WEIGHTS // 6):
        raise InputError(
            f"A compiled program needs a width above {vocab_size + positions:,} for its tokens and "
            f"positions alone, which passes the limit of {MAX_WEIGHTS:,} weights. {SMALLER}"
        )
    return StreamLayout(*build_graph(program, vocab_size, positions))
