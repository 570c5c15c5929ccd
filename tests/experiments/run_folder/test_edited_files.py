"""Run folders whose files someone has edited, saved from a spreadsheet, or may only read."""

import errno
import shutil
from pathlib import Path

import pandas as pd
import pytest
from filelock import FileLock

from experiments.api.result import load
from experiments.report.page import Opening, write_page
from experiments.report.plotting import panels
from experiments.run_folder.folder import Stage, open_run
from stats.errors import InputError
from tests.command_line import subspan, succeed
from tests.experiments.run_folder.test_runs import ensure
from tests.manual import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"
WRITTEN = "label,layer,value,low,passed\n01,-1,1.0,,True\né,1000,0.0,0.25,False\n"


@pytest.fixture
def table(tmp_path):
    """The file of a finished stage's table."""
    rows = {"label": ["01", "é"], "layer": [-1, 1000], "value": [1.0, 0.0], "low": [None, 0.25]}
    with open_run(tmp_path) as run:
        run.ensure(
            Stage(name="only", settings={}, seed=0, outputs=["tables/t.csv"]),
            lambda: run.write_table("t", pd.DataFrame(rows).assign(passed=[True, False])),
        )
    assert (tmp_path / "tables/t.csv").read_text(encoding="utf-8") == WRITTEN
    return tmp_path / "tables/t.csv"


def read(table):
    with open_run(table.parents[1]) as run:
        return run.table("t")


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + WRITTEN.replace("\n", "\r\n"),
        WRITTEN.replace("\n", "\r"),
        WRITTEN.replace("\n", "\r\n").rstrip(),
        WRITTEN.replace("\n", ",,\n") + ",,,,,,\n",
        WRITTEN.replace(".0,", ",").replace("True", "TRUE").replace("0.25", "2.50E-01"),
    ],
)
def test_a_table_that_a_spreadsheet_saved_again_reads_the_same(table, saved):
    before = read(table)
    table.write_bytes(saved.encode())
    pd.testing.assert_frame_equal(read(table), before)


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (WRITTEN.replace("value", "score"), "no column 'value'"),
        (WRITTEN.replace("0.25", "n/a"), "line 3 has 'n/a' in the column 'low'"),
        (WRITTEN.replace("0.25", '"0,25"'), "'0,25'"),
        (WRITTEN.replace("0.25", "25%"), "'25%'"),
        (WRITTEN.replace("1000", "1.000"), "needs a whole number"),
        (WRITTEN.replace("False", "FALSCH"), "needs True or False"),
        (WRITTEN.replace("1.0", ""), "line 2 has nothing in the column 'value'"),
        (WRITTEN.replace("0.25", "0,25"), "line 3 has more cells"),
        (WRITTEN.replace(",", ";"), "semicolons"),
        (WRITTEN.replace("passed", "passed,low"), "two columns 'low'"),
        ("Results\n" + WRITTEN, "not the header"),
        (WRITTEN + "Total,,1.0,,\n", "line 4 has nothing"),
        (WRITTEN.partition("é")[0] + "\n\n", "cut short"),
        (WRITTEN.encode("cp1252"), "not UTF-8"),
        (WRITTEN.encode("utf-16"), "not UTF-8"),
        ("", "cut short"),
    ],
)
def test_an_edit_that_breaks_a_table_is_named_with_its_cause(table, saved, cause):
    table.write_bytes(saved if isinstance(saved, bytes) else saved.encode())
    result = subspan("report", table.parents[1])
    assert result.status == 2
    assert f"{table} is damaged" in result.err
    assert cause in result.err
    with pytest.raises(InputError, match=cause):
        load(table.parents[1])


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize(
    ("kind", "name", "column"),
    [("task", "exact_match", "exact_match"), ("model", "patch_summary", "value")],
)
def test_a_folder_that_records_no_columns_names_the_table_too(kind, name, column, tmp_path):
    rows = pd.read_csv(FORMAT_1 / kind / f"tables/{name}.csv", dtype=str)
    with_word = rows.assign(**{column: ["n/a", *rows[column][1:]]})
    for edited, cause in ((rows.drop(columns=column), column), (with_word, "line 2 has 'n/a'")):
        folder = shutil.copytree(FORMAT_1 / kind, tmp_path / kind, dirs_exist_ok=True)
        edited.to_csv(file := folder / f"tables/{name}.csv", index=False)
        result = subspan("report", folder)
        assert (result.status, str(file) in result.err, cause in result.err) == (2, True, True)


