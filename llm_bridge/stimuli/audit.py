"""What could mislead in a set of stimuli, found without a model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeClassifier

from llm_bridge.stimuli.reader import StimulusFile
from llm_bridge.stimuli.spelling import ngram_features
from stats.errors import InputError
from stats.lookup import balanced_accuracy

_EXAMPLES = 3
_NGRAM_ROWS = 2000
_NGRAM_CHARACTERS = 2000
_FOLDS = 3


@dataclass(frozen=True)
class Audit:
    findings: pd.DataFrame
    endings: pd.DataFrame
    spelling: pd.DataFrame


def _missing_cells(table: pd.DataFrame) -> tuple[int, list[str]]:
    forms = table["form"].unique()
    items = table.groupby(["concept", "instance"], sort=False)
    counts = items["form"].nunique()
    examples = []
    for item in counts.index[counts < len(forms)][:_EXAMPLES]:
        present = set(items.get_group(item)["form"])
        missing = [form for form in forms if form not in present]
        examples.append(" / ".join([*item, missing[0]]))
    return int((len(forms) - counts).sum()), examples


def _bare_words(text: str) -> str:
    return re.sub(r"[\W_]+", " ", text.casefold()).strip()


def _names_its_concept(concept: str, text: str) -> bool:
    name, words = _bare_words(concept), _bare_words(text)
    if len(name) < 2 or name.isdecimal():
        return False
    # Chinese and Japanese put no spaces around a word.
    return f" {name} " in f" {words} " if name.isascii() else name in words


def _findings(file: StimulusFile, table: pd.DataFrame) -> pd.DataFrame:
    def rows(marked: Sequence[bool]) -> list[str]:
        return [f"row {row}" for row in table.index[marked]]

    first = table.index.to_series().groupby(table["text"]).transform("first")
    listed = {
        "repeated cells": [f"rows {a} and {b}" for a, b in file.repeated_cells()],
        "duplicate texts": [f"rows {a} and {b}" for b, a in first.items() if a != b],
        "rows without a text": [f"row {row}" for row in file.without_text],
        "texts that name their concept": rows(
            list(map(_names_its_concept, table["concept"], table["text"]))
        ),
    }
    counted = {name: (len(examples), examples) for name, examples in listed.items()}
    counted["missing cells"] = _missing_cells(table)
    return pd.DataFrame(
        {"finding": name, "count": count, "examples": "; ".join(examples[:_EXAMPLES])}
        for name, (count, examples) in counted.items()
    )


def _endings(table: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for form, texts in table.groupby("form", sort=False)["text"]:
        shares = texts.str[-1].value_counts(normalize=True)
        commonest = ", ".join(f"{end!r} {share:.0%}" for end, share in shares.iloc[:3].items())
        rows.append({"form": form, "stimuli": len(texts), "last character": commonest})
    return pd.DataFrame(rows)


def _spelling(table: pd.DataFrame, seed: int) -> pd.DataFrame:
    """How well n-grams tell the concept of instances and forms that they were not fitted on."""
    if len(table) > _NGRAM_ROWS:  # whole instances of at most 200 concepts, to stay quick
        table = table[pd.factorize(table["concept"])[0] < 200]
        items = table.groupby(["concept", "instance"]).ngroup().to_numpy()
        order = np.random.default_rng(seed).permutation(items.max() + 1)[items]
        table = table.iloc[np.argsort(order, kind="stable")[:_NGRAM_ROWS]]
    concept = pd.factorize(table["concept"])[0]
    instance = table.groupby("concept")["instance"].transform(
        lambda labels: pd.factorize(labels)[0]
    )
    part = instance.to_numpy(int) % _FOLDS
    forms = pd.factorize(table["form"])[0] % 6
    try:
        x = ngram_features(table["text"].str[-_NGRAM_CHARACTERS:])[:, 0].astype(np.float32)
    except InputError:
        return pd.DataFrame()
    rows = []
    protocols: dict[str, list[int | None]] = {
        "new instances": [None],
        "new instances and a new form": list(np.unique(forms)),
    }
    for label, hidden_forms in protocols.items():
        guess = np.full(len(table), -1)
        for held in range(_FOLDS):
            for form in hidden_forms:
                fitted = (part != held) & (forms != form)
                scored = part == held
                if form is not None:
                    scored &= forms == form
                if scored.any() and 2 <= len(set(concept[fitted])) <= fitted.sum() / 2:
                    model = RidgeClassifier(class_weight="balanced").fit(x[fitted], concept[fitted])
                    guess[scored] = model.predict(x[scored])
        done = guess >= 0
        if done.any():
            accuracy = float(balanced_accuracy((guess == concept)[done], concept[done]))
            rows.append(
                {"scored on": label, "accuracy": accuracy, "chance": 1 / (concept.max() + 1)}
            )
    return pd.DataFrame(rows)


def audit(file: StimulusFile, seed: int = 0) -> Audit:
    """Flaws in the rows, each form's last characters, and what spelling alone predicts."""
    table = pd.DataFrame(map(vars, file.stimuli), index=file.rows)
    return Audit(_findings(file, table), _endings(table), _spelling(table, seed))
