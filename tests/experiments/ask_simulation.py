"""`ask` on a GPT-2 whose weights are planted, so that the right verdict is known.

`python -m tests.experiments.ask_simulation SEEDS [FIRST]` counts the verdicts in each world.
"""

import sys
import tempfile
from collections import Counter
from functools import cache
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import subspan
from tests.planted import Planted, as_gpt2

ROWS = 200
WORLDS = ("random labels", "unread", "used", "correlate")

_PLANTED = Planted(values=4, width=48)


@cache
def _params():
    return _PLANTED.params()


def model_and_tokenizer(seed):
    """It writes (a + b) mod 4, and also holds c. Noise in the weights lets the rest leak in."""
    rng = np.random.default_rng([seed, 0])
    noisy = jax.tree.map(lambda w: w + rng.normal(0, 0.004, w.shape).astype(w.dtype), _params())
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate("0123][")}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    return as_gpt2(_PLANTED.settings.decoder, noisy), tokenizer


def table(world, seed):
    """Only the correlate has pairs. Its label is c, which equals a in four pairs of five."""
    rng = np.random.default_rng([seed, 1])
    distinct = rng.choice(4**8, ROWS, replace=False)
    items = distinct[:, None] // 4 ** np.arange(8) % 4
    items[:, [0, 2]] %= 2
    columns = {}
    if world == "correlate":
        items[1::2], pair = items[::2], np.arange(ROWS) // 2
        items[:, 2] = np.arange(ROWS) % 2
        items[:, 0] = np.where(pair % 5 > 0, items[:, 2], items[:, 0])
        columns = {"pair": pair}
    labels = {"random labels": rng.integers(2, size=ROWS), "used": items[:, 0]}
    answers = (items[:, 0] + items[:, 1]) % 4
    if world == "correlate":
        columns["foil"] = (1 - items[:, 0] + items[:, 1]) % 4
    texts = [f"[ {' '.join(map(str, row))} ] [" for row in items]
    return pd.DataFrame(
        {"text": texts, "label": labels.get(world, items[:, 2]), "answer": answers, **columns}
    )


def ask(world, seed, out):
    model, tokenizer = model_and_tokenizer(seed)
    return subspan.ask(table(world, seed), model, tokenizer, at="last", seed=seed, out=out)


def verdict_counts(world, seeds):
    counts = Counter()
    with patch("experiments.pages.page._save_figure", return_value=""):
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                counts[ask(world, seed, folder).verdicts["verdict"].item()] += 1
    return counts


if __name__ == "__main__":
    count, first = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0
    found = {world: verdict_counts(world, range(first, first + count)) for world in WORLDS}
    print(pd.DataFrame(found).fillna(0).astype(int))
