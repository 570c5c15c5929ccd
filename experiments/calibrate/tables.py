"""`ask` on a compiled GPT-2. Of the digits a, b, c..., it writes (a + b) mod 4, and holds c."""

from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from experiments.calibrate.as_gpt2 import as_gpt2
from experiments.calibrate.programs import DIGITS, Truth, digit, write
from experiments.calibrate.trial import Trial
from experiments.resources.language_model import Loaded, ModelSource
from experiments.resources.loading import Loading
from experiments.run_folder.folder import open_run
from experiments.table.question import make_question, read_study_table
from experiments.table.stages import AskStages, derive_tables
from jax_rasp.compiler.layout import lay_out
from jax_rasp.compiler.weights import Compiled
from jax_rasp.rasp import named
from jax_rasp.sequences import Seq
from llm_bridge.loading.prompts import PLAIN

TRUTHS = {
    "used": Truth(held=True, used=True),
    "held but unread": Truth(held=True, used=False),
    "a correlate": Truth(held=True, used=False),
    "random labels": Truth(held=False, used=False),
}

_ROWS, _LENGTH = 200, 8
_NOISE = 0.01  # of each weight, so that a little of everything reaches the output


def _model(x: Seq) -> Seq:
    a, b, _ = (named(letter, digit(x, letter)) for letter in "abc")
    return write(x, a + b)


def digit_tokenizer() -> PreTrainedTokenizerFast:
    """Its brackets are EOS and BOS."""
    words = [*map(str, range(DIGITS)), "]", "["]
    core = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core)


def table(case: str, seed: int) -> pd.DataFrame:
    """Only the correlate has pairs. Its label is c, which equals a in four pairs of five."""
    rng = np.random.default_rng([seed, 1])
    distinct = rng.choice(DIGITS**_LENGTH, _ROWS, replace=False)
    digits = distinct[:, None] // DIGITS ** np.arange(_LENGTH) % DIGITS
    digits[:, [0, 2]] %= 2
    more = {}
    if case == "a correlate":
        digits[1::2], pair = digits[::2], np.arange(_ROWS) // 2
        digits[:, 2] = np.arange(_ROWS) % 2
        digits[:, 0] = np.where(pair % 5 > 0, digits[:, 2], digits[:, 0])
        more = {"pair": pair, "foil": (1 - digits[:, 0] + digits[:, 1]) % DIGITS}
    labels = {"random labels": rng.integers(2, size=_ROWS), "used": digits[:, 0]}
    columns = {
        "text": [f"[ {' '.join(map(str, row))} ] [" for row in digits],
        "label": labels.get(case, digits[:, 2]),
        "answer": digits[:, :2].sum(axis=1) % DIGITS,
    }
    return pd.DataFrame(columns | more)


def _verdict(source: ModelSource, case: str, seed: int) -> str:
    studied = read_study_table(table(case, seed), None, ["last"], None, seed, None)
    question = make_question(studied, source, PLAIN, ["block"], None, smoke=False)
    with TemporaryDirectory() as folder, open_run(Path(folder), "ask") as run:
        AskStages(run, question, source).run_all()
        derive_tables(run)
        return run.table("verdicts")["verdict"].item()


def trials(seed: int) -> Iterator[Trial]:
    layout, rng = lay_out(_model, DIGITS + 2, 2 * _LENGTH), np.random.default_rng([seed, 0])
    params = jax.tree.map(
        lambda weights: np.float32(weights * rng.normal(1, _NOISE, weights.shape)),
        Compiled(layout, seed).params(),
    )
    model = Loaded(as_gpt2(layout.config, params), digit_tokenizer(), "compiled")
    for case, truth in TRUTHS.items():
        verdict = _verdict(ModelSource(model, Loading(device="cpu"), seed), case, seed)
        yield Trial(case, "decodable", truth.held, verdict, verdict.startswith("decodable"))
        yield Trial(case, "used", truth.used, verdict, verdict == "decodable and used")
