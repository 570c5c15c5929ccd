import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_rasp import rasp
from tests.jax_rasp import slow_rasp

X, Y, V = np.random.default_rng(0).integers(-3, 6, size=(3, 200, 9))


def every_way(function, *batches):
    """The same call on lists, on NumPy rows, on a NumPy batch, jitted, and jitted under vmap."""
    rows = list(zip(*batches, strict=True))
    yield [function(*(row.tolist() for row in own)).tolist() for own in rows]
    yield [function(*own).tolist() for own in rows]
    for call in (function, jax.jit(function), jax.jit(jax.vmap(function))):
        yield call(*batches).tolist()


def assert_matches(function, truth, *batches):
    expected = [truth(*own) for own in zip(*(batch.tolist() for batch in batches), strict=True)]
    for result in every_way(function, *batches):
        assert result == expected


def test_every_case_of_the_original_interpreter(reference):
    cases = [
        json.loads(line) for line in (reference / "rasp_l_cases.jsonl").read_text().splitlines()
    ]
    assert len(cases) > 100
    for case in cases:
        arrays = [arg for arg in case["args"] if isinstance(arg, list)]
        rest = [getattr(rasp, a) if isinstance(a, str) else a for a in case["args"][len(arrays) :]]

        def call(*own, case=case, rest=rest):
            return getattr(rasp, case["function"])(*own, *rest, **case["kwargs"])

        assert call(*arrays).tolist() == case["expected"], case
        assert jax.jit(call)(*map(np.array, arrays)).tolist() == case["expected"], case


@pytest.mark.parametrize("name", slow_rasp.UNARY)
def test_unary_functions_match_a_plain_loop(name):
    assert_matches(getattr(rasp, name), slow_rasp.UNARY[name], X)


@pytest.mark.parametrize("name", slow_rasp.BINARY)
def test_binary_functions_match_a_plain_loop(name):
    assert_matches(getattr(rasp, name), slow_rasp.BINARY[name], X, Y)


@pytest.mark.parametrize("offset", [-2, 0, 1, 3])
def test_shifts_and_induction_match_a_plain_loop(offset):
    induct = rasp.induct if offset >= 0 else rasp.induct_prev
    assert_matches(
        lambda k, q: induct(k, q, offset), lambda k, q: slow_rasp.induct(k, q, offset), X, Y
    )
    assert_matches(
        lambda x: rasp.shift_right(x, offset),
        lambda x: slow_rasp.index_select(x, [i - offset for i in range(len(x))]),
        X,
    )


@pytest.mark.parametrize("reduction", ["mean", "max", "min"])
@pytest.mark.parametrize("pred", [rasp.equals, rasp.leq, rasp.lt, rasp.geq, rasp.gt])
def test_kqv_matches_a_plain_loop_even_where_a_sum_would_overflow(pred, reduction):
    values = np.concatenate([V[:20], V[20:40] * 400_000_001])
    assert_matches(
        lambda k, q, v: rasp.kqv(k, q, v, pred, -7, reduction),
        lambda k, q, v: slow_rasp.kqv(k, q, v, pred, -7, reduction),
        *(X[:40], Y[:40], values),
    )


@pytest.mark.parametrize(
    "func",
    [
        lambda a, b: a * b - 1,
        lambda a, b: a if b else 0,
        lambda a, b: a > 0 and not b,
        lambda a, b: max(a, b),
        lambda a, b: {1: 5}.get(a, b),
        lambda a, b: [4, 2, 7][a % 3],
        lambda a, b: a / 2,
        lambda a, b: True,
    ],
)
def test_any_python_function_works_as_a_map_or_predicate(func):
    x, y = X[:10], Y[:10]
    assert_matches(
        lambda a, b: rasp.seq_map(a, b, func),
        lambda a, b: [int(func(*pair)) for pair in zip(a, b, strict=True)],
        *(x, y),
    )
    assert_matches(
        lambda a: rasp.tok_map(a, lambda own: func(own, 2)),
        lambda a: [int(func(o, 2)) for o in a],
        x,
    )
    assert_matches(
        lambda k, q: rasp.kqv(k, q, k, func),
        lambda k, q: slow_rasp.kqv(k, q, k, func, 0, "mean"),
        *(x, y),
    )


@pytest.mark.parametrize("make", [np.array, jnp.array])
def test_booleans_and_narrow_integers_are_widened(make):
    flags, narrow = make([True, False, True]), make([200, 100, 3], dtype=np.uint8)
    assert rasp.minimum(flags).tolist() == [1, 0, 0]
    assert rasp.shift_right(flags, 1, default=-5).tolist() == [-5, 1, 0]
    assert rasp.kqv(flags, flags, flags, rasp.geq).tolist() == [1, 0, 1]
    assert rasp.minimum(narrow).tolist() == [200, 100, 3]
    assert rasp.seq_map(narrow, narrow, lambda a, b: a + b).tolist() == [400, 200, 6]


def test_a_selection_can_be_built_and_reduced_apart():
    selection = rasp.select([1, 2, 3], [2, 2, 2], rasp.gt, causal=False)
    assert rasp.sel_width(selection).tolist() == [1, 1, 1]
    assert rasp.aggr_max(selection, [7, 8, 9]).tolist() == [9, 9, 9]
    assert rasp.aggr_mean(np.tri(2), [-1, -2]).tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rasp.seq_map([1, 2, 3], [1], rasp.equals), "same length"),
        (lambda: rasp.where([1, 0], [1, 2], [1, 2, 3]), "same length"),
        (lambda: rasp.aggr(np.tri(2), [1, 2, 3]), "does not fit"),
        (lambda: rasp.kqv([1], [1], [1], rasp.gt, reduction="sum"), "mean, max, min"),
        (lambda: rasp.maximum([0.5]), "integers"),
        (lambda: rasp.maximum([2**40]), "32 bits"),
        (lambda: rasp.firsts([1, 2], 1), "full"),
        (
            lambda: rasp.trace(lambda x: rasp.named("a", rasp.named("a", x)), [1]),
            "two intermediates",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_trace_keeps_the_programs_order_alone_and_in_a_batch():
    def program(x):
        return rasp.named("a", rasp.named("z", rasp.maximum(x)) + len(x))

    batch, one = rasp.trace(program, X), rasp.trace(program, X[3].tolist())
    assert list(batch.intermediates) == list(one.intermediates) == ["z", "a"]
    np.testing.assert_array_equal(batch.intermediates["z"], np.maximum.accumulate(X, axis=1))
    np.testing.assert_array_equal(batch.output[3], one.output)


def test_generation_stops_at_eos_or_at_its_bound():
    assert rasp.generate(lambda x: x + 1, [1], eos=4, max_length=9).tolist() == [1, 2, 3, 4]
    assert rasp.generate(lambda x: x + 1, [1], eos=0, max_length=3).tolist() == [1, 2, 3]
