import numpy as np
import pytest

from jax_rasp.rasp import named, tok_map, trace
from jax_rasp.tasks import TASKS, tracing
from jax_rasp.tasks.task import lengths_of, padded

PROGRAMS = {name: (task, task.program, True) for name, task in TASKS.items()} | {
    "python": (TASKS["sort"], lambda x: named("v", np.array(sorted(x.tolist())) * 0 + x), False),
    "branch": (TASKS["sort"], lambda x: named("v", tok_map(x, lambda t: t if t > 4 else 0)), False),
    "float": (TASKS["sort"], lambda x: named("v", tok_map(x, lambda t: (t + 2**25) / 1)), False),
}


@pytest.mark.parametrize(("task", "program", "compiles"), PROGRAMS.values(), ids=PROGRAMS)
def test_many_rows_give_what_each_gives_alone(task, program, compiles, monkeypatch):
    monkeypatch.setattr(tracing, "_FEWEST_TO_COMPILE", 1)
    monkeypatch.setattr(tracing, "_SELECTION_ENTRIES", 2500)
    monkeypatch.setattr(tracing, "_agree", lambda *_: True)  # so that no fallback hides a fault
    rng = np.random.default_rng(0)
    rows = padded((task.sample(rng, 1, n, 20)[0] for n in rng.choice([8, 10, 14], 29)), 14)
    found = tracing.trace_rows(program, rows)
    assert (tracing._compiled(program, rows, {}) is not None) == compiles
    for number, length in enumerate(lengths_of(rows)):
        alone = trace(program, rows[number, :length])
        assert found.output[number, :length].tolist() == alone.output.tolist()
        assert list(found.intermediates) == list(alone.intermediates)
        for name, values in alone.intermediates.items():
            assert found.intermediates[name][number, :length].tolist() == values.tolist()


def test_a_program_that_padding_would_change_is_run_row_by_row(monkeypatch):
    monkeypatch.setattr(tracing, "_FEWEST_TO_COMPILE", 1)
    rows = padded(TASKS["sort"].sample(np.random.default_rng(0), 5, 8, 20), 12)
    assert tracing.trace_rows(lambda x: 0 * x + len(x), rows).output[:, 0].tolist() == [8] * 5