@pytest.mark.usefixtures("without_figures")
def test_a_report_says_which_tables_were_edited(tmp_path):
    file = shutil.copytree(FORMAT_1 / "task", tmp_path / "run") / "tables/loss.csv"
    pd.read_csv(file).round(1).to_csv(file, index=False)
    assert f"{file} has been edited" in succeed("report", tmp_path / "run").err
    assert "tables/loss.csv" in (tmp_path / "run/report.html").read_text(encoding="utf-8")


def derive(path, figure=None):
    with open_run(path) as run:

        def make():
            run.write_table("claims", pd.DataFrame({"stage": list(run.finished)}), derived=True)
            write_page(run, "title", Opening(["answer"], figure=figure), [])

        run.ensure_derived(make)


@pytest.mark.parametrize("then", ["another stage", "other settings", "the same"])
def test_notes_in_a_derived_table_are_kept(tmp_path, then):
    ensure(tmp_path)
    derive(tmp_path)
    notes = "stage,notes\nfirst,mine\n"
    (tmp_path / "tables/claims.csv").write_text(notes)
    ensure(tmp_path, "second" if then == "another stage" else "first", 1 + (then != "the same"))
    derive(tmp_path)
    assert [file.read_text() for file in tmp_path.glob("superseded/*/tables/claims.csv")] == [notes]
    assert "mine" not in (tmp_path / "tables/claims.csv").read_text()


def test_files_that_nobody_edited_are_not_kept(tmp_path):
    for name in ("first", "second"):
        ensure(tmp_path, name)
        derive(tmp_path)
    assert not (tmp_path / "superseded").exists()


def test_an_edit_to_a_stage_that_was_interrupted_is_kept(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ensure(tmp_path, fail=True)
    (tmp_path / "tables/first.csv").write_text("value\n7\n")
    ensure(tmp_path)
    assert (tmp_path / "superseded/edited-1/tables/first.csv").read_text() == "value\n7\n"


@pytest.mark.parametrize("name", ["report.html", "figures/plain.png"])
def test_a_report_or_a_figure_that_is_cut_short_is_drawn_again(tmp_path, name):
    figure = ("plain", lambda: panels(1)[0])
    ensure(tmp_path)
    derive(tmp_path, figure)
    whole = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(whole[:100])
    derive(tmp_path, figure)
    assert (tmp_path / name).read_bytes() == whole


@pytest.mark.usefixtures("without_figures")
def test_report_keeps_a_page_that_was_edited(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "task", tmp_path / "run")
    succeed("report", folder)
    (folder / "report.html").write_text("mine")
    succeed("report", folder)
    assert "mine" in [file.read_text("utf-8") for file in folder.glob("superseded/*/report.html")]


def test_load_reads_a_folder_that_is_in_use(tmp_path):
    folder = shutil.copytree(FORMAT_1 / "task", tmp_path / "run")
    with open_run(folder):
        assert "exact_match" in load(folder).tables


@pytest.fixture
def copies(study, tmp_path):
    return [shutil.copytree(study[0] / n, tmp_path / n) for n in ("tiny-gpt2", "tiny-llama")]


@pytest.mark.usefixtures("without_figures")
def test_read_only_runs_are_compared_and_left_as_they_are(copies, tmp_path, monkeypatch):
    """Root may write anywhere, so the lock fails here as it does on a read-only disk."""
    acquire = FileLock.acquire

    def refuse(lock, *arguments, **options):
        if Path(lock.lock_file).parent in copies:
            raise OSError(errno.EROFS, "Read-only file system", lock.lock_file)
        return acquire(lock, *arguments, **options)

    def files():
        return {path: path.stat().st_mtime_ns for run in copies for path in [run, *run.rglob("*")]}

    monkeypatch.setattr(FileLock, "acquire", refuse)
    (copies[0] / "report.html").unlink()
    before = files()
    succeed(
        "llm-compare", *copies, "--preset=smoke", "--protocol=paper", "--out", tmp_path / "both"
    )
    assert load(tmp_path / "both").tables["alignment"].size
    assert "claims" in load(copies[0]).tables
    result = subspan("report", copies[0])
    assert (result.status, f"{copies[0]} is read-only" in result.err) == (2, True)
    assert files() == before


@pytest.mark.usefixtures("without_figures")
def test_sorted_stimuli_are_not_matched_with_the_activations(copies, tmp_path):
    file = copies[0] / "tables/stimuli.csv"
    pd.read_csv(file, dtype=str).sort_values("text").to_csv(file, index=False)
    result = subspan("llm-compare", *copies, "--preset", "smoke", "--out", tmp_path / "both")
    assert (result.status, f"{file} was sorted" in result.err) == (2, True)
