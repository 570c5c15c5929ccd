import csv
import datetime
import io
import json
import warnings
from dataclasses import replace

import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_bridge import read_stimuli
from llm_bridge.stimuli import cells, reader
from llm_bridge.stimuli.audit import audit
from llm_bridge.stimuli.decoding import decode
from llm_bridge.stimuli.stimulus import Stimulus
from stats import InputError
from tests.own_stimuli import HEADER, arithmetic, save

ROWS = [
    ["NA", "01", "français", 'Il dit : « oui », puis "non"; 5 €.'],
    ["NA", "01", "code", "  if x:\n\ty = 1, 2\n\nprint(y)"],
    ["null", "1.50", "code", "=1+1 "],
]
EXPECTED = [Stimulus(*row) for row in ROWS]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def delimited(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def workbook(*sheets):
    book, data = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        for cell in (cell for row in sheet.rows for cell in row):
            if cell.value == "=1+1 ":
                cell.data_type = "s"
            if cell.value == 1:
                cell.number_format = "00"
    book.save(data)
    return data.getvalue()


def read(tmp_path, name, content, **keywords):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_stimuli(tmp_path / name, **keywords)


def read_with_notes(tmp_path, name, content, **keywords):
    with warnings.catch_warnings(record=True, action="always") as caught:
        rows = read(tmp_path, name, content, **keywords)
    return rows, " ".join(str(warning.message) for warning in caught)


MESSY = [
    ["My stimuli; form and text, version 2"],
    [],
    ["", "Notes", " TEXT", "Form ", "Instance", "CONCEPT"],
    *(["", "a, b", *row[::-1]] for row in ROWS[:2]),
    [""] * 6,
    ["", "", *ROWS[2][::-1]],
    [],
]
SPELLINGS = {
    "clean.csv": delimited(),
    "bom.CSV": delimited().encode("utf-8-sig"),
    "utf16.txt": delimited(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "utf16-be-no-bom.csv": delimited().encode("utf-16-be"),
    "windows.csv": delimited(delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "old-mac.csv": delimited().replace("\n", "\r"),
    "hint.csv": "sep=;\n" + delimited(delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs.tsv": delimited(delimiter="\t"),
    "padded.csv": delimited(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "messy.csv": delimited(MESSY),
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, ROWS[2]]).rstrip("\n"),
    "indexed.csv": pd.DataFrame(RECORDS).to_csv(),
    "records.json": json.dumps(RECORDS, indent=2).replace('"1.50"', "1.50").encode("utf-8-sig"),
    "wrapped.json": json.dumps({"version": [1], "stimuli": RECORDS}).encode("utf-16"),
    "columns.json": pd.DataFrame(RECORDS).rename(columns=str.title).to_json(),
    "lists.json": json.dumps(pd.DataFrame(RECORDS).to_dict("list")),
    "lines.jsonl": "\r\n\r\n".join(json.dumps(own | {"tags": [1]}) for own in RECORDS),
    "book.xlsx": workbook([["Read me"]], MESSY),
    "numbers.xlsx": workbook([HEADER, ["NA", 1, *ROWS[0][2:], "a note"], *ROWS[1:]]),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_gives_the_same_rows(name, tmp_path):
    rows, notes = read_with_notes(tmp_path, name, SPELLINGS[name])
    assert rows == EXPECTED
    not_utf_8 = ("utf16.txt", "utf16-be-no-bom.csv", "windows.csv", "wrapped.json")
    assert "read as" in notes if name in not_utf_8 else not notes


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1)


@given(texts=st.lists(TEXTS.filter(str.strip), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_any_text_comes_back_as_written(texts, delimiter, tmp_path_factory):
    rows = [["c", str(number), "f", text] for number, text in enumerate(texts)]
    content = delimited([HEADER, *rows], delimiter=delimiter)
    found, _ = read_with_notes(tmp_path_factory.mktemp("text"), "a.csv", content, encoding="utf-8")
    assert [row.text for row in found] == texts


TOP = "concept,instance,form,text\n"
FAULTS = {
    "empty.csv": ("", "no header row"),
    "header.csv": (TOP, "no texts"),
    "missing.csv": ("concept,form,txt\na,b,c", "no column instance or text.*txt"),
    "twice.csv": ("concept,instance,form,text,Text\n", "two columns are named text"),
    "comma.csv": ("Title\n" + TOP + "a,1,en,one, two", "row 3 has 5 cells"),
    "quote.csv": (TOP + 'a,1,en,x\na,2,en,"open\na,3,en,y', "row 3 has a stray or unclosed quote"),
    "label.csv": (TOP + "a,1,en,x\n,2,en,y", "row 3, column concept is empty"),
    "cell.csv": (TOP + "a,1,en,x\na ,1,en,y", "rows 2 and 3 have the same"),
    "long.csv": (TOP + "a,1,en," + "x" * 200_000, "row 2, column text has 200,000 characters"),
    "shifted.csv": (TOP.replace("text", "text,note") + "a,1,en,Yes, it is.,", "row 2 has 6 cells"),
    "binary.csv": (bytes(range(256)), "does not look like text.*--encoding"),
    "cut.json": (json.dumps(RECORDS)[:-9], "line 1, column"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "scalar.json": ("7", "no header row"),
    "rows.json": (json.dumps([HEADER]), "row 1 is not an object"),
    "list.jsonl": (json.dumps(RECORDS[0] | {"text": ["a"]}), "row 1, column text holds a list"),
    "half.json": (json.dumps([RECORDS[0] | {"text": "\ud83d"}]), "row 1, column text .* broken"),
    "date.xlsx": (
        workbook([HEADER, ["a", datetime.date(2020, 1, 2), "f", "x"]]),
        "row 2, column instance is a date",
    ),
    "formula.xlsx": (
        workbook([HEADER, ["=2+2", "1", "f", "x"]]),
        "row 2, column concept is a formula",
    ),
    "sheets.xlsx": (workbook([HEADER], [HEADER]), "all have the header"),
    "text.xlsx": (TOP, "no xlsx workbook"),
    "table.pkl": ("", r"\.csv"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_what_is_unclear_is_named_by_row_and_column(name, tmp_path):
    with pytest.raises(InputError, match=f"Cannot read .*{name}: .*{FAULTS[name][1]}"):
        read(tmp_path, name, FAULTS[name][0])


FRENCH = ["Le garçon a mangé une crème brûlée.", "Où est la clé de la fenêtre ?"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
ENCODED = [
    *((encoding, encoding, [*FRENCH, "天空是蓝色的。"]) for encoding in UNICODE),
    ("cp1252", "cp1252", FRENCH),
    ("cp1252", "cp1252", ["It’s 5 € – or so."]),
    ("cp1252", "cp1252", ["La città è più bella."]),
    ("mac-roman", "mac-roman", FRENCH),
    ("gbk", "gb18030", ["4 乘 2 = 8", "9 除以 3 = 3"]),
    ("big5", "big5hkscs", ["今天的天氣很好。", "我們明天去學校。"]),
    ("shift_jis", "cp932", ["空は青いです。"]),
]


def with_texts(texts):
    return delimited([HEADER, *(["c", number, "f", text] for number, text in enumerate(texts))])


@pytest.mark.parametrize(("encoding", "named", "texts"), ENCODED)
def test_an_encoding_is_found_and_shown_unless_it_is_utf_8(encoding, named, texts, tmp_path):
    rows, notes = read_with_notes(tmp_path, "a.csv", with_texts(texts).encode(encoding))
    assert [row.text for row in rows] == texts
    if encoding.startswith("utf-8"):
        assert not notes
    else:
        assert f"read as {named}," in notes and texts[0][:12] in notes and "--encoding" in notes


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_only_accent_may_come_late_in_a_big_file(encoding):
    text = "c,1,f,The sky is blue today.\n" * 40_000 + "c,2,f,We met at the café.\n"
    assert decode(text.encode(encoding)).text == text


def test_a_given_encoding_replaces_the_guess(tmp_path):
    russian = with_texts(["Небо синее."])
    for content, encoding in ((russian, "cp1251"), ("\ufeff" + russian, "UTF8")):
        (row,) = read(tmp_path, "a.csv", content.encode(encoding), encoding=encoding)
        assert row.text == "Небо синее."
    for name, encoding, cause in (
        ("a.csv", "utf-8", "line 2 is not utf-8"),
        ("a.csv", "klingon", "'klingon' is not an encoding"),
        ("a.csv", "hex", "'hex' is not an encoding"),
        ("a.xlsx", "utf-8", "Leave out --encoding"),
    ):
        with pytest.raises(InputError, match=cause):
            read(tmp_path, name, russian.encode("cp1251"), encoding=encoding)


DOUBTS = {
    "last cell left out": ("text,note\na,1,f,x,\na,2,f,Yes, it is.", "row 3 has ' it is.'"),
    "no space": ("text,note\na,1,f,x,\na,2,f,f(1,2),", "row 3 has 6 cells"),
    "column without a name": ("text,\na,1,f,x,\na,2,f,f(1,2)", "row 3 has '2)'"),
    "comma at the end": ("text\na,1,f,x\na,2,f,Well,", "row 3 has 5 cells"),
    "no-break space": ("text\na,1,f,x\na,2,f,x\xa0y", "row 3 has an invisible character"),
    "separate accent": ("text\na,1,f,x\na,2,f,cafe\u0301", "row 3 has an accent"),
    "padding": ("text\na, 1, f, x\na, 2, f, y", "every text starts with a space"),
    "case": ("text\na,1,f,x\na,2,F,y", "'f' in row 2 and 'F' in row 3"),
    "full stop": ("text\na,1,f,x\na.,2,f,y", "'a' in row 2 and 'a.' in row 3"),
    "width": ("text\na,1,f,x\nａ,2,f,y", "'a' in row 2 and 'ａ' in row 3"),
}


@pytest.mark.parametrize("name", DOUBTS)
def test_what_may_be_misread_gets_a_warning_that_names_its_row(name, tmp_path):
    content, cause = DOUBTS[name]
    assert cause in read_with_notes(tmp_path, "a.csv", "concept,instance,form," + content)[1]


def authors_layout():
    """Ordered by form first, so that only counting within a form gives the instances."""
    rows = sorted(arithmetic(), key=lambda row: row.form)
    names = [{"concept_name": row.concept, "form_name": row.form, "text": row.text} for row in rows]
    return rows, pd.DataFrame(names).assign(concept_id=7)


@pytest.mark.parametrize("name", ["a.json", "a.csv"])
def test_the_authors_layout_has_its_instances_in_order(name, tmp_path):
    rows, table = authors_layout()
    table.loc[0, "text"] = ""  # it keeps its place in the order
    content = table.to_json(orient="records") if name == "a.json" else table.to_csv()
    found, notes = read_with_notes(tmp_path, name, content)
    assert found == [replace(row, instance=row.instance.lstrip("0")) for row in rows[1:]]
    assert "concept_name is the concept" in notes and "in order" in notes


def test_order_is_not_trusted_after_a_missing_row_or_over_a_column(tmp_path):
    rows, table = authors_layout()
    content = table.assign(case=[row.instance for row in rows])[1:].to_csv()
    with pytest.raises(InputError, match="'sum' has 2 rows in 'Python' but 3 in 'deutsch'"):
        read(tmp_path, "a.csv", content)
    found, notes = read_with_notes(tmp_path, "a.csv", content, columns={"instance": "case"})
    assert found == rows[1:] and "in order" not in notes


def test_columns_are_read_under_other_headers(tmp_path):
    content = delimited([["Domain", "case", "text", "Sentence"], *ROWS])
    columns = {"concept": "domain", "instance": "Case", "form": "text", "Text": " sentence"}
    assert read(tmp_path, "a.csv", content, columns=columns) == EXPECTED
    for wrong, cause in (
        ({"domain": "field"}, "no column field"),
        ({"label": "case"}, "Unknown name for --column 'label'"),
        ({"form": ""}, "lacks its header"),
    ):
        with pytest.raises(InputError, match=cause):
            read(tmp_path, "a.csv", content, columns=columns | wrong)


def test_the_limits_hold(tmp_path, monkeypatch):
    many = TOP + "".join(f"a,{number},en,x\n" for number in range(20_000))
    assert len(read(tmp_path, "many.csv", many)) == 20_000
    monkeypatch.setattr(reader, "MAX_ROWS", 100)
    with pytest.raises(InputError, match="more than 100 stimuli"):
        read(tmp_path, "many.csv", many)
    monkeypatch.setattr(cells, "MAX_BYTES", 20_000)
    with pytest.raises(InputError, match="larger than"):
        read(tmp_path, "many.csv", many)
    with pytest.raises(InputError, match="unpacks to more"):
        read(tmp_path, "packed.xlsx", workbook([HEADER, ["a", "1", "f", "x" * 30_000]]))


def test_the_audit_finds_each_fault_and_none_in_a_clean_set(tmp_path):
    rows = arithmetic()
    clean = audit(reader.read_stimulus_file(save(tmp_path / "clean.csv", rows)))
    assert clean.findings["count"].sum() == 0
    assert clean.endings.set_index("form")["last character"]["s-expr"] == "')' 100%"
    same_wording, new_form = clean.spelling["accuracy"]
    assert same_wording > 0.6 > new_form

    rows[1] = Stimulus(*rows[1].cell, "")
    rows[2] = Stimulus(*rows[2].cell, "Their SUM is\xa0odd. ")
    rows += [rows[0], Stimulus("Sum", "01", "Python", "summer")]
    file = reader.read_stimulus_file(save(tmp_path / "faulty.csv", rows), unique=False)
    assert {
        name: (count, shown.split(";")[0]) for name, count, shown in audit(file).findings.values
    } == {
        "repeated cells": (1, "rows 2 and 122"),
        "duplicate texts": (1, "rows 2 and 122"),
        "rows without a text": (1, "row 3"),
        "labels that differ only in case": (1, "concept sum / Sum"),
        "texts that name their concept": (1, "row 4"),
        "texts with invisible characters": (1, "row 4"),
        "texts that end in white space": (1, "row 4"),
        "missing cells": (4, "sum / 01 / Python"),
    }


def test_answers_are_read_beside_the_stimuli_and_a_fault_in_them_is_only_noted():
    rows = pd.DataFrame(
        {"concept": "c", "instance": ["1", "2"], "form": "f", "text": "t", "Answer": ["07 ", " "]}
    )
    found = reader.read_stimulus_file(rows)
    assert found.answers == {found.stimuli[0]: "07"}
    assert (
        reader.read_stimulus_file(rows, columns={"answer": "text"}).answers[found.stimuli[1]] == "t"
    )
    assert reader.read_stimulus_file(rows, columns={"domain": "answer"}).answers == {}
    assert "'7.0' with its .0" in reader.read_stimulus_file(rows.assign(Answer=[7, None])).notes[0]
    for faulty in (rows.assign(Answer=[[1], [2]]), rows.assign(answer="8")):
        read = reader.read_stimulus_file(faulty)
        assert (read.stimuli, read.answers) == (found.stimuli, {})
        assert "its answers are left out" in read.notes[0]
