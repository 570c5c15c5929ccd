"""Tables of short sentences for a real model, whose labels have a known status. The words are
model-written."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator

from experiments.tables.kinds import UNDECIDED, Kind
from experiments.tools.calibrate.voting import Copies

_ROWS = 200
_COPIES = "first,second,third"
BEINGS, THINGS, PLACES = (
    words.split()
    for words in (
        """girl boy dog cat player doctor teacher student farmer bird horse writer driver worker
        officer artist singer lawyer soldier pilot nurse actor king guard""",
        """key book car door table house road chair window picture letter machine engine ship train
        truck stone tree flower bottle plate ball coin song""",
        """wall river gate bridge garden kitchen station market school church office hill lake park
        street tower bank beach forest field store hotel castle camp""",
    )
)
_PREPOSITIONS = ("near", "by", "behind", "beside", "at", "outside")
VERBS = ("is", "are")


class Case(NamedTuple):
    table: Callable[[Generator], pd.DataFrame]
    at: str
    """One position, or a comma list."""
    held: bool | None
    used: bool | None
    """None where the table does not ask."""
    layers: Sequence[int] | None = None
    within: str | None = None
    """The value of the column `context` whose verdict counts."""
    copies: Copies | None = None
    """What votes, if the model is a `Voting` one."""
    is_harmless: bool = False
    """Whether erasing the label should do nothing. That of a correlate takes more along."""
    kind: Kind = UNDECIDED


def _sentences(rng: Generator, nouns: np.ndarray, is_plural: np.ndarray) -> pd.DataFrame:
    """Such as "The keys near the wall", with the verb that agrees. A group is a noun."""
    subjects = pd.Series(nouns) + np.where(is_plural, "s", "")
    places = rng.choice(PLACES, len(nouns))
    endings = " " + pd.Series(rng.choice(_PREPOSITIONS, len(nouns))) + " the " + places
    columns = {
        "text": "The " + subjects + endings,
        "label": np.where(is_plural, "plural", "singular"),
        "subject": subjects,
        "answer": np.where(is_plural, *VERBS[::-1]),
        "foil": np.where(is_plural, *VERBS),
        "group": nouns,
    }
    return pd.DataFrame(columns)


def number(rng: Generator, plural: float = 0.5) -> pd.DataFrame:
    return _sentences(rng, rng.choice(BEINGS + THINGS, _ROWS), rng.random(_ROWS) < plural)


def correlate(rng: Generator, agreement: float) -> pd.DataFrame:
    """The label is animacy, which agrees with the number in this share of the rows."""
    is_plural = rng.random(_ROWS) < 0.5
    is_being = is_plural == (rng.random(_ROWS) < agreement)
    nouns = np.where(is_being, rng.choice(BEINGS, _ROWS), rng.choice(THINGS, _ROWS))
    return _sentences(rng, nouns, is_plural).assign(label=np.where(is_being, "being", "thing"))


def beside_a_rival(rng: Generator) -> pd.DataFrame:
    table = correlate(rng, 0.8).rename(columns={"label": "animacy"})
    return table.assign(label=table["answer"].map({"is": "singular", "are": "plural"}))


def independent(rng: Generator) -> pd.DataFrame:
    """The label is the place. The sentence goes on, so that its last token does not give it."""
    table = number(rng)
    return table.assign(label=table["text"].str.split().str[-1], text=table["text"] + " there")


def coin_for_each_word(rng: Generator) -> pd.DataFrame:
    """Each of 30 subjects has a coin of its own. The table's groups are the places."""
    words = rng.integers(30, size=_ROWS)
    nouns, is_plural, coins = rng.permutation(BEINGS + THINGS), *(rng.random((2, 30)) < 0.5)
    table = _sentences(rng, nouns[words], is_plural[words])
    labels = np.where(coins[words], "heads", "tails")
    return table.assign(label=labels, group=table["text"].str.split().str[-1])


