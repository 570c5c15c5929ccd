"""`gpu-check`: the GPU tests, the benchmark and the `paper` presets, in turns of a few minutes.

Each piece is an ordinary command in a process of its own, since a GPU's error can spoil a whole
process. It is killed when the time is up, and its own run folder lets it carry on in the next turn.
"""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from experiments.console import Outcome, note
from experiments.report.presentation import draw_report
from experiments.report.timings import PRESENTATION
from experiments.run_folder.files import read_table
from experiments.run_folder.folder import RUNS, Stage, open_run
from experiments.tools.bench.benchmark import Setup
from experiments.tools.bench.catalogue import GPU_BENCHMARKS, describe_hardware
from experiments.tools.bench.command import outcome_of
from experiments.tools.bench.commands import CLI, Arguments, run_python
from experiments.tools.bench.subjects import random_model, saved
from jax_rasp.tasks import TASKS
from llm_bridge.loading import models

UNFINISHED = 3  # the exit status that asks for another turn

_PAPER = {"bench": "", "llm-study": "--preset=paper", "rasp-study": "--preset=paper"}
_SMOKE = {
    "bench": "--preset=smoke --repeats=1",
    "llm-study": "--preset=smoke --pair=en-math --layers=1 --protocol=paper",
    "rasp-study": "--preset=smoke --set=depth=1 --set=vocab_size=24 --set=train_length=12 "
    "--set=test_length=16",
}


def _pieces(setup: Setup) -> dict[str, Arguments]:
    """What Python is run with, by the name of the piece and of its folder in `setup.scratch`."""
    model = setup.scratch / "random-gpt2"  # the preset's own models would have to be downloaded
    if not (model / "tokenizer.json").exists():  # saved again, it would count as another model
        saved(random_model("gpt2", replace(setup, device="cpu")), model)
    commands = {name: ("bench", f"--only={name}") for name in GPU_BENCHMARKS}
    commands["paper_llm_study"] = ("llm-study", f"--model={model}")
    for task in ["count"] if setup.small else TASKS:
        commands[f"paper_{task}"] = ("rasp-study", task)
    # Named, so that pytest need not import all the others.
    tests = sorted((CLI.parent / "tests").rglob("test_*.py"))
    tests = [path for path in tests if "pytest.mark.gpu" in path.read_text(encoding="utf-8")]
    pieces: dict[str, Arguments] = {"tests": ["-m", "pytest", "-q", "-m", "gpu", *tests]}
    if not tests:
        pieces["tests"] = ["-c", "print('needs a clone, which has the tests')"]
    for name, (command, subject) in commands.items():
        sizes = (_SMOKE if setup.small else _PAPER)[command].split()
        place = [f"--device={setup.device}", f"--out={setup.scratch / name}"]
        pieces[name] = [CLI, command, subject, *sizes, *place]
    return pieces


def _attempt(arguments: Arguments, folder: Path, seconds: float, *, is_first: bool) -> pd.DataFrame:
    """A piece's rows, or TimeoutError if it is to go on. The first of a turn has all the time, so
    it has failed if it neither ends nor saves anything."""
    log, clock = folder.with_suffix(".log"), folder.with_suffix(".seconds")
    note(f"  Its output goes to {log}")
    timed = folder / "tables/bench.csv"
    timed.unlink(missing_ok=True)  # an earlier attempt's would hide a failure
    before, start = set(folder.rglob("*")), time.monotonic()
    try:
        status, said, _ = run_python(arguments, log, seconds, cwd=CLI.parent)
    except TimeoutError:
        if not is_first or set(folder.rglob("*")) - before:
            raise
        status, said = 1, "it saved nothing in a whole turn. Raise --minutes."
    finally:
        with clock.open("a") as turns:
            print(time.monotonic() - start, file=turns)
    if timed.exists():
        return read_table(timed)
    result = said.partition(" in ")[0] if folder.name == "tests" else "ran"
    if status:
        result = f"failed: {said or f'status {status}':.200}"
    spent = sum(map(float, clock.read_text().split()))
    times = dict.fromkeys(("our_seconds", "our_low", "our_high"), spent)
    return pd.DataFrame([{"work": folder.name, **times, "repeats": 1, "result": result}])


def gpu_check_command(*, preset: str, device: str, minutes: float, out: Path | None) -> Outcome:
    device, small = str(models.choose_device(device)), preset == "smoke"
    folder, hardware = out or RUNS / "gpu-check", describe_hardware(device)
    work, settings = folder.resolve() / "work" / preset, {"preset": preset, "hardware": hardware}
    with open_run(folder, "gpu check") as run:
        work.mkdir(parents=True, exist_ok=True)
        pieces = _pieces(Setup(small=small, device=device, seed=0, model=None, scratch=work))
        deadline = time.monotonic() + 60 * minutes
        tried: list[str] = []

        def compute(name: str) -> None:
            rows = _attempt(
                pieces[name], work / name, deadline - time.monotonic(), is_first=not tried
            )
            tried.append(name)
            run.write_table(f"parts/{name}", rows)

        for done, name in enumerate(pieces):
            outputs = [f"tables/parts/{name}.csv"]
            stage = Stage(name=name, settings=settings, seed=0, outputs=outputs, device=device)
            try:
                run.ensure(stage, partial(compute, name))
            except TimeoutError:
                note(f"{done} of {len(pieces)} pieces are done. Run this again to carry on.")
                return Outcome({}, status=UNFINISHED)
        table = pd.concat([run.table(f"parts/{name}") for name in pieces], ignore_index=True)

        def gather() -> None:
            run.write_table("bench", table.assign(hardware=hardware), derived=True)
            draw_report(run, PRESENTATION)

        run.describe({"preset": preset})
        # A piece that is tried again keeps its key, and gives other rows.
        report = run.ensure_derived(gather, also=table.to_csv())
        return outcome_of(
            run.table("bench"), {"table": folder / "tables/bench.csv", "report": report}
        )
