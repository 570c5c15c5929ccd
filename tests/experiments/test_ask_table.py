"""What `ask` makes of a table, before any weights are loaded."""

import copy

import numpy as np
import pandas as pd
import pytest
from tokenizers import processors

from experiments.method.maps.design import FIT, TEST, VALIDATION
from experiments.method.maps.verdicts import judge_sites
from experiments.resources.language_model import Loaded, ModelSource
from experiments.resources.loading import Loading
from experiments.table.positions import quoted_end
from experiments.table.question import make_question, read_study_table
from llm_bridge.loading.prompts import PromptFormat
from tests.command_line import subspan
from tests.manual import DOCS
from tests.tiny_models import save_tiny, tiny_model

EXAMPLES = DOCS / "examples"
AGREEMENT = pd.read_csv(EXAMPLES / "agreement.csv", dtype=str)[:60]


def read(table, columns=None, at=(), match=None, seed=0):
    return read_study_table(table, columns or {}, at, match, seed)


def changed(row, **cells):
    """`row` is as a spreadsheet numbers it."""
    table = AGREEMENT.copy()
    table.loc[row - 2, list(cells)] = list(cells.values())
    return table


MISTAKES = {
    "one label": (AGREEMENT.assign(label="x"), "", "from row 2 on, has the label 'x'"),
    "one group": (AGREEMENT.assign(group="x"), "", "Row 2 and all the others fall into only 1"),
    "a group a label": (
        AGREEMENT.assign(label=AGREEMENT["group"]).drop(columns="pair"),
        "",
        "row 2",
    ),
    "a label a row": (AGREEMENT.assign(label=AGREEMENT["text"]), "", "60 rows have 60 labels"),
    "answer is foil": (changed(7, foil=" are"), "", "row 7 has the same answer and foil"),
    "answer begins foil": (changed(8, foil="is not"), "", "In row 8, the tokens"),
    "lone pair": (changed(9, label="singular"), "", "pair '4' of row 8 has only one label"),
    "missing position": (changed(5, subject="cat"), "--at subject", "Row 5, column subject quotes"),
    "twice": (changed(5, text="keys of keys"), "--at subject", "holds 2 times. Write keys#2"),
    "too long": (changed(6, text="¤" * 600), "", "The text of row 6 has 1200 tokens"),
    "empty label": (changed(4, label=" "), "", "row 4, column label is empty"),
    "empty answer": (changed(4, answer=""), "", "row 4, column answer is empty"),
    "no text": (AGREEMENT.rename(columns={"text": "s"}), "", "first row has: s, label, pair"),
    "no such column": (AGREEMENT, "--column group=lemma", "no column lemma. Its columns are: text"),
    "no such position": (AGREEMENT, "--at verb", "Unknown column 'verb'. Choose from: text"),
    "no such name": (AGREEMENT, "--column word=subject", "Unknown name for --column"),
    "no equals sign": (AGREEMENT, "--column subject", "NAME=HEADER"),
    "other encoding": (changed(3, text="clé"), "--encoding ascii", "line 3 is not ascii"),
    "no pairs": (AGREEMENT.drop(columns="pair"), "--at changed", "needs pairs"),
    "match and pairs": (AGREEMENT, "--match subject", "pairs already name them"),
    "no foils": (AGREEMENT.drop(columns="foil").assign(answer="is"), "", "Add a column foil"),
    "no such part": (AGREEMENT, "--parts neuron", "block, attention, mlp, head"),
    "no such layer": (AGREEMENT, "--layers 3", "from 0 to 2"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_before_the_model_loads(name, model_folders, tmp_path):
    table, options, cause = MISTAKES[name]
    table.to_csv(tmp_path / "t.csv", index=False)
    command = ["ask", tmp_path / "t.csv", "--model", model_folders[0], "--out", tmp_path / "run"]
    result = subspan(*command, *options.split())
    assert result.status == 2 and cause in result.err
    assert len(result.err.splitlines()) <= 2 and not (tmp_path / "run").exists()


def test_a_part_that_the_model_lacks_is_refused_before_it_loads(tmp_path):
    model = save_tiny(tmp_path / "mamba", "mamba")
    result = subspan("ask", EXAMPLES / "agreement.csv", "--model", model, "--parts", "block,head")
    assert (result.status, result.err.count("\n")) == (2, 1)
    assert "the part head in MambaBlock" in result.err


@pytest.mark.parametrize("kind", ["semicolons", "utf-16", "xlsx", "json", "padded"])
def test_a_table_reads_the_same_however_it_was_saved(kind, tmp_path):
    renamed = AGREEMENT.rename(columns={"text": " Statement", "label": "LABEL "})
    path = tmp_path / f"t.{kind if kind in ('xlsx', 'json') else 'csv'}"
    if kind == "xlsx":
        renamed.to_excel(path, index=False, startrow=2)
    elif kind == "json":
        renamed.to_json(path)
    elif kind == "padded":
        path.write_text(renamed.to_csv(index=False).replace(",", ", "))
    else:
        renamed.to_csv(path, index=False, sep=";", encoding=kind.replace("semicolons", "utf-8-sig"))
    found, clean = read(path, {"text": "statement"}), read(AGREEMENT)
    assert found.texts.table.to_dict("list") == clean.texts.table.to_dict("list")
    assert found.design.splits.tolist() == clean.design.splits.tolist()


def test_a_cut_text_is_named_but_an_answer_may_start_with_a_space(tmp_path, capsys):
    table = AGREEMENT[["label", "text", "answer", "foil"]]
    table.assign(answer=" " + table["answer"]).to_csv(tmp_path / "t.csv", index=False)
    read(tmp_path / "t.csv")
    assert capsys.readouterr().err == ""
    content = table[["label", "text"]].assign(note="").to_csv(index=False, lineterminator="\n")
    (tmp_path / "t.csv").write_text(content + "plural,Well, the keys\n")
    read(tmp_path / "t.csv")
    assert "row 62 has ' the keys' in the column after its text" in capsys.readouterr().err
    (tmp_path / "t.csv").write_text(content + "plural,Well, the keys,\n")
    with pytest.raises(ValueError, match="row 62 has 4 cells"):
        read(tmp_path / "t.csv")


def test_a_label_or_text_that_only_looks_usual_is_named(capsys):
    read(changed(4, text="The\xa0key", label="singular."))
    notes = capsys.readouterr().err
    assert "row 2 has an invisible" in notes and "'singular.' in row 2" in notes


@pytest.mark.parametrize("name", ["agreement", "capitals", "sentiment"])
@pytest.mark.parametrize("seed", [0, 1])
def test_no_group_spans_two_splits_and_every_source_has_another_label_in_its_split(name, seed):
    found = read(EXAMPLES / f"{name}.csv", seed=seed)
    table, design = found.texts.table, found.design
    for column in {"group", "pair", "text"} & set(table):
        assert pd.Series(design.splits).groupby(table[column].to_numpy()).nunique().max() == 1
    for split in (FIT, VALIDATION, TEST):
        assert set(design.labels[design.rows(split)]) == set(design.labels)
    assert "too few groups" not in set(found.audit["finding"])
    if "answer" in table:
        assert (table["pair"].iloc[design.sources].to_numpy() == table["pair"]).all()
        assert (design.labels[design.sources] != design.labels).all()
        assert (design.labels[design.same_label_sources] == design.labels).all()
        assert (design.splits[design.same_label_sources] == design.splits).all()
        assert found.foils == table["answer"].iloc[design.sources].tolist()


def test_match_holds_a_column_fixed_and_the_audit_names_a_column_that_predicts_the_label():
    table = AGREEMENT.drop(columns="pair").assign(
        side=np.arange(60) // 2 % 2, twin=AGREEMENT["label"]
    )
    found = read(pd.concat([table, table[:1]]), match="side")
    sides = found.texts.column("side").to_numpy()
    assert (sides[found.design.sources] == sides).all()
    predictors = found.audit.query("finding == 'a column predicts the label'")["detail"]
    assert [detail.split(":")[0] for detail in predictors] == ["answer", "twin"]
    assert "1 row, such as 60" in found.audit.set_index("finding")["detail"]["duplicate texts"]
    assert "too few groups" in set(read(AGREEMENT[:44]).audit["finding"])
    assert "too few groups" not in set(read(AGREEMENT[:48]).audit["finding"])


def test_a_quote_is_a_whole_word_where_there_is_one():
    text = "Ann met Annie, and Ann met #2"
    assert [quoted_end(text, cell) for cell in ("Ann#1", "Ann #2", "nie", "met #2")] == [
        2,
        21,
        12,
        28,
    ]
    with pytest.raises(ValueError, match="does not hold"):
        quoted_end(text, "Ann#3")


@pytest.mark.parametrize("chat", [False, True])
def test_each_text_has_its_own_index_whatever_surrounds_it(chat, tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    tokenizer.chat_template = "The key: {{ messages[0].content | trim }}\n\n"
    ending = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 3)])
    tokenizer.backend_tokenizer.post_processor = ending
    source = ModelSource(Loaded(tiny_model(vocab_size=601), tokenizer, "tiny"), Loading(), 0)
    studied = read(
        AGREEMENT.assign(text=" " + AGREEMENT["text"]), at=["subject", "changed", "mean"]
    )
    form = PromptFormat(bos="always", chat_template=chat)
    question = make_question(studied, source, form, ["block"], None, smoke=True)
    for at, row in enumerate(AGREEMENT.itertuples()):
        ids, tokens = question.prompts[at], {k: v[at] for k, v in question.positions.items()}
        assert ids[0] == tokenizer.bos_token_id and ids[-1] != 3
        assert tokenizer.decode(ids[: tokens["subject"].item() + 1]).endswith(f"The {row.subject}")
        assert tokens["changed"] <= tokens["subject"]
        assert tokenizer.decode([ids[token] for token in tokens["mean"]]).strip() == row.text
        assert tokenizer.decode(question.choices.answers[at]) == ("" if chat else " ") + row.answer