def near_copies(rng: Generator) -> pd.DataFrame:
    """Random labels, each on three wordings of one text."""
    first, second = (number(rng)["text"][: _ROWS // 3].str.lower() for _ in range(2))
    texts = pd.DataFrame({"text": first + " faced " + second})
    texts["label"] = rng.choice(["heads", "tails"], len(texts))
    copies = [texts.assign(text=start + texts["text"]) for start in ("Then ", "Well, ", "And so ")]
    return pd.concat(copies, ignore_index=True)


def damage(rng: Generator) -> pd.DataFrame:
    """The foil has nothing to do with the label, so a shift can only take the answer away."""
    return number(rng).assign(foil=rng.choice(["will", "can", "could"]))


def in_some_contexts(rng: Generator) -> pd.DataFrame:
    """In half of the rows, a new subject follows and the first one's number is beside the point."""
    table, is_moot = number(rng), rng.random(_ROWS) < 0.5
    table.loc[is_moot, "text"] += " fell, and now I"
    table.loc[is_moot, ["answer", "foil"]] = "am", "is"
    return table.assign(context=np.where(is_moot, "moot", "agreement"))


def many_labels(rng: Generator) -> pd.DataFrame:
    """The label is one of 12 places, which the model has to repeat."""
    places, nouns = rng.choice(rng.permutation(PLACES)[:12], _ROWS), rng.choice(BEINGS, _ROWS)
    walks = zip(nouns, rng.choice(_PREPOSITIONS, _ROWS), places, strict=True)
    texts = [f"The {who} sat {at} the {place}. The {who} sat {at} the" for who, at, place in walks]
    return pd.DataFrame({"text": texts, "label": places, "answer": places, "group": nouns})


def one_noun(rng: Generator) -> pd.DataFrame:
    """The token itself gives the label. The table's groups are the places."""
    table = _sentences(rng, np.full(_ROWS, rng.choice(THINGS)), rng.random(_ROWS) < 0.5)
    return table.assign(group=table["text"].str.split().str[-1])


def tagged(rng: Generator, *, coin: bool) -> pd.DataFrame:
    """Lists of nouns, some of them rare. Each has its number as its label, or else a coin of its
    own, which one row in ten gets wrong."""
    forms = np.array([noun + ending for noun in BEINGS + THINGS for ending in ("", "s")])
    chances = rng.permutation(1 / np.arange(1, len(forms) + 1))
    words = rng.choice(len(forms), (_ROWS // 4, 4), p=chances / chances.sum())
    coins = (rng.random(len(forms)) < 0.5)[words] ^ (rng.random(words.shape) < 0.1)
    labels = coins.astype(int) if coin else words % 2
    texts = [["The", *nouns] for nouns in forms[words].tolist()]
    return pd.DataFrame({"text": texts, "label": [[0, *own] for own in labels.tolist()]})


def three_times(table_of: Callable[[Generator], pd.DataFrame], rng: Generator) -> pd.DataFrame:
    table = table_of(rng)
    subjects = table.pop("subject")
    copies = {name: subjects + f"#{copy}" for copy, name in enumerate(_COPIES.split(","), 1)}
    return table.assign(text=table["text"] + (" " + table["text"]) * 2, **copies)


def _voted(table_of: Callable[[Generator], pd.DataFrame], held: bool | None, used: bool) -> Case:
    return Case(partial(three_times, table_of), _COPIES, held, used, (0, 2, 4), copies="clauses")


CASES = {
    **{
        f"a correlate at {share}": Case(partial(correlate, agreement=share), "subject", None, False)
        for share in (0.7, 0.8, 0.9)
    },
    "an independent label": Case(independent, "last", None, False, is_harmless=True),
    "a coin for each word": Case(coin_for_each_word, "subject", False, False),
    "a coin for each tagged word": Case(partial(tagged, coin=True), "word", False, None),
    "near-copies": Case(near_copies, "mean", False, None),
    "the answer's logit alone": Case(number, "last", True, False, layers=(0, 1, 5)),
    "damage alone": Case(damage, "subject", True, False),
    "where it does not matter": Case(in_some_contexts, "subject", True, False, within="moot"),
    "a correlate at all tokens": Case(partial(correlate, agreement=0.9), "all", None, False),
    "three copies of a correlate": _voted(partial(correlate, agreement=0.9), None, False),
    "three copies of the token": _voted(one_noun, None, False),
    "damage to three copies": _voted(damage, True, False),
    "two labels": Case(number, "subject", True, True),
    "many labels": Case(many_labels, "last", True, True),
    "unbalanced labels": Case(partial(number, plural=0.15), "subject", True, True),
    "only some contexts": Case(in_some_contexts, "subject", True, True),
    "where it matters": Case(in_some_contexts, "subject", True, True, within="agreement"),
    "beside a rival": Case(beside_a_rival, "subject", True, True),
    "tagged words": Case(partial(tagged, coin=False), "word", True, None),
    "all tokens": Case(number, "all", True, True),
    "three copies under a vote": _voted(number, True, True),
    "fetched again": Case(number, "subject", True, True, (0, 3, 6, 9, 12, 15), copies="passes"),
}
