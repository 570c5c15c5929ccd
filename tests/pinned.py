"""Small runs of each study, and a summary of their stage keys and tables.

`python -m tests.pinned [RUN...]` rewrites tests/fixtures/pinned.json. Do that only for a change
that is meant to move a result.
"""

import hashlib
import json
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from huggingface_hub import constants

import tests.conftest  # noqa: F401  Its compiler flags decide how JAX rounds.
from experiments.tools.calibrate.sentences import in_some_contexts
from tests.command_line import intervening_on_any_model, succeed
from tests.lexicon import lexicon_model
from tests.tiny_models import tiny_model, tiny_tokenizer

FIXTURE = Path(__file__).parent / "fixtures" / "pinned.json"

_SHORT = "--set=vocab_size=24 --set=train_length=12 --set=test_length=16"
_SMOKE = "--preset=smoke --device=cpu --out=run"
_ASK = "ask table.csv --at=subject --device=cpu"
RUNS = {
    "rasp": [f"rasp-study count {_SHORT} {_SMOKE}"],
    "fars": [f"llm-study --model=pinned/llama --pair=en-math --pair=en-code {_SMOKE}"],
    "pretrained": [f"rasp-erase copy --model=pinned/llama --layers=1 --shots=2 {_SHORT} {_SMOKE}"],
    "ask": [
        f"{_ASK} --model=pinned/lexicon --layers=1,3,5 --across=context --out=run",
        "steer run --toward=plural --prompt=The --strength=2 --max-new-tokens=2 --device=cpu",
    ],
    "compare": [
        f"{_ASK} --model=pinned/noisy --layers=1,3,5 --out=first",
        f"{_ASK} --model=pinned/lexicon --layers=1,3,5 --out=second",
        "compare first second --device=cpu --out=run",
    ],
}
"""The commands of each, which leave the folder `run`."""
# t-SNE amplifies rounding without bound.
_UNSTABLE_TABLES = {"tsne"}


def _add_noise(model, spread, *, keep):
    """NumPy's draws are the same in every version of PyTorch and transformers."""
    rng = np.random.default_rng(0)
    for _, weights in sorted(model.named_parameters()):
        if weights.ndim > 1:
            noise = torch.tensor(rng.normal(0, spread, weights.shape), dtype=torch.float32)
            weights.data = keep * weights.data + noise
    return model


def save_in_hub(hub):
    """A hub model's version is its commit."""
    lexicon, words = lexicon_model()
    models = {
        "llama": (_add_noise(tiny_model("llama"), 0.2, keep=False), tiny_tokenizer()),
        "lexicon": (lexicon, words),
        "noisy": (_add_noise(lexicon_model()[0], 0.01, keep=True), words),
    }
    for name, parts in models.items():
        cached, commit = hub / f"models--pinned--{name}", "0" * 40
        for part in parts:
            part.save_pretrained(cached / "snapshots" / commit)
        (cached / "refs").mkdir()
        (cached / "refs" / "main").write_text(commit)


def run(name, folder):
    save_in_hub(folder / "hub")
    in_some_contexts(np.random.default_rng(0)).to_csv(folder / "table.csv", index=False)
    offline = patch.multiple(constants, HF_HUB_CACHE=str(folder / "hub"), HF_HUB_OFFLINE=True)
    with offline, intervening_on_any_model(), chdir(folder):
        for command in RUNS[name]:
            succeed(*command.split())
    return folder / "run"


def _column_summary(column):
    """A hash for text. For numbers, their mean size and a mean that also sees their order."""
    if not pd.api.types.is_numeric_dtype(column):
        return hashlib.sha256(repr(column.fillna("").tolist()).encode()).hexdigest()[:12]
    values = np.nan_to_num(column.to_numpy(float), nan=-1)
    weights = np.random.default_rng(0).random(len(values))
    return [float(f"{mean:.6g}") for mean in (np.abs(values).mean(), (weights * values).mean())]


def summarise(folder):
    stages = json.loads((folder / "manifest.json").read_text())["stages"]
    tables = {path.stem: pd.read_csv(path) for path in sorted(folder.glob("tables/*.csv"))}
    return {
        "keys": {name: stage["key"] for name, stage in stages.items()},
        "shapes": {name: f"{len(table)}: {' '.join(table)}" for name, table in tables.items()},
        "columns": {
            name: {column: _column_summary(table[column]) for column in table}
            for name, table in tables.items()
            if name not in _UNSTABLE_TABLES
        },
    }


if __name__ == "__main__":
    summaries = json.loads(FIXTURE.read_text())
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as folder:
            summaries[name] = summarise(run(name, Path(folder)))
    text = json.dumps(summaries, indent=1)
    FIXTURE.write_text(
        text.replace("[\n     ", "[").replace(",\n     ", ", ").replace("\n    ]", "]")
    )
