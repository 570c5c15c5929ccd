"""The verdicts of `ask` on impostors and on truths, in a model whose weights are known."""

import numpy as np
import pandas as pd
import pytest

import subspan
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from experiments.run_folder.files import read_table, where
from experiments.tools.calibrate import sentences
from experiments.tools.calibrate.sentences import CASES, Case
from experiments.tools.calibrate.tables import verdict_on
from tests.command_line import succeed
from tests.lexicon import MOVER, NOUNS, lexicon_model

pytestmark = pytest.mark.usefixtures("without_figures")
USED = "decodable and used"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("lexicon")
    for part in lexicon_model():
        part.save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def judged(folder):
    source = ModelSource(str(folder), Loading(device="cpu"), 0)

    def judge(table, at="subject", layers=(0,)):
        return verdict_on(source, Case(lambda rng: table, at, None, None, layers), 0)

    return judge


def number():
    return sentences.number(np.random.default_rng(0))


def test_calibrate_finds_each_truth_and_affirms_no_impostor(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.tools.calibrate.tables.MODEL", str(folder))
    # The voting model needs a GPT-NeoX, and has its tests in test_together.py.
    plain = {name: case for name, case in CASES.items() if not case.copies}
    monkeypatch.setattr("experiments.tools.calibrate.tables.CASES", plain)
    printed = succeed("calibrate", "--only=ask", "--seeds=1", "--out", tmp_path).out
    trials = read_table(tmp_path / "tables/trials.csv")
    assert set(trials["case"]) == set(plain) and trials["tested"].all()
    assert not where(trials, truth="no")["positive"].any()
    assert where(trials, truth="yes").query("question != 'not needed'")["positive"].all()
    verdicts = trials.groupby("case")["verdict"].first()
    assert verdicts["the answer's logit alone"] == "read-out only"
    assert verdicts["damage alone"] == verdicts["a correlate at 0.8"] == "decodable"
    assert "kinds of false claim in at most 0 of 1 seed" in printed


def test_a_correlate_moves_the_answer_but_not_apart_from_it(judged):
    found = judged(sentences.correlate(np.random.default_rng(0), 0.9))
    assert found["effect"] > 0.5 and found["verdict"] == "decodable"
    assert "among rows that agree in the answer" in found["note"]


def test_a_rival_that_never_disagrees_confounds_and_one_that_does_is_told_apart(judged):
    table = sentences.correlate(np.random.default_rng(0), 1.0)
    assert judged(table)["note"] == "the label never changes without the answer"
    found = judged(table.assign(number=table["subject"].str.endswith("s").astype(int)))
    assert found["verdict"] == "confounded"
    assert "the column number: add rows that agree in it and differ in the label" in found["note"]

    # The answers follow the animacy, so only the column can show that the model does not.
    table = sentences.correlate(np.random.default_rng(0), 0.9)
    table["number"] = table["answer"] == "are"
    is_being = table["label"] == "being"
    table["answer"], table["foil"] = (
        np.where(is_being, *two) for two in (("are", "is"), ("is", "are"))
    )
    found = judged(table)
    assert found["verdict"] == "decodable" and "agree in the column number" in found["note"]


def test_a_foil_that_only_gains_what_the_answer_loses_shows_no_use(judged):
    table = sentences.many_labels(np.random.default_rng(0))
    found = judged(table.assign(foil="it"), "last", [MOVER])
    assert found["effect"] > 0.1 and "not shown to move toward the foil" in found["note"]


def test_a_pair_that_shares_its_answer_is_oriented_by_label(judged):
    nouns = np.repeat(NOUNS * 2, 2)
    table = sentences._sentences(np.random.default_rng(0), nouns, np.arange(192) % 2 == 1)
    table = table.assign(answer="am", foil="is", text="The " + table["subject"] + " and I")
    table.loc[96:, "text"] = "Then " + table["text"]
    found = judged(table.assign(pair=np.arange(192) // 2))
    assert found["verdict"] == USED and found["effect"] > 0.1
    unpaired = judged(table)
    assert unpaired["verdict"] == "confounded" and "add a column pair" in unpaired["note"]


def test_the_token_itself_is_trivial_unless_a_swap_does_nothing(judged):
    rng = np.random.default_rng(0)
    table = sentences._sentences(rng, np.full(200, "key"), rng.random(200) < 0.5)
    table = table.drop_duplicates("text").drop(columns="group")
    assert judged(table)["verdict"] == judged(table[["text", "label", "subject"]])["verdict"]
    assert judged(table)["verdict"] == "trivial"
    unread = judged(number().assign(label=lambda rows: rows["text"].str.split().str[-1]), "last")
    assert unread["verdict"] == "decodable" and "the token here gives the label" in unread["note"]


def test_too_few_words_to_hold_out_decide_nothing(judged):
    rng = np.random.default_rng(0)
    table = sentences._sentences(rng, rng.choice(NOUNS[:4], 200), np.zeros(200, bool))
    table["label"] = table["subject"].isin(NOUNS[:2])
    found = judged(table[["text", "label"]].assign(group=np.arange(200)), "mean")
    assert found["verdict"] == "inconclusive" and "add rows with new words" in found["note"]


def test_the_whole_study_agrees_with_calibrate_and_names_each_origin(folder, judged, tmp_path):
    result = subspan.ask(number(), folder, at="subject,last", layers=[0, MOVER, 5], out=tmp_path)
    found = result.verdicts.set_index("position")
    assert found["verdict"].tolist() == [USED, USED]
    assert found["origin"].tolist() == ["embedding", "read-out"]
    assert found.loc["last", "layer"] == MOVER
    assert found.loc["subject", "effect"] == pytest.approx(judged(number())["effect"])
    said = " ".join(result.answer)
    assert "the embedding gives it" in said and "the answer being read out" in said
    assert "the verdict is about that split" in said


def test_a_model_that_always_gives_one_answer_cannot_do_the_task(folder, tmp_path):
    table = sentences.number(np.random.default_rng(0), plural=0.15)
    table["text"] += " fell , and now I"
    table = table.replace({"answer": {"is": "am"}, "foil": {"is": "am"}})
    result = subspan.ask(table, folder, at="subject", layers=[0], out=tmp_path)
    assert result.tables["behaviour"]["low"].item() > 0.7
    assert "0% of those labelled plural. So it cannot do the task" in result.answer[-1]
    assert "shift" not in set(result.sites["measure"])


def test_each_value_gets_a_verdict_and_a_direction_that_reverses_says_so(folder, tmp_path):
    table = pd.concat([number().assign(kind=kind) for kind in ("plain", "flipped")])
    is_flipped = table["kind"] == "flipped"
    table["text"] += np.where(is_flipped, " there", "")
    table["label"] = (table["label"] == "plural") ^ is_flipped
    result = subspan.ask(table, folder, at="subject", layers=[0, 1], across="kind", out=tmp_path)
    assert result.tables["value_verdicts"]["verdict"].tolist() == [USED, USED]
    cells = where(result.tables["transfer"], fitted_on="plain", tested_on="flipped")
    assert where(cells, measure="probe")["layer"].tolist() == [0, 1]
    chosen = where(cells, chosen=True).set_index("measure")
    assert chosen.loc[["probe", "shift"], "verdict"].tolist() == ["reversed", "reversed"]
    assert "It is reversed from flipped to plain" in result.answer[-1]
