"""Compiled weights run in Hugging Face's GPT-2, and are held to the interpreter."""

import operator

import numpy as np
import pytest
import torch

from experiments.rasp.plans.compiled import compiled_plan
from jax_rasp import rasp
from jax_rasp.compiler.layout import lay_out
from jax_rasp.compiler.weights import UNIT, Compiled
from jax_rasp.rasp import BOS, named, trace
from jax_rasp.tasks.data import is_scored
from jax_rasp.tasks.task import padded
from stats import InputError
from tests.as_gpt2 import as_gpt2
from tests.jax_rasp import slow_rasp
from tests.manual import DOCS

VOCAB, LENGTH = 7, 8


@torch.no_grad()
def run(layout, rows, seed=0):
    """The predicted ids, and the coordinates of each named variable in the layer that writes it."""
    compiled = Compiled(layout, seed)
    model, streams = as_gpt2(layout.config, compiled.params()), []
    for block in model.transformer.h:
        block.register_forward_hook(lambda _, __, output: streams.append(output.numpy()))
    logits = model(torch.tensor(rows % layout.config.vocab_size, dtype=torch.long)).logits
    held = {
        name: streams[layout.layer_of(variable)] @ compiled.subspace(name).T / UNIT
        for name, variable in layout.graph.named.items()
    }
    return logits.argmax(dim=2).numpy(), held


@pytest.mark.parametrize(
    "task", ["copy", "sort", "count", "dedup", "mode.py", "parity.py", "reverse_addition.py"]
)
def test_every_task_is_solved_by_its_compiled_program(task):
    plan = compiled_plan(str(DOCS / "examples" / task) if "." in task else task, "quick", {})
    data, rng = plan.settings.data, np.random.default_rng(0)
    lengths = [n for n in plan.task.lengths(data.items)[: data.longest] if n <= data.longest]
    count = (30 if "addition" in task else 300) // len(lengths)
    drawn = [row for n in lengths for row in plan.task.sample(rng, count, n, data.items)]
    rows = padded(drawn, data.longest)
    predicted, _ = run(plan.layout, rows)
    expected = np.roll(rows, -1, axis=1) % data.vocab_size
    np.testing.assert_array_equal(predicted[is_scored(rows)], expected[is_scored(rows)])


def require_the_same(program, seed=0):
    """On any tokens after BOS, and not only on a task's."""
    rows = np.random.default_rng(seed).integers(-2, VOCAB - 2, size=(24, LENGTH))
    rows[:, 0] = BOS
    layout = lay_out(program, VOCAB, LENGTH)
    predicted, held = run(layout, rows, seed)
    traces = [trace(program, row) for row in rows]
    for name, variable in layout.graph.named.items():
        expected = np.stack([each.intermediates[name] for each in traces])
        one_hot = expected[..., None] == variable.values
        assert one_hot.any(axis=2).all(), name
        np.testing.assert_allclose(held[name], one_hot, atol=0.01, err_msg=name)
    np.testing.assert_array_equal(predicted, np.stack([each.output for each in traces]) % VOCAB)


OPERATORS = [operator.add, operator.sub, operator.mul, operator.xor, operator.lt]
PREDICATES = [rasp.equals, rasp.leq, rasp.lt, rasp.geq, rasp.gt, lambda k, q: (k + q) % 3 == 0]


def random_step(rng):
    def pick(choices):
        return list(choices)[rng.integers(len(choices))]

    unary, binary = getattr(rasp, pick(slow_rasp.UNARY)), getattr(rasp, pick(slow_rasp.BINARY))
    func, pred, reduction = pick(OPERATORS), pick(PREDICATES), pick(["mean", "max", "min"])
    return pick(
        [
            lambda a, b, c: unary(a),
            lambda a, b, c: binary(a, b),
            lambda a, b, c: func(a, b) % 9 - 3,
            lambda a, b, c: rasp.where(a > b, c, rasp.indices(a)),
            lambda a, b, c: rasp.sel_width(rasp.select(a, b, pred)),
            lambda a, b, c: rasp.kqv(a, b, c, pred, -7, reduction),
            lambda a, b, c: rasp.kqv(a, b, c, pred, 1),
        ]
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_is_held_exactly_in_its_recorded_subspaces(seed):
    rng = np.random.default_rng(seed)
    steps = [(random_step(rng), rng.integers(max(0, n - 2), n + 1, size=3)) for n in range(6)]
    is_named = rng.random(6) < 0.6

    def program(x):
        values = [x]
        for number, (step, taken) in enumerate(steps):
            value = step(*(values[at] for at in taken)) * 1
            values.append(named(str(number), value) if is_named[number] else value)
        return named("last", values[-1]) % 5

    require_the_same(program, seed)


def test_the_whole_library_compiles():
    def program(x):
        for name in slow_rasp.UNARY:
            named(name, getattr(rasp, name)(x))
        for name in slow_rasp.BINARY:
            named(name, getattr(rasp, name)(x, rasp.indices(x) % 4))
        named("induct", rasp.induct(x, x, 1) + rasp.induct_prev(x, x, -1, default=3))
        named("defaults", rasp.mask(x, x > 1, mask_val=-9) + rasp.shift_right(x, 2, default=5))
        return x

    require_the_same(program)


def test_operators_and_maps_mean_what_they_mean_in_the_interpreter():
    def program(x):
        at = rasp.indices(x)
        total = x + 0
        total += at
        named("bits", (x << 2 | at) ^ 5 & -x)
        named("truth", ~(x > 0) & (at != 2) | (x == at))
        named("arithmetic", abs(x) ** 2 // (at + 1) - divmod(total, 3)[1] + ~x)
        named("numpy", np.where(x > 1, np.minimum(x, at), np.clip(at, 2, 4)).astype(int))
        # The dictionary lacks the values that only unreachable combinations have.
        named("guarded", rasp.seq_map(rasp.cumsum(x == x), at, lambda n, i: {1: 7}[n - i]))
        return x

    require_the_same(program)


def test_a_decoy_is_held_and_the_output_does_not_depend_on_it():
    def program(x):
        named("decoy", rasp.maximum(rasp.cumsum(x > 0)))
        return named("live", x)

    layout = lay_out(program, VOCAB, LENGTH)
    assert [layout.is_read(variable) for variable in layout.graph.named.values()] == [False, True]
    first, second = (Compiled(layout, seed).subspace("decoy") for seed in (0, 1))
    assert max(np.abs(first).max(), np.abs(first @ second.T).max()) < 0.8  # no axis shows it
    require_the_same(program)


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (
            lambda x: x * rasp.cumsum(x) * rasp.maximum(x) * rasp.argmax(x),
            "does not fit: the limit",
        ),
        (lambda x: rasp.kqv(x, x, 1000 * x, rasp.leq), "A mean of values from -2,000 to 197,000"),
        (lambda x: x[::-1], "Indexing a sequence cannot be compiled"),
        (lambda x: np.roll(x, 1), "np.roll cannot be compiled"),
        (lambda x: x.cumsum(), "The .cumsum of a sequence"),
        (lambda x: rasp.sel_width(~rasp.select(x, x, rasp.lt)), "An operator on a selection"),
        (lambda x: x / 2, "RASP-L values are integers"),
    ],
    ids=range(7),
)
def test_what_cannot_be_compiled_is_refused_with_its_cause(program, cause):
    with pytest.raises(InputError, match=cause):
        lay_out(program, 200, 200)


def test_too_many_weights_are_refused_with_their_number():
    with pytest.raises(InputError, match=r"layers of width [\d,]+, with [\d,]+ weights"):
        compiled_plan("copy", "quick", {"vocab_size": "900"})
