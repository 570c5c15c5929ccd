"""A run folder's decoder: from Python, from the shell, and over its training."""

import json
import shutil
from contextlib import chdir
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import subspan
from experiments.rasp import history
from experiments.rasp.plans.plan import make_plan
from experiments.rasp.tasks.token_names import TokenNames
from experiments.run_folder.files import read_table, where
from jax_rasp.decoder.train import decoder_builder
from jax_rasp.rasp import BOS, EOS
from jax_rasp.tasks.data import unseen_rows
from tests import command_line
from tests.command_line import succeed

TASK = """
from jax_rasp.rasp import BOS, EOS, cumsum, index_select, named

TOKENS = {"digit": range(4), "<b>": 4, "=": 5}


def sample(rng, size):
    return rng.integers(6, size=size).tolist()


def answer(inputs):
    return inputs


def program(x):
    step = named("step", cumsum(cumsum(x == BOS) == 2))  # <script>
    return named("item", index_select(x, step))
"""
CHANGES = {"depth": "2", "steps": "150", "keep_every": "60", "checkpoint_every": "50"}
CHANGES |= {"train_length": "12", "test_length": "14", "positions": "16", "probe_splits": "1"}
CHANGES |= {"width": "32", "position_encoding": "rope"}
OPTIONS = ["echo.py", "--preset=smoke", *(f"--set={k}={v}" for k, v in CHANGES.items())]
SEQUENCE = [BOS, 4, 1, 5, EOS, BOS, 4, 1, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("echo")
    (folder / "echo.py").write_text(TASK)
    with chdir(folder):
        succeed("rasp-probe", *OPTIONS)
    return folder


@pytest.fixture
def copy(folder, tmp_path, monkeypatch, without_figures):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))


@pytest.fixture(scope="module")
def plan(folder):
    return make_plan(str(folder / "echo.py"), "smoke", CHANGES)


@pytest.fixture(scope="module")
def decoder(folder):
    return subspan.load(folder / "runs/echo").decoder()


def test_generation_scores_what_training_reported(folder, plan, decoder):
    scores = pd.read_csv(folder / "runs/echo/tables/exact_match.csv")
    for score in scores.itertuples():
        rows = unseen_rows(plan.task, plan.settings.data, score.length).tolist()
        right = [decoder.generate(row[1 : row.index(EOS)]).tolist() == row for row in rows]
        assert np.mean(right) == pytest.approx(score.exact_match)
    assert 0 < scores["exact_match"].mean() < 1


