"""Tables of any size about the number of a sentence's subject. The words are model-written."""

from itertools import product

import numpy as np
import pandas as pd

_SUBJECTS = """
    key book car door table girl boy dog cat house road player doctor teacher student farmer bird
    horse chair window picture letter paper machine engine ship train truck stone tree flower
    bottle plate ball coin song game rule file page writer driver worker officer artist singer
    lawyer soldier
"""
_PLACES = """
    wall river gate bridge garden kitchen station market school church office hill lake park
    street tower bank beach forest field store hotel castle camp yard hall shop farm village city
    island valley fence desk bed floor roof pool stage museum
"""
_PREPOSITIONS = ("near", "by", "behind", "beside", "under", "outside")


def agreement_table(texts: int, seed: int) -> pd.DataFrame:
    """Pairs of five words each, as in "The key near the wall". A group is a subject."""
    frames = list(product(_SUBJECTS.split(), _PREPOSITIONS, _PLACES.split()))
    rows = []
    for pair in np.random.default_rng(seed).permutation(len(frames))[: texts // 2]:
        subject, preposition, place = frames[pair]
        for label, noun, answer, foil in (
            ("singular", subject, "is", "are"),
            ("plural", f"{subject}s", "are", "is"),
        ):
            text = f"The {noun} {preposition} the {place}"
            rows.append((text, label, pair, subject, answer, foil))
    return pd.DataFrame(rows, columns=["text", "label", "pair", "group", "answer", "foil"])
