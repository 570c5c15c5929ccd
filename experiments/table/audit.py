"""What could mislead in a table of labelled texts, found without a model."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from jaxtyping import Bool
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier

from experiments.method.maps.design import FIT, NO_SOURCE, SPLIT_NAMES, TEST, VALIDATION, Design
from experiments.method.maps.verdicts import FEWEST_TEST_GROUPS
from experiments.pages.wording import counted, spanned
from experiments.run_folder.files import USER_COLUMN
from experiments.table.rows import LabelledTexts
from experiments.table.splits import DEALING
from stats.lookup import lookup

_EXAMPLES = 3
_WORD = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+|\S"  # Chinese and Japanese count by the character

Finding = tuple[str, str]


def words_are_right(texts: pd.Series, design: Design) -> Bool[np.ndarray, " test_row"]:
    """Where a linear classifier of the words, in any order, gives a test row's label."""
    is_test, is_fitted = design.splits == TEST, np.isin(design.splits, (FIT, VALIDATION))
    words = TfidfVectorizer(token_pattern=_WORD, sublinear_tf=True)
    fit = words.fit_transform(texts[is_fitted])
    classifier = RidgeClassifier(class_weight="balanced").fit(fit, design.labels[is_fitted])
    return classifier.predict(words.transform(texts[is_test])) == design.labels[is_test]


def _rows(marked: pd.Series) -> str:
    rows = ", ".join(map(str, marked.index[marked][:_EXAMPLES]))
    return f"{counted(marked.sum(), 'row')}, such as {rows}"


def _counts(table: pd.DataFrame, design: Design) -> Iterator[Finding]:
    counts = table["label"].value_counts().sort_index()
    yield "labels", f"{', '.join(f'{label}: {count}' for label, count in counts.items()):.300}"
    groups = [len(set(design.groups[design.rows(split)])) for split in range(len(SPLIT_NAMES))]
    shares = ", ".join(
        f"{count} for {name}" for count, name in zip(groups, SPLIT_NAMES, strict=True)
    )
    sizes = np.bincount(design.groups)
    yield "groups", f"{sum(groups)} of size {spanned(sizes, '{}')}: {shares}"
    if groups[TEST] < FEWEST_TEST_GROUPS:
        dealt = np.resize(DEALING, len(DEALING) * FEWEST_TEST_GROUPS)
        needed = np.flatnonzero(dealt == TEST)[FEWEST_TEST_GROUPS - 1] + 1
        yield "too few groups", f"every verdict will be inconclusive with fewer than {needed}"


def _suspect_rows(table: pd.DataFrame, design: Design) -> Iterator[Finding]:
    spellings = table["label"].groupby(table["label"].str.casefold()).transform("nunique")
    suspects = {
        "duplicate texts": table["text"].duplicated(),
        "texts with two labels": table.groupby("text")["label"].transform("nunique") > 1,
        "labels that differ only in case": spellings > 1,
        "labels that the fit never sees": ~np.isin(design.labels, design.labels[design.rows(FIT)]),
        "texts that end in white space": table["text"] != table["text"].str.rstrip(),
    }
    if "answer" in table:
        suspects["rows without a source, which are not swapped"] = design.sources == NO_SOURCE
    for name, marked in suspects.items():
        if marked.any():
            yield name, _rows(pd.Series(marked, index=table.index))


def _predictors(texts: LabelledTexts, design: Design, words: np.ndarray) -> Iterator[Finding]:
    def accuracy(correct: np.ndarray) -> tuple[bool, str]:
        found = design.accuracy_columns(design.above_chance(correct))
        beats_chance = found["low"] > design.chance + 1e-9
        return (
            beats_chance,
            f"{found['value']:.0%} of test rows, where chance is {design.chance:.0%}",
        )

    is_test = design.splits == TEST
    for name in [name for name in ("answer", *texts.other_columns) if name in texts.table]:
        codes = pd.factorize(texts.table[name])[0]
        guesses = lookup(codes[~is_test], design.labels[~is_test], codes[is_test])
        beats_chance, detail = accuracy(guesses == design.labels[is_test])
        if beats_chance:
            yield "a column predicts the label", f"{name.removeprefix(USER_COLUMN)}: {detail}"
    yield "the words alone predict", accuracy(words)[1]


def audit_table(texts: LabelledTexts, design: Design, words: np.ndarray) -> pd.DataFrame:
    """`words` is the result of `words_are_right`."""
    findings = [
        *_counts(texts.table, design),
        *_suspect_rows(texts.table, design),
        *_predictors(texts, design, words),
    ]
    return pd.DataFrame(findings, columns=["finding", "detail"])