RNG = np.random.default_rng(0)
BASIS, VECTORS = subspan.random_basis(9, 32), RNG.normal(size=(9, 32))
ERASER = subspan.leace(RNG.normal(size=(60, 32)), np.arange(60) % 3)
EDITS = {
    "none": (None, "all", [], None),
    "steer": (subspan.Edit.steer(subspan.Site(-1), VECTORS), "all", range(9), VECTORS.__add__),
    "erase": (subspan.Edit.erase(subspan.Site(1), ERASER), "output", range(5, 9), ERASER.erase),
    "swap": (
        subspan.Edit.swap(subspan.Site(0), VECTORS[:2], BASIS),
        [6, 2],
        [6, 2],
        lambda x: subspan.patch(x, VECTORS[:2], BASIS),
    ),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_pass_equals_the_blocks_run_one_by_one(plan, decoder, name):
    edit, at, positions, change = EDITS[name]
    model = decoder_builder(plan.settings.decoder)(jax.device_put(decoder.params))
    stream, attention = [np.array(model.embed(jnp.array([SEQUENCE]) % 8)[0])], []
    for layer, block in enumerate([*model.blocks, None], start=-1):
        if edit and edit.site.layer == layer:
            stream[-1][list(positions)] = change(stream[-1][list(positions)])
        if block:
            attention.append(block.attention(stream[-1][None])[0])
            stream.append(np.array(block(stream[-1][None])[0]))
    found = decoder.run(SEQUENCE, edit, at=at)
    np.testing.assert_allclose([found.embedding, *found.layers], stream, atol=1e-4)
    np.testing.assert_allclose(found.attention, attention, atol=1e-4)
    np.testing.assert_allclose(found.logits, model.head(model.final_norm(stream[-1])), atol=1e-4)


def test_an_edit_changes_what_is_generated_from_its_position_on(decoder):
    clean = decoder.generate([4, 1, 5])
    toward_eos = 100 * decoder.params["head"]["kernel"][:, EOS]
    stop = subspan.Edit.steer(subspan.Site(1), toward_eos)
    assert len(clean) > 8
    assert decoder.generate([4, 1, 5], stop, at=[6]).tolist() == [*clean[:7], EOS]
    assert decoder.generate([4, 1, 5], stop, at="output").tolist() == [*clean[:6], EOS]
    assert decoder.generate([4, 1, 5], max_length=7).tolist() == clean[:7].tolist()


def test_names_and_arrays_stand_for_ids(decoder):
    assert decoder.spell(SEQUENCE) == "BOS <b> 1 = EOS BOS <b> 1 ="
    for given in (decoder.spell(SEQUENCE), jnp.array(SEQUENCE), ["BOS", "<b>", *SEQUENCE[2:]]):
        np.testing.assert_array_equal(decoder.run(given).logits, decoder.run(SEQUENCE).logits)


def test_a_name_never_takes_over_a_number_or_a_marker():
    names = TokenNames.of_single_ids({"1": 0, "EOS": 1, "plus": 2, "hint": [3], 7: 4})
    assert names.by_id == {2: "plus"}
    assert [names.read(word) for word in ("1", "EOS", "plus")] == [1, EOS, 2]


SLANTED = subspan.Edit.swap(subspan.Site(0), np.zeros(32), VECTORS)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda decoder: decoder.generate([6]), "from 0 to 5, and 6 is not"),
        (lambda decoder: decoder.generate([BOS, 1]), "BOS is not"),
        (lambda decoder: decoder.generate("1 plus"), "one of the names <b>, ="),
        (lambda decoder: decoder.generate([1.5]), "not a valid integer"),
        (lambda decoder: decoder.generate([1] * 13), "1 to 16 tokens"),
        (lambda decoder: decoder.run([]), "1 to 16 tokens"),
        (lambda decoder: decoder.run([1, 2], at=[2]), "position"),
        (lambda decoder: decoder.run([1, 2], at=[1, 1]), "each once"),
        (lambda decoder: decoder.run([1, 2], at="output"), "second BOS"),
        (lambda decoder: decoder.run([1, 2], EDITS["steer"][0]), r"\[2, 32\]"),
        (lambda decoder: decoder.run([1, 2], SLANTED), "orthonormal"),
        (lambda decoder: decoder.run([1], subspan.Edit(subspan.Site(2))), "layers −1 to 1"),
        (lambda decoder: decoder.subspace("sum", 0), "item, step"),
    ],
)
def test_a_mistake_is_named(decoder, mistake, cause):
    with pytest.raises(subspan.InputError, match=cause):
        mistake(decoder)


def test_loading_needs_no_task_file_and_writes_nothing(copy):
    def files():
        return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}

    Path("echo.py").unlink()
    before = files()
    result = subspan.load("runs/echo")
    assert result.decoder(60).steps == [0, 60, 120, 150]
    assert files() == before
    with pytest.raises(subspan.InputError, match="0, 60, 120, 150, and not 50"):
        result.decoder(50)
    with pytest.raises(subspan.InputError, match="Only the last step"):
        result.decoder(60).subspace("item", 0)


