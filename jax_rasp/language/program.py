"""Run a RASP-L program: a plain function from a sequence to the next token at each position."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jax_rasp.exact.compiled import Flag, Unchecked, exactly, with_check
from jax_rasp.exact.eager import guarded, refusing_overflow
from jax_rasp.language.kinds import kind_of
from jax_rasp.sequences import Seq, SeqLike, as_sequence, as_sequences, is_traced, namespace
from jax_rasp.symbols import overloadable
from stats import naming
from stats.errors import InputError
from stats.variables import CATEGORIES, ORDERED

Program = Callable[[Seq], SeqLike]

# The markers are negative so that items can be any number from 0. Sorting needs this order.
EOS = -2
BOS = -1
NULL = -99  # a program's "nothing here": no token, position or rank

Values = TypeVar("Values")
Replaced = Mapping[str, tuple[Seq, Seq]]
"""For some intermediates: where to replace them, and by what."""


@dataclass(frozen=True)
class Trace(Generic[Values]):
    """A program's output, and its named intermediates in the order that it computed them."""

    output: Values
    intermediates: dict[str, Values]
    kinds: dict[str, naming.Declared] = field(default_factory=dict)
    """Of the intermediates that are numbers or circles."""


# By their place, because JAX would sort a dictionary's keys.
jax.tree_util.register_pytree_node(
    Trace,
    lambda found: (
        (found.output, *found.intermediates.values()),
        (tuple(found.intermediates), tuple(found.kinds.items())),
    ),
    lambda about, values: Trace(
        values[0], dict(zip(about[0], values[1:], strict=True)), dict(about[1])
    ),
)


@overloadable
def named(name: str, value: SeqLike, *, kind: str = CATEGORIES, period: int | None = None) -> Seq:
    """Mark `value` as an intermediate, for `trace` to report, and return it. A study takes it for
    a `category`, a `number`, or a `circle` with a `period`."""
    value, declared = as_sequence(value), kind_of(name, kind, period)
    value = naming.named(name, value, kind=declared.name, period=declared.period)
    return guarded(as_sequence(value))  # a copy, so that the program cannot change the record


def _replace(marked: Seq, other: Seq, own: Seq) -> Seq:
    marked, other, own = as_sequences(marked, other, own)
    return namespace(own).where(marked, other, own)


def _one_per_position(what: str, value: SeqLike, tokens: Seq) -> Seq:
    try:
        sequence = as_sequence(value)
    except InputError as error:
        raise InputError(f"{what} is no RASP-L sequence. {error}") from error
    if sequence.shape != tokens.shape:
        raise InputError(
            f"{what} must be one sequence of the same length as the input, {len(tokens)}, but has "
            f"shape {sequence.shape}. Return the next tokens alone, and mark each other sequence "
            'with named("name", value).'
        )
    return sequence


def trace_replacing(program: Program, tokens: Seq, replaced: Replaced) -> Trace[Seq]:
    """As `trace` on one sequence, but the program carries on from other values of some
    intermediates."""
    replacements = {name: partial(_replace, *both) for name, both in replaced.items()}
    with naming.recording(replacements) as run, refusing_overflow():
        output = program(guarded(as_sequence(tokens)))  # a copy, which it may change
    output = _one_per_position("The program's output", output, tokens)
    intermediates = {
        name: _one_per_position(f"The intermediate {name!r}", value, tokens)
        for name, value in run.values.items()
    }
    ordered = {name: kind for name, kind in run.kinds.items() if kind.name in ORDERED}
    return Trace(output, intermediates, ordered)


def require_same_names(traces: Sequence[Trace]) -> None:
    if len({tuple(result.intermediates) for result in traces}) > 1:
        raise InputError("The program must name the same intermediates on every input.")
    if any(result.kinds != traces[0].kinds for result in traces):
        raise InputError("An intermediate must have the same kind and period on every input.")


def _trace_eagerly(program: Program, tokens: Seq) -> Trace[Seq]:
    if tokens.ndim == 1:
        return trace_replacing(program, np.asarray(tokens), {})
    if len(tokens) == 0:
        raise InputError("The batch has no sequences.")
    rows = [trace_replacing(program, row, {}) for row in np.asarray(tokens)]
    require_same_names(rows)
    return jax.tree.map(lambda *values: np.stack(values), *rows)


def _trace_in_jax(program: Program, tokens: Seq) -> Trace[Seq]:
    """For a call inside the caller's own `jax.jit` or `jax.vmap`."""
    one = partial(trace_replacing, program, replaced={})
    compiled = jax.vmap(one) if tokens.ndim == 2 else one
    shapes = jax.eval_shape(compiled, tokens)
    return exactly(compiled, partial(_trace_eagerly, program), shapes, tokens)


@partial(jax.jit, static_argnums=0)
def _trace_batch(program: Program, tokens: Seq, replaced: Replaced) -> tuple[Trace[Seq], Flag]:
    return with_check(jax.vmap(partial(trace_replacing, program)), tokens, replaced)


def trace_compiled(program: Program, batch: Seq, replaced: Replaced) -> Trace[Seq] | None:
    """As `trace_replacing` on each row, but jitted. None if that could give other values."""
    try:
        found, wrapped = _trace_batch(program, batch, replaced)
    except Unchecked:
        return None
    # Inside the caller's own `jax.jit`, the flag is not known yet.
    return None if is_traced(wrapped) or wrapped else found


def trace(program: Program, tokens: SeqLike) -> Trace[Seq]:
    """Run `program` eagerly on one sequence, or jitted on a batch `[batch, seq]`.

    Where the jitted values could differ from the eager ones, the rows run eagerly instead.

    >>> from jax_rasp.language.library import cumsum
    >>> result = trace(lambda x: 2 * named("seen", cumsum(x)), [[1, 0, 1], [0, 0, 1]])
    >>> result.intermediates["seen"].tolist()
    [[1, 1, 2], [0, 0, 1]]
    """
    tokens = as_sequence(tokens)
    if tokens.ndim > 2:
        raise InputError(f"Expected one sequence or a batch of them, got shape {tokens.shape}.")
    if is_traced(tokens):
        return _trace_in_jax(program, tokens)
    if tokens.ndim == 2 and (compiled := trace_compiled(program, tokens, {})):
        return compiled
    found = _trace_eagerly(program, tokens)
    if tokens.ndim == 2 or isinstance(tokens, jax.Array):
        return jax.tree.map(jnp.asarray, found)
    return found


def generate(
    program: Program, prompt: SeqLike, *, eos: int, max_length: int
) -> Int[np.ndarray, " seq"]:
    """Extend `prompt` token by token, until `eos` is written or it is `max_length` long."""
    tokens = np.asarray(as_sequence(prompt))
    if tokens.ndim != 1 or len(tokens) == 0:
        raise InputError(f"A prompt is one sequence of at least one token, not {tokens.shape}.")
    while len(tokens) < max_length:
        tokens = np.append(tokens, trace(program, tokens).output[-1])
        if tokens[-1] == eos:
            break
    return tokens
