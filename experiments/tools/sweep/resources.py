"""What each job of a sweep asks Slurm for: the `[slurm]` table, with its units and defaults."""

import re
from collections.abc import Mapping
from typing import Any

from stats.errors import InputError

_DAY = 24 * 60  # in minutes. submitit's own limit would be five.
_CPUS = ("cpus_per_task", "cpus_per_gpu")
_MEMORY = ("mem", "mem_per_cpu", "mem_per_gpu")
_LEAST_MEGABYTES = 1000


def _with_unit(name: str, given: object) -> str:
    """Slurm takes a bare number for megabytes, and nobody who writes 64 means that."""
    found = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]+)?) ?(?:([KMGT])(?:I?B)?)?", str(given).upper())
    if found is None:
        raise InputError(f'{name} under [slurm] takes a size such as "64G", not {given!r}.')
    amount = float(found[1])
    unit = found[2] or ("G" if amount < _LEAST_MEGABYTES else "M")
    if amount.is_integer() or unit == "K":
        return f"{amount:.0f}{unit}"
    return f"{amount * 1024:.0f}{'KMGT'['KMGT'.index(unit) - 1]}"  # Slurm takes no fractions


def further_options(table: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `sbatch` that submitit has no parameter for."""
    options = table.get("additional_parameters", {})
    if not isinstance(options, dict):
        raise InputError("additional_parameters under [slurm] must be a table.")
    return {name.replace("-", "_"): value for name, value in options.items()}


def slurm_parameters(table: Mapping[str, Any]) -> dict[str, Any]:
    """For submitit's `SlurmExecutor`. A value of `false` leaves the choice to the cluster."""
    named = {*table, *further_options(table)}
    defaults: dict[str, Any] = {"job_name": "subspan", "time": _DAY}
    if named.isdisjoint([*_CPUS, "exclusive"]):
        defaults["cpus_per_task"] = 4
    if named.isdisjoint([*_MEMORY, "exclusive"]):
        defaults["mem"] = "16G"
    parameters = {
        name: _with_unit(name, value) if name in _MEMORY else value
        for name, value in (defaults | dict(table)).items()
        if value is not False or name == "use_srun"
    }
    if "cpus_per_task" in parameters:  # some versions of srun do not inherit it from sbatch
        inherited = f"--cpus-per-task={parameters['cpus_per_task']}"
        parameters["srun_args"] = [inherited, *parameters.get("srun_args", [])]
    return parameters


def described(parameters: Mapping[str, Any]) -> str:
    """The resources that matter most, with their units."""
    sizes = [f"{name} = {parameters[name]}" for name in (*_CPUS, *_MEMORY) if name in parameters]
    limit = parameters.get("time")
    return ", ".join([*sizes, f"time = {limit} minutes"] if isinstance(limit, int) else sizes)
