"""Small runs of each study, and a summary of their stage keys and tables.

`python -m tests.pinned` rewrites tests/fixtures/pinned.json. Do that only for a change that is
meant to move a result.
"""

import hashlib
import json
import tempfile
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from huggingface_hub import constants

from tests.command_line import intervening_on_any_model, succeed
from tests.tiny_models import tiny_model, tiny_tokenizer

FIXTURE = Path(__file__).parent / "fixtures" / "pinned.json"

_SHORT = "--set=vocab_size=24 --set=train_length=12 --set=test_length=16"
RUNS = {
    "rasp": f"rasp-study count {_SHORT}",
    "fars": "llm-study --model=pinned/llama --pair=en-math --pair=en-code",
    "pretrained": f"rasp-erase copy --model=pinned/llama --layers=1 --shots=2 {_SHORT}",
}
# t-SNE amplifies rounding without bound.
_UNSTABLE_TABLES = {"tsne"}


def _save_in_hub(hub):
    """A hub model's version is its commit, and NumPy's weights are the same in every version of
    transformers."""
    model, rng = tiny_model("llama"), np.random.default_rng(0)
    for _, weights in sorted(model.named_parameters()):
        if weights.ndim > 1:
            weights.data = torch.tensor(rng.normal(0, 0.2, weights.shape), dtype=torch.float32)
    cached, commit = hub / "models--pinned--llama", "0" * 40
    model.save_pretrained(cached / "snapshots" / commit)
    tiny_tokenizer().save_pretrained(cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)


def run(name, folder):
    _save_in_hub(folder / "hub")
    offline = patch.multiple(constants, HF_HUB_CACHE=str(folder / "hub"), HF_HUB_OFFLINE=True)
    with offline, intervening_on_any_model():
        succeed(*RUNS[name].split(), "--preset=smoke", "--device=cpu", "--out", folder / name)
    return folder / name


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
    summaries = {}
    for name in RUNS:
        with tempfile.TemporaryDirectory() as folder:
            summaries[name] = summarise(run(name, Path(folder)))
    text = json.dumps(summaries, indent=1)
    FIXTURE.write_text(
        text.replace("[\n     ", "[").replace(",\n     ", ", ").replace("\n    ]", "]")
    )
