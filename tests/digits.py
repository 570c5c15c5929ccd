"""Tables for the planted GPT-2. Of the digits a, b, c..., it writes (a + b) mod 4, and holds c."""

import numpy as np
import pandas as pd
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

DIGITS, _ROWS, _LENGTH = 4, 200, 8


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
