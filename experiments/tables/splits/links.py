"""What links the rows of a table: their words, their cells and their answers."""

import numpy as np
import pandas as pd

from experiments.method.examples import Codes

WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S"  # Chinese and Japanese count by the character
LARGEST_SHARE = 1 / 8  # of the rows. What more of them have in common is a template.


def codes_of(values: pd.Series) -> Codes:
    return pd.factorize(values)[0]


def answer_codes(answers: pd.Series, foils: pd.Series) -> list[Codes]:
    """In one numbering. Under --keep spaces, " was" and "was" are still one answer."""
    return np.split(codes_of(pd.concat([answers, foils]).str.strip()), 2)
