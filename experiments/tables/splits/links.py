"""Rows that are linked, directly or through others, form a group."""

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from experiments.method.examples import Codes, Rows

WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S"  # Chinese and Japanese count by the character
LARGEST_SHARE = 1 / 8  # of the rows. What more of them have in common is a template.


def codes_of(values: pd.Series) -> Codes:
    return pd.factorize(values)[0]


def answer_codes(answers: pd.Series, foils: pd.Series) -> list[Codes]:
    """In one numbering. Under --keep spaces, " was" and "was" are still one answer."""
    return np.split(codes_of(pd.concat([answers, foils]).str.strip()), 2)


def linked(rows: Rows, others: Rows, count: int) -> Codes:
    links = coo_array((np.ones(len(rows)), (rows, others)), (count, count))
    return connected_components(links, directed=False)[1]


def joined(*groupings: Codes) -> Codes:
    """Rows that share a code in any of the groupings stay together."""
    count, firsts = len(groupings[0]), []
    for codes in groupings:
        _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
        firsts.append(first[inverse])
    return linked(np.tile(np.arange(count), len(groupings)), np.concatenate(firsts), count)