def test_a_released_folder_gives_its_decoder_and_another_study_says_that_it_has_none():
    released = Path(__file__).parents[2] / "fixtures" / "format-1"
    decoder = subspan.load(released / "task").decoder()
    assert decoder.spell(decoder.generate([1, 2], max_length=6)[:5]) == "BOS 1 2 EOS BOS"
    with pytest.raises(subspan.InputError, match="no trained decoder"):
        subspan.load(released / "model").decoder()


def test_the_shell_shows_what_python_generates(copy, decoder):
    shown = json.loads(succeed("rasp-generate", "echo.py", "<b>", 1, "--json").out)
    (result,), written = shown["tables"]["Result"], decoder.generate([4, 1])[5:-1]
    assert result == {"input": "<b> 1", "output": decoder.spell(written), "right answer": "<b> 1"}
    assert shown["answer"] == [f"The output is {'right' if list(written) == [4, 1] else 'wrong'}."]
    assert "is wrong" in succeed("rasp-generate", "echo.py", 1, 2, 3, "--step=0").out
    traced = succeed("rasp-run", "echo.py", "=", 2).out.splitlines()
    assert traced[2].split() == ["token", "BOS", "=", "2", "EOS", "BOS", "=", "2", "EOS"]
    refused = command_line.subspan("rasp-generate", "sort", "--out=runs/echo")
    assert (refused.status, "holds no model of sort" in refused.err) == (2, True)


def test_the_history_runs_from_the_untrained_probes_to_the_trained_ones(folder):
    tables = subspan.load(folder / "runs/echo").tables
    kept = {path.name for path in (folder / "runs/echo/checkpoints").glob("[0-9]*")}
    assert kept == {"60", "120", "150"}
    for step, condition in ((0, "untrained"), (150, "trained")):
        both = where(tables["probes_by_step"], step=step).merge(
            where(tables["probes"], condition=condition), on=["variable", "layer"]
        )
        assert len(both) == 4
        np.testing.assert_allclose(both["accuracy_x"], both["accuracy_y"], atol=0.03)
    scores = tables["exact_match_by_step"].set_index("step")
    assert scores.index.tolist() == [0, 60, 120, 150]
    assert scores["exact_match"][0] < 0.1 < scores["exact_match"][150]
    assert scores["longer_exact_match"][150] < scores["exact_match"][150]


def test_an_interrupted_history_resumes(copy, monkeypatch):
    table, measure, steps = Path("runs/echo/tables/probes_by_step.csv"), history._measure, []

    def interrupted_once(run, plan, samples, step):
        steps.append(step)
        if steps == [0, 60, 120]:
            raise KeyboardInterrupt
        return measure(run, plan, samples, step)

    whole = table.read_text()
    table.unlink()
    monkeypatch.setattr(history, "_measure", interrupted_once)
    assert command_line.subspan("rasp-probe", "echo.py").status == 130
    assert "Reusing train" in succeed("rasp-probe", "echo.py").err
    assert (steps, table.read_text()) == ([0, 60, 120, 120, 150], whole)


def test_too_many_checkpoints_are_refused():
    with pytest.raises(subspan.InputError, match="keep_every must be at least 50"):
        make_plan("sort", "smoke", {"steps": "5000", "keep_every": "49"})


def test_the_report_shows_the_program_and_a_trace_as_text(folder):
    page = (folder / "runs/echo/report.html").read_text()
    assert "<pre>def program(x):\n    step = named(" in page
    assert "# &lt;script&gt;" in page and "<script>" not in page and "<b>" not in page
    assert (folder / "runs/echo/figures/probes_by_step.png").is_file()
    trace = read_table(folder / "runs/echo/tables/trace.csv")
    assert where(trace, variable="step")["text"].tolist() == list("000001234")


def test_probes_are_not_shown_beside_a_later_program(copy):
    Path("echo.py").write_text(TASK.replace('"item"', '"renamed"'))
    assert "Reusing train" in succeed("rasp-train", *OPTIONS).err
    assert "<pre>" not in Path("runs/echo/report.html").read_text()