def judged(chance, swap=None, whole=0.5, groups=20):
    """`chance` and `swap` are a margin and half its interval."""
    margins = {"beats chance": chance, "an untrained model beats chance": (0.3, 0.1)}
    margins |= dict.fromkeys(["beats an untrained model", "beats the words alone"], (0, 0.1))
    margins["the words alone beat chance"] = (0, 0.1)
    if swap:
        margins |= {"moves the answer": swap, "the whole vector moves it": (whole, 0.01)}
    checks = pd.DataFrame(
        {"check": name, "value": value, "margin": value, "low": value - half, "high": value + half}
        | {"passed": value > half, "measure": "subspace" if name == "moves the answer" else "other"}
        for name, (value, half) in margins.items()
    ).assign(position="last", part="block", layer=3, head=None, test_groups=groups)
    sites = pd.DataFrame(columns=[*checks, "logits"])
    return tuple(judge_sites(sites, checks, "why")[["verdict", "note"]].iloc[0])


def test_the_rule():
    assert judged((0, 0.04)) == ("not decodable", "")
    assert judged((0, 0.04), groups=4)[0] == "inconclusive"
    assert judged((0, 0.14)) == (
        "inconclusive",
        "20 test groups cannot tell, and about 8 times as many groups would",
    )
    assert judged((0.3, 0.1)) == ("decodable", "use is not tested: why; also without training")
    assert judged((0.3, 0.1), (0.5, 0.1)) == ("decodable and used", "also without training")
    assert "below 0.1" in judged((0.3, 0.1), (0.09, 0.01))[1]
    assert "not shown that it moves the answer" in judged((0.3, 0.1), (0.3, 0.4))[1]
    assert "whole vector there does nothing" in judged((0.3, 0.1), (0.5, 0.1), whole=0)[1]


def test_a_table_past_the_limit_is_refused_before_any_model_is_looked_for(tmp_path):
    rows = [f"text {number},{number % 2}" for number in range(20_001)]
    (tmp_path / "large.csv").write_text("\n".join(["text,label", *rows]))
    result = subspan("ask", tmp_path / "large.csv", "--model=./nowhere", "--out", tmp_path / "run")
    assert (result.status, "more than 20,000 texts" in result.err) == (2, True)
    assert not (tmp_path / "run").exists()
