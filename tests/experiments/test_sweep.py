import json
import os
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
import submitit  # noqa: F401 (importing it closes logging streams, which must not happen in a test)

from experiments.result import load
from experiments.sweep import launch
from experiments.sweep.grid import read_sweep
from tests.command_line import subspan, succeed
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


def test_the_slurm_script_has_the_settings_and_runs_the_job(tmp_path, monkeypatch):
    # Stand-ins for Slurm: sbatch keeps the script and runs it here.
    programs = {
        "sbatch": 'cp "$1" submitted.sh; echo Submitted batch job 7\n'
        "(sleep 1; SLURM_JOB_ID=7 bash submitted.sh; touch ended) > job.log 2>&1 &",
        "sacct": "echo 'JobID|State|NodeList'; [ -e ended ] && echo '7|COMPLETED|here'; true",
        "srun": f'while [ "$1" != {shlex.quote(sys.executable)} ]; do shift; done; exec "$@"',
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    Path("grid.toml").write_text(
        'launcher = "slurm"\n[grid]\ntask = ["reverse"]\n'
        '[slurm]\npartition = "gpu"\ntime = 90\ngpus_per_node = 2\nmem = "16G"\n'
    )
    result = subspan("sweep", "grid.toml")
    script = Path("submitted.sh").read_text().splitlines()
    wanted = ("partition=gpu", "time=90", "gpus-per-node=2", "mem=16G", "job-name=subspan")
    assert {f"#SBATCH --{setting}" for setting in wanted} <= set(script)
    assert any(line.startswith("srun") and sys.executable in line for line in script)
    assert result.status == 1
    assert "Unknown task 'reverse'" in result.out


def test_a_local_job_sees_the_gpus_that_the_sweep_saw(tmp_path, monkeypatch):
    program = tmp_path / "show.py"
    program.write_text("import os; print(os.environ.get('CUDA_VISIBLE_DEVICES'))")
    monkeypatch.setattr(launch, "_PROGRAM", program)
    monkeypatch.setenv("SUBMITIT_EXECUTOR", "local")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for gpus in ("2,3", None):
        job = launch.Launch([], tmp_path, tmp_path / "job.json", "key", gpus)
        job()
        assert job.log.read_text().strip() == str(gpus)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_reads_the_same_however_it_was_saved(encoding, line_end):
    Path("clean.toml").write_text(GRID, encoding="utf-8")
    Path("saved.toml").write_bytes(GRID.replace("\n", line_end).encode(encoding))
    assert read_sweep(Path("saved.toml")) == read_sweep(Path("clean.toml"))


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
