"""A command on several hosts. The first owns the run folder, and tells the others what to join in.

The others read no run folder and write nothing, so the hosts need no shared disk.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from experiments.console import Outcome
from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import Plan, make_plan
from jax_rasp.decoder.train import Snapshot, initial_snapshot, train
from jax_rasp.runtime import hosts
from jax_rasp.runtime.compiling import keep_compiled
from jax_rasp.runtime.devices import choose_devices, spans_hosts, using
from stats.errors import InputError

_DONE = "null"
_in_job: list[str] = []


@contextmanager
def with_others(job: str, plan: Plan, snapshot: Snapshot) -> Iterator[None]:
    """Have the other hosts `train` from the snapshot, or `probe` it, as this one does inside."""
    if spans_hosts():
        order = {"job": job, "task": plan.argument, "settings": plan.values}
        hosts.text_from_first_host(json.dumps(order | {"step": snapshot.step}))
        hosts.from_first_host(vars(snapshot))
    _in_job[:] = [job]
    yield
    _in_job.clear()


def _follow() -> None:
    while order := json.loads(hosts.text_from_first_host()):
        settings = {name: str(value) for name, value in order["settings"].items()}
        plan = make_plan(order["task"], overrides=settings)
        blank = replace(initial_snapshot(plan.settings), losses=np.zeros(order["step"], np.float32))
        snapshot = Snapshot(**hosts.from_first_host(vars(blank)))
        if order["job"] == "train":
            train(plan.task, plan.settings, snapshot)
        else:
            Subject.decoder(plan, snapshot.params).probe()


def on_every_host(command: Callable[[], Outcome], device: str) -> Outcome:
    if ":" in device:
        raise InputError(f"--distributed uses every device. Name a platform, not {device}.")
    keep_compiled()
    if not hosts.join():
        with using(choose_devices(device)):
            _follow()
        return Outcome({})
    try:
        outcome = command()
    except BaseException:
        if not _in_job:  # inside a job they cannot listen; JAX ends them when this host is gone
            hosts.text_from_first_host(_DONE)
        raise
    hosts.text_from_first_host(_DONE)
    return outcome
