"""An untidy table gives the clean one, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from experiments.tables.rows import read_texts
from llm_bridge.stimuli.tidy import plain_characters, plain_spaces
from stats import InputError
from tests.manual import DOCS

CLEAN = pd.read_csv(DOCS / "examples/agreement.csv", dtype=str)[:24]
CLEAN = CLEAN.assign(text=CLEAN["text"] + " café", side=["left", "right", "left"] * 8)
SUMS = pd.DataFrame(
    {"text": [f"{n} plus {add} is" for n in range(20, 26) for add in (1, 2)]}
    | {"label": ["1", "2"] * 6, "answer": [str(n + add) for n in range(20, 26) for add in (1, 2)]}
).assign(foil=["", *["9"] * 11])

EVERY_COLUMN = {
    "trailing space": "{} ".format,
    "leading space": " {}".format,
    "no-break spaces": lambda cell: f"\xa0{cell}".replace(" ", "\xa0"),
    "doubled spaces": lambda cell: cell.replace(" ", "  "),
    "zero-width space": "{}\u200b".format,
    "byte-order mark": "\ufeff{}".format,
    "line break": "{}\r\n".format,
    "loose accent": lambda cell: cell.replace("é", "e\u0301"),
}
LABELS_ONLY = {
    "capital": str.title,
    "upper case": str.upper,
    "full stop": "{}.".format,
    "wide letter": lambda cell: cell.replace("l", "ｌ"),
}


def tidied(table, keep=None):
    return read_texts(table, None, keep=keep).table.to_dict("list")


def in_some_rows(table, columns, change):
    table = table.copy()
    rows = np.random.default_rng(0).permutation(len(table))[:4]
    table.loc[rows, columns] = table.loc[rows, columns].map(change)
    return table


@pytest.mark.parametrize("name", EVERY_COLUMN)
def test_stray_characters_in_any_column_change_nothing(name, tmp_path):
    untidy = in_some_rows(CLEAN, CLEAN.columns, EVERY_COLUMN[name])
    untidy.to_csv(tmp_path / "t.csv", index=False)
    assert tidied(untidy) == tidied(tmp_path / "t.csv") == tidied(CLEAN)
    kept = tidied(CLEAN.assign(text=untidy["text"]), "spaces,characters")["text"]
    assert kept == untidy["text"].str.replace("\r", "").tolist() != CLEAN["text"].tolist()


@pytest.mark.parametrize("name", LABELS_ONLY)
def test_a_label_takes_its_commonest_spelling(name):
    untidy = in_some_rows(CLEAN, ["label", "side"], LABELS_ONLY[name])
    assert tidied(untidy) == tidied(CLEAN)
    assert len(set(tidied(untidy, "case")["label"])) > 2
    (remark,) = read_texts(untidy, None).notes
    assert "column label" in remark and "--keep case" in remark


def test_case_that_may_be_the_point_is_left_to_the_user():
    for labels in (["a", "A", "b", "b"], ["polish", "Polish"] * 2):
        table = SUMS.assign(label=labels * 3)
        with pytest.raises(InputError, match="--keep case if they are two labels"):
            tidied(table)
        assert tidied(table, ["case"])["label"] == labels * 3


def test_a_column_that_quotes_its_texts_keeps_their_case():
    table = pd.DataFrame({"text": ["Keys fall", "The keys"] * 2, "word": ["Keys", "keys"] * 2})
    assert tidied(table.assign(label=list("aabb")))["table.word"] == table["word"].tolist()


def test_whole_numbers_survive_pandas(tmp_path):
    floats = pd.read_csv(io.StringIO(SUMS.to_csv(index=False)))
    floats.to_csv(tmp_path / "t.csv", index=False)
    assert "9.0" in (tmp_path / "t.csv").read_text()
    for untidy in (floats, floats.to_dict("records"), tmp_path / "t.csv"):
        assert tidied(untidy) == tidied(SUMS)
    assert tidied(floats.dropna()) == tidied(SUMS[1:])
    assert tidied(in_some_rows(SUMS, ["label", "answer"], "{}.0".format)) == tidied(SUMS)
    assert tidied(floats, "numbers")["foil"][1] == "9.0"


def test_an_answer_keeps_its_point_where_the_texts_have_decimals():
    table = SUMS.drop(columns="foil").assign(
        text=SUMS["text"] + " 0.5", answer=SUMS["answer"] + ".0"
    )
    assert tidied(table)["answer"] == table["answer"].tolist()


@given(st.text(st.sampled_from("ab \t\n\xa0\u200b\u0301\u200d")))
def test_tidying_twice_is_tidying_once_and_keeps_the_letters(text):
    once = plain_spaces(plain_characters(text))
    assert plain_spaces(plain_characters(once)) == once and once.count("b") == text.count("b")


def test_an_answer_that_is_a_line_break_is_not_dropped():
    table = SUMS.assign(foil="\n")
    with pytest.raises(InputError, match="foil starts with a line break"):
        tidied(table)
    assert set(tidied(table, "spaces")["foil"]) == {"\n"}


def test_a_column_that_is_both_answer_and_label_keeps_its_case():
    table = SUMS[["text"]].assign(answer=["US", "us", "EU"] * 4)
    assert read_texts(table, {"label": "answer", "answer": "answer"}).table["answer"][1] == "us"
