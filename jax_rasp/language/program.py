"""Run a RASP-L program: a plain function from a sequence to the next token at each position."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jaxtyping import Int

from jax_rasp.sequences import Seq, SeqLike, as_sequence, as_sequences, namespace
from stats.errors import InputError

Program = Callable[[Seq], SeqLike]

# The markers are negative so that items can be any number from 0. Sorting needs this order.
EOS = -2
BOS = -1
NULL = -99  # a program's "nothing here": no token, position or rank

Values = dict[str, Seq]
Replaced = Mapping[str, tuple[Seq, Seq]]
"""For some intermediates: where to replace them, and by what."""

_recording: ContextVar[tuple[Values, Replaced] | None] = ContextVar("intermediates", default=None)


@dataclass(frozen=True)
class Trace:
    """A program's output, and its named intermediates in the order that it computed them."""

    output: Seq
    intermediates: dict[str, Seq]


def named(name: str, value: SeqLike) -> Seq:
    """Mark `value` as an intermediate, for `trace` to report, and return it."""
    value = as_sequence(value)
    if running := _recording.get():
        recorded, replaced = running
        if name in replaced:
            marked, other, value = as_sequences(*replaced[name], value)
            value = namespace(value).where(marked, other, value)
        if name in recorded:
            raise InputError(f"The program names two intermediates {name!r}. Rename one.")
        recorded[name] = value
    return value


def _record(program: Program, tokens: Seq, replaced: Replaced) -> tuple[Seq, list[Values]]:
    recorded: Values = {}
    previous = _recording.set((recorded, replaced))
    try:
        output = program(tokens)
    finally:
        _recording.reset(previous)
    _, output, *values = as_sequences(tokens, output, *recorded.values())
    # One dictionary a name, because JAX sorts the keys of a dictionary.
    return output, [{name: value} for name, value in zip(recorded, values, strict=True)]


@partial(jax.jit, static_argnums=0)
def _record_batch(program: Program, tokens: Seq, replaced: Replaced) -> tuple[Seq, list[Values]]:
    return jax.vmap(partial(_record, program))(tokens, replaced)


def trace_replacing(program: Program, tokens: Seq, replaced: Replaced) -> Trace:
    """As `trace`, but the program carries on from other values of some intermediates."""
    record = _record if tokens.ndim == 1 else _record_batch
    output, recorded = record(program, tokens, replaced)
    return Trace(output, {name: value for entry in recorded for name, value in entry.items()})


def trace(program: Program, tokens: SeqLike) -> Trace:
    """Run `program` eagerly on one sequence, or jitted on a batch `[batch, seq]`.

    >>> from jax_rasp.language.library import cumsum
    >>> result = trace(lambda x: 2 * named("seen", cumsum(x)), [[1, 0, 1], [0, 0, 1]])
    >>> result.intermediates["seen"].tolist()
    [[1, 1, 2], [0, 0, 1]]
    """
    tokens = as_sequence(tokens)
    if tokens.ndim > 2:
        raise InputError(f"Expected one sequence or a batch of them, got shape {tokens.shape}.")
    return trace_replacing(program, tokens, {})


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
