"""Stand-ins for the command that a sweep's jobs run, and for Slurm's programs."""

import os
from pathlib import Path

from tests.manual import ROOT

_CHEAP_JOB = f"""
import json, os, pathlib, shutil, sys
(out,) = [word.removeprefix("--out=") for word in sys.argv if word.startswith("--out=")]
shutil.copytree({str(ROOT / "tests/fixtures/format-1/task")!r}, out, dirs_exist_ok=True)
manifest = pathlib.Path(out, "manifest.json")  # which lists figures that the fixture leaves out
manifest.write_text(json.dumps(json.loads(manifest.read_text()) | dict(derived=[])))
print(os.environ.get("CUDA_VISIBLE_DEVICES"))
"""

# A job is a script in scripts/, and a file in queue/ that holds its state. Nothing runs unasked:
# each time that the queue is looked at, the oldest job that is not held runs to its end.
_STEP = """
[ -e $S/hold ] && return
for file in $(ls $S/queue | sort -n); do
  case $(cat $S/queue/$file) in
    SUSPENDED*) state=$(cat $S/queue/$file); echo ${state#SUSPENDED } > $S/queue/$file; break;;
    PENDING) SLURM_JOB_ID=$file bash $S/scripts/$file >> $S/log 2>&1
      echo COMPLETED > $S/past/$file; rm $S/queue/$file; break;;
    *) mv $S/queue/$file $S/past; break;;
  esac
done
"""
_PROGRAMS = {
    "sbatch": """
if [ $(ls $S/queue | wc -l) -ge $(cat $S/limit) ]; then
  echo refused >> $S/refusals; echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1
fi
id=$(( $(ls $S/scripts | wc -l) + 1 ))
cp "$1" $S/scripts/$id; cp $S/first_state $S/queue/$id
[ -e $S/signal-$id ] && kill -$(cat $S/signal-$id) $PPID
echo Submitted batch job $id""",
    "squeue": """step; [ -e $S/no_squeue ] && exit 1
for id in $(ls $S/queue); do echo "$id|$(cut -d' ' -f1 $S/queue/$id)"; done""",
    "sacct": """[ -e $S/no_sacct ] && exit 1
echo 'JobID|State'
for file in $S/queue/* $S/past/*; do echo "${file##*/}|$(cut -d' ' -f1 $file)"; done""",
    "scancel": 'for id in "$@"; do rm $S/queue/$id; echo CANCELLED > $S/past/$id; done',
    "srun": 'while [[ "$1" == --* ]]; do [[ "$1" =~ ^--(output|error)$ ]] && shift; shift; done\n'
    'exec "$@"',
}


def use_cheap_jobs(monkeypatch, folder):
    """Each job copies a finished run folder, in place of computing one."""
    program = folder / "cheap_job.py"
    program.write_text(_CHEAP_JOB)
    monkeypatch.setattr("experiments.tools.sweep.command._PROGRAM", program)
    return program


def put_modules_in_the_way():
    Path("experiments").mkdir()
    for file in ("stats.py", "experiments/__init__.py", "submitit.py", "argparse.py"):
        Path(file).write_text("raise SystemExit('a file of the user was imported')")


class Slurm:
    def __init__(self, monkeypatch, folder):
        self.folder = folder
        for name in ("bin", "scripts", "queue", "past"):
            (folder / name).mkdir(parents=True)
        for name, body in _PROGRAMS.items():
            start = f"#!/bin/bash\nshopt -s nullglob\nS='{folder}'\nstep() {{{_STEP}}}\n"
            (folder / "bin" / name).write_text(f"{start}{body}\n")
            (folder / "bin" / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        self.set("limit", 100)
        self.set("first_state", "PENDING")

    def set(self, name, value=""):
        (self.folder / name).write_text(f"{value}\n")

    def jobs(self, kind):
        """The ids under `scripts` (all that were accepted), `queue` or `past`."""
        return sorted(int(path.name) for path in (self.folder / kind).iterdir())

    def script(self, number):
        return (self.folder / "scripts" / str(number)).read_text().splitlines()
