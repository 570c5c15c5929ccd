import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

import cli


class Result(NamedTuple):
    status: int
    out: str
    err: str


def subspan(*arguments):
    """Run a command in this process, as the console script would."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        patch.object(sys, "argv", ["subspan", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            cli.main()
        except SystemExit as stop:
            status = stop.code
    return Result(status, out.getvalue(), err.getvalue())


def run_python_here(arguments, *limits, **popen):
    """For gpu-check's pieces: a process of its own would import and compile everything again. Its
    call of pytest is tested in test_bench.py."""
    from experiments.tools.bench.commands import CLI, Ending

    result = subspan(*arguments[1:]) if arguments[0] == CLI else Result(0, "", "left out")
    return Ending(result.status, result.err, 0)


def figures_only_in(*names):
    """Inside, only the run folders of these names get figures, which are slow to draw."""
    from experiments.report import page

    def save(run, figures, kinds, save_all=page._save_figures):
        return save_all(run, figures, kinds) if run.path.name in names else {}

    return patch.object(page, "_save_figures", save)


def intervening_on_any_model():
    """Inside, a model is erased and swapped although it cannot do its task, as no tiny one can."""
    return patch("experiments.rasp.results.Results.possible", lambda self, steps: list(steps))


def succeed(*arguments):
    result = subspan(*arguments)
    assert result.status == 0, result.err
    return result
