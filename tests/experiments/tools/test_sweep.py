import json
from pathlib import Path

import pandas as pd
import pytest

from experiments.api.result import load
from experiments.tools.sweep.grid import read_sweep
from tests.command_line import subspan, succeed
from tests.experiments.tools.sweep_stand_ins import put_modules_in_the_way, use_cheap_jobs
from tests.manual import DOCS, SCALE, TUTORIAL_FILE, blocks, commands

(GRID,) = blocks(SCALE, "toml")
GRID = GRID.replace('"sort", "count"]', '"gaps.py", "sort"]  # é').replace("[0, 1]", "[0]")
GRID = GRID.replace("quick", "smoke").replace("depth = 2", "depth = 1")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def runs_of(result):
    return {
        row["run"][:4]: (row["state"], row["ran"])
        for row in json.loads(result.out)["tables"]["Runs"]
    }


def test_a_failed_job_stops_no_other_and_is_the_only_one_run_again():
    Path("plans").mkdir()
    Path("plans/grid.toml").write_text(GRID, encoding="utf-8")
    Path("plans/gaps.py").write_text(TUTORIAL_FILE + "\n1 / 0")
    first = subspan("sweep", "plans/grid.toml", "--json")
    assert first.status == 1
    assert runs_of(first) == {"gaps": ("failed", "now"), "sort": ("done", "now")}
    assert "ZeroDivisionError" in Path("runs/grid/report.html").read_text(encoding="utf-8")
    log = Path("runs/grid/jobs/sort-seed-0.log")
    written = log.stat().st_mtime_ns

    Path("plans/gaps.py").write_text(TUTORIAL_FILE)
    _, name, file = commands(SCALE)[1]
    second = succeed(name, f"plans/{file}", "--json")
    assert runs_of(second) == {"gaps": ("done", "now"), "sort": ("done", "earlier")}
    assert log.stat().st_mtime_ns == written
    combined = pd.read_csv("runs/grid/tables/exact_match.csv")
    own = pd.read_csv("runs/grid/runs/sort-seed-0/tables/exact_match.csv")
    assert combined["run"].nunique() == 2
    assert combined.query("run == 'sort-seed-0'")["n"].tolist() == own["n"].tolist()
    assert "ZeroDivisionError" not in Path("runs/grid/report.html").read_text(encoding="utf-8")


@pytest.fixture
def cheap_jobs(monkeypatch, tmp_path, without_figures):
    use_cheap_jobs(monkeypatch, tmp_path)


@pytest.mark.usefixtures("cheap_jobs")
@pytest.mark.parametrize("gpus", ["2,3", None])
def test_a_local_job_sees_the_gpus_that_the_sweep_saw(monkeypatch, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus or "")
    if gpus is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    Path("grid.toml").write_text('[grid]\ntask = ["count"]')
    succeed("sweep", "grid.toml")
    assert Path("runs/grid/jobs/count.log").read_text().strip() == str(gpus)


@pytest.mark.usefixtures("cheap_jobs")
def test_a_local_job_ignores_the_modules_in_the_working_folder():
    put_modules_in_the_way()
    Path("grid.toml").write_text('[grid]\ntask = ["count"]')
    succeed("sweep", "grid.toml")


@pytest.mark.usefixtures("cheap_jobs")
def test_a_value_of_the_grid_is_no_formula():
    Path("grid.toml").write_text('[grid]\ntask = ["count"]\ndevice = ["=1+1", "@A1"]')
    succeed("sweep", "grid.toml")
    for name in ("runs", "exact_match"):
        assert set(pd.read_csv(f"runs/grid/tables/{name}.csv")["device"]) == {"'=1+1", "'@A1"}
        assert set(load("runs/grid").tables[name]["device"]) == {"=1+1", "@A1"}


@pytest.mark.usefixtures("cheap_jobs")
def test_a_job_with_a_damaged_file_runs_again_and_notes_on_the_sweep_are_kept():
    Path("grid.toml").write_text('[grid]\ntask = ["count"]')
    succeed("sweep", "grid.toml")
    table = Path("runs/grid/tables/runs.csv")
    pd.read_csv(table).assign(notes="mine").to_csv(table, index=False)
    Path("runs/grid/runs/count/tables/loss.csv").write_text("step,lo")
    assert runs_of(succeed("sweep", "grid.toml", "--json")) == {"coun": ("done", "now")}
    assert "mine" in Path("runs/grid/superseded/edited-1/tables/runs.csv").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end):
    Path("clean.toml").write_text(GRID, encoding="utf-8")
    Path("saved.toml").write_bytes(GRID.replace("\n", line_end).encode(encoding))
    assert read_sweep(Path("saved.toml")) == read_sweep(Path("clean.toml"))


def test_an_accent_whose_encoding_cannot_be_told_reaches_no_job():
    text = 'command = "llm-extract"\n[grid]\nseed = [0]\n[options]\nsuffix = " Résultat :"\n'
    Path("saved.toml").write_text(text, encoding="cp1252")
    with pytest.raises(ValueError, match="save it as UTF-8"):
        read_sweep(Path("saved.toml"))


def test_the_grid_is_the_product_of_its_lines():
    Path("grid.toml").write_text(
        '[grid]\nseed = [0, 1]\nmodel = ["a/b", "a-b"]\n'
        '[options]\npair = ["en-math", "en-zh"]\nchat_template = true\n'
    )
    jobs = read_sweep(Path("grid.toml")).jobs
    assert len({job.name for job in jobs}) == 4
    assert jobs[2].arguments == (
        *("llm-study", "--pair=en-math", "--pair=en-zh", "--chat-template"),
        *("--seed=1", "--model=a/b", "--"),
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "needs a [grid]"),
        ("[grid\n", "not valid TOML"),
        ("grid = 3", "a table"),
        ("[grids]", "grid"),
        ("[grid]\ntask = []", "task takes"),
        ("[grid]\nseed = [1, 1]", "comes twice"),
        ("[grid]\nseed = [-1]", "--seed"),
        ("[grid]\nsede = [1]", "--seed"),
        ("[grid]\nout = ['a']", "cannot set out"),
        ("[grid]\nseed = 1\n[options]\nseed = 2", "both"),
        ("command = 'sweep'\n[grid]\nseed = 1", "rasp-train"),
        ("parallel = 0\n[grid]\nseed = 1", "at least 1"),
        (f"[grid]\nseed = {[*range(40)]}\ninstances = {[*range(40)]}", "1,600 jobs"),
    ],
)
def test_a_bad_file_is_refused_before_any_job(text, cause):
    Path("grid.toml").write_text(text)
    result = subspan("sweep", "grid.toml")
    assert (result.status, len(result.err.splitlines())) == (2, 1)
    assert cause in result.err
    assert not Path("runs").exists()


def test_a_sweep_takes_tables(model_folders, tmp_path):
    pd.read_csv(DOCS / "examples" / "sentiment.csv")[:40].to_csv(
        tmp_path / "plain.csv", index=False
    )
    options = f'model = {json.dumps(str(model_folders[0]))}\npreset = "smoke"'
    (tmp_path / "grid.toml").write_text(f'[grid]\ntable = ["plain.csv"]\n[options]\n{options}')
    succeed("sweep", tmp_path / "grid.toml", "--out", tmp_path / "sweep")
    gathered = load(tmp_path / "sweep")
    assert gathered.verdicts["table"].tolist() == ["plain.csv"]
    assert "Every check" in gathered.report.read_text(encoding="utf-8")
