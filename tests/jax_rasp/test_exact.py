"""A program gives the same values eagerly and jitted, and its arithmetic never wraps."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rasp import rasp
from jax_rasp.language.program import trace_compiled
from jax_rasp.rasp import BOS, EOS, named, trace
from jax_rasp.tasks import tracing
from stats.errors import InputError
from tests.jax_rasp import slow_rasp


def listed(result, row=()):
    values = {**result.intermediates, "output": result.output}
    return {name: np.asarray(value)[row].tolist() for name, value in values.items()}


def adds_after_naming(x):
    total = named("before", x + 1)
    total += 10
    return total


def adds_to_an_alias(x):
    other = x
    other *= 3
    named("before", x + 1)
    return other - 2 * x + 11


def assigns_items(x):
    x[:] = x + 1
    total = named("before", x)
    total[:] = 0
    np.add(x, 10, out=x)
    return x


@pytest.mark.parametrize("program", [adds_after_naming, adds_to_an_alias, assigns_items])
def test_changing_an_array_changes_neither_the_record_nor_the_input(program):
    rows = np.array([[BOS, 1, EOS, BOS, 2, EOS]], np.int32)
    expected = {"before": [0, 2, -1, 0, 3, -1], "output": [10, 12, 9, 10, 13, 9]}
    assert listed(trace(program, rows[0])) == expected
    assert listed(trace(program, rows), 0) == expected
    assert listed(tracing.trace_rows(program, rows), 0) == expected
    assert rows.tolist() == [[BOS, 1, EOS, BOS, 2, EOS]]


@pytest.mark.parametrize(
    "func",
    [
        lambda a, b: a * b % 7,
        lambda a, b: 10 ** (a % 30) // 10 ** (b % 30),
        lambda a, b: (a << 70) % 11,
        lambda a, b: a**5 % 1000 if b else 0,
        lambda a, b: (a + 2**25) / 1 - 2**25,
        lambda a, b: (a * 2**40) % 13,
    ],
)
def test_the_working_of_a_map_is_exact_at_any_size(func):
    values = [50_001, 3, 2**30 + 1]
    expected = [int(func(value, value)) for value in values]

    def program(x):
        return rasp.seq_map(x, x, func)

    assert program(values).tolist() == program(jnp.array(values)).tolist() == expected
    assert trace(program, [values]).output[0].tolist() == expected
    assert jax.jit(program)(np.array(values)).tolist() == expected


def test_a_predicate_is_exact_and_negates_as_numpy_does():
    x = [[65_536, 0]]
    for pred in (lambda k, q: k * q > 0, lambda k, q: ~(k * q == 0)):

        def program(x, pred=pred):
            return rasp.sel_width(rasp.select(x, x, pred))

        assert (
            trace(program, x[0]).output.tolist() == trace(program, x).output[0].tolist() == [1, 0]
        )


WRAPPING = {
    "product": lambda x: x * x % 7,
    "sum": lambda x: x + (2**31 - 10),
    "power": lambda x: 10 ** (x % 13 + 10),
    "shift": lambda x: (x << 20) % 7,
    "negation": lambda x: -rasp.full(x, -(2**31)),
    "result of kqv": lambda x: rasp.kqv(x, x, x, rasp.equals) ** 2,
    "result of cumsum": lambda x: rasp.cumsum(x) * 2**30,
    "running product": lambda x: x.cumprod(dtype=np.int32),
    "64-bit constant": lambda x: x + np.full(2, 2**32),
    "booleans": lambda x: (x > 0) * 2**30 * 4,
    "result of a map": lambda x: rasp.tok_map(x, lambda value: value * value),
    "default": lambda x: rasp.shift_right(x, 1, default=np.int64(2**32)),
    "offset": lambda x: rasp.shift_right(x, -(2**31) + 1),
    "NumPy function": lambda x: np.where(x > 0, x, x) * 50_000,
    "single value": lambda x: rasp.full(x, x[0] ** 2),
}


@pytest.mark.parametrize("program", WRAPPING.values(), ids=WRAPPING)
def test_a_value_past_32_bits_is_refused_eagerly_and_jitted(program):
    for tokens in ([50_000, 50_000], [[50_000, 50_000]]):
        with pytest.raises(InputError, match="32 bits"):
            trace(program, tokens)


def test_one_wrapping_row_among_many_is_not_labelled(monkeypatch):
    monkeypatch.setattr(tracing, "_FEWEST_TO_COMPILE", 1)
    rows = np.tile(np.array([BOS, 1, EOS, BOS, 2, EOS], np.int32), (20, 1))
    rows[2, 1] = 9999  # not among the rows that are compared with the eager program
    exact = tracing.trace_rows(lambda x: rasp.tok_map(x, lambda value: value**3 % 7), rows)
    assert exact.output[2, 1] == 9999**3 % 7
    with pytest.raises(InputError, match="32 bits"):
        tracing.trace_rows(lambda x: x**3 % 7, rows)


def test_a_trace_inside_the_callers_jit_is_exact():
    def program(x):
        return rasp.tok_map(x, lambda value: value * value % 7)

    jitted = jax.jit(lambda rows: trace(program, rows).output)
    for value in (5, 50_000):
        assert jitted(np.array([[value]])).tolist() == [[value * value % 7]]


OPERATORS = [operator.add, operator.sub, operator.mul, operator.mul, operator.xor, operator.lt]
PREDICATES = [rasp.equals, rasp.leq, rasp.gt, lambda k, q: (k + q) % 3 == 0]


def each(func):
    return lambda a, b: [int(func(*pair)) for pair in zip(a, b, strict=True)]


def random_step(rng):
    """An operation in RASP-L, the same as a plain loop, and how many sequences it takes."""

    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    unary, binary = pick(slow_rasp.UNARY), pick(slow_rasp.BINARY)
    func, pred, reduction = pick(OPERATORS), pick(PREDICATES), pick(["mean", "max", "min"])
    scale = pick([3, 1000, 100_000])
    return pick(
        [
            (getattr(rasp, unary), slow_rasp.UNARY[unary], 1),
            (getattr(rasp, binary), slow_rasp.BINARY[binary], 2),
            (func, each(func), 2),
            (lambda a: operator.imul(a, scale), lambda a: [scale * value for value in a], 1),
            (lambda a, b: rasp.seq_map(a, b, func), each(func), 2),
            (
                lambda k, q, v: rasp.kqv(k, q, v, pred, -7, reduction),
                lambda k, q, v: slow_rasp.kqv(k, q, v, pred, -7, reduction),
                3,
            ),
        ]
    )


@pytest.mark.parametrize("seed", range(16))
def test_a_random_program_matches_plain_loops_or_is_refused_where_they_pass_32_bits(seed):
    rng = np.random.default_rng(seed)
    steps = [random_step(rng) for _ in range(8)]
    sources = [
        rng.integers(max(0, number - 2), number + 1, size=takes)
        for number, (_, _, takes) in enumerate(steps)
    ]
    rows = rng.integers(-2, 9, size=(6, 7)).tolist()

    def program(x):
        values = [x]
        for (operation, _, _), taken in zip(steps, sources, strict=True):
            values.append(named(str(len(values)), operation(*(values[i] for i in taken))))
        return values[-1]

    def truth(row):
        values = [row]
        for (_, loop, _), taken in zip(steps, sources, strict=True):
            values.append(loop(*(values[i] for i in taken)))
        return {str(i): values[i] for i in range(1, len(values))} | {"output": values[-1]}

    expected = [truth(row) for row in rows]
    fits = [all(-(2**31) <= v < 2**31 for each in row.values() for v in each) for row in expected]
    jitted = trace_compiled(program, np.array(rows, np.int32), {})
    assert (jitted is not None) == all(fits)
    for number, row in enumerate(rows):
        if not fits[number]:
            with pytest.raises(InputError, match="32 bits"):
                trace(program, row)
            continue
        assert listed(trace(program, row)) == expected[number]
        assert jitted is None or listed(jitted, number) == expected[number]
