"""A task whose model is compiled from its program: its plan, and the stage that writes it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from experiments.console import note
from experiments.method.findings import Findings
from experiments.rasp.plans.plan import Plan, make_plan
from experiments.rasp.plans.presets import PRETRAINED_SETTINGS
from experiments.run_folder.folder import RunFolder
from jax_rasp.compiler.layout import lay_out
from jax_rasp.compiler.weights import Compiled
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.settings import DecoderSettings, TrainingConfig
from jax_rasp.decoder.train import Snapshot
from stats.errors import InputError

SETTINGS = PRETRAINED_SETTINGS

_VOCAB_SIZE = 24
_TRAIN_LENGTH, _TEST_LENGTH = 16, 20
# So few tokens give few sequences, and more of them have to be held out for the tests.
_HOLDOUT = 0.25
STUDY_SIZES = {
    "test_samples": 64,
    "probe_tokens": 2000,
    "probe_splits": 1,
    "erase_lengths": 4,
    "interchange_pairs": 512,
    "interchange_steps": 100,
    "rank_step": 4,
}
# A checkpoint is filed under a step of training, so a compiled model counts as trained for one.
_ONE_STEP = TrainingConfig(dataset_size=1, batch_size=1, learning_rate=1, final_learning_rate=1)


def _small_settings(argument: str, preset: str) -> dict[str, Any]:
    """The width grows with the vocabulary and the length. At least two of the task's lengths are
    fitted on, and one more is tested."""
    plan = make_plan(argument, "quick")
    lengths = plan.task.lengths(plan.settings.data.items)[:3]
    train_length = max(_TRAIN_LENGTH, lengths[:2][-1])
    small = {"train_length": train_length, "test_length": max(_TEST_LENGTH, lengths[-1])}
    if plan.file is None:
        small["vocab_size"] = _VOCAB_SIZE
    return small | {"holdout": _HOLDOUT} | ({} if preset == "smoke" else STUDY_SIZES)


def with_compiled_model(plan: Plan) -> Plan:
    data = plan.settings.data
    layout = lay_out(plan.task.program, data.vocab_size, data.longest)
    training = replace(_ONE_STEP, dataset_size=round(1 / (1 - data.holdout)))
    return replace(plan, settings=DecoderSettings(layout.config, data, training), layout=layout)


def compiled_plan(
    argument: str, preset: str, overrides: Mapping[str, str], program: str | None = None
) -> Plan:
    """`program` names one of a task file's `PROGRAMS`. Only `smoke` differs among the presets."""
    if stray := [name for name in overrides if name not in SETTINGS]:
        raise InputError(
            f"A compiled model has no setting {stray[0]!r}: its program fixes its shape, and it is "
            f"not trained. Choose from: {', '.join(SETTINGS)}."
        )
    small = {name: str(value) for name, value in _small_settings(argument, preset).items()}
    # The trained decoder that these settings also describe is replaced below.
    changes = small | {"positions": "4096"} | dict(overrides)
    plan = make_plan(argument, "smoke" if preset == "smoke" else "quick", changes)
    return with_compiled_model(plan.with_program(program) if program else plan)


def compile_model(run: RunFolder, plan: Plan) -> Findings:
    layout, config = plan.layout, plan.settings.decoder
    assert layout is not None
    note(
        f"  {config.vocab_size - 2} items and up to {config.positions} tokens take {config.depth} "
        f"layers of width {config.width}. --set vocab_size, train_length or test_length changes "
        "that."
    )
    compiled = Compiled(layout, plan.settings.seed)
    params = compiled.params()
    zeros = jax.tree.map(np.zeros_like, params)
    if checkpoint.restore(run.path / "checkpoints", plan.settings) is None:
        checkpoint.save(
            run.path / "checkpoints", Snapshot(params, zeros, zeros, np.zeros(1, np.float32))
        )
    findings, rows = Findings(), []
    for name, variable in layout.graph.named.items():
        findings.arrays[f"{name}/basis"] = compiled.subspace(name)
        findings.arrays[f"{name}/values"] = variable.values
        placed = {"layer": layout.layer_of(variable), "rank": len(variable)}
        rows.append({"variable": name, **placed, "read": layout.is_read(variable)})
    findings.tables["compiled"] = pd.DataFrame(rows)
    parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
    shape = {name: asdict(config)[name] for name in ("depth", "width", "heads")}
    findings.details = shape | {"parameters": parameters}
    return findings
