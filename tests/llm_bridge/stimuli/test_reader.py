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
from llm_bridge.stimuli import json_rows, reader, table_file, workbooks
from llm_bridge.stimuli.audit import audit
from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.stimuli.tidy import KEEPS
from stats import InputError
from tests.own_stimuli import HEADER, arithmetic, save

ROWS = [
    ["NA", "01", "français", 'Il dit : « oui », puis "non"; 5 €.'],
    ["NA", "01", "code", "  if x:\n\ty = 1, 2\n\nprint(y)"],
    ["null", "1.50", "code", "=1+1"],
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
            if cell.value == "=1+1":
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
    "windows.csv": delimited(delimiter=";").replace("\n", "\r\n"),
    "title-with-names.csv": "Columns: concept, form, text, notes\n\n" + delimited(),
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
    not_utf_8 = ("utf16.txt", "utf16-be-no-bom.csv", "wrapped.json")
    assert "read as" in notes if name in not_utf_8 else not notes


TEXTS = st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\0\r"), min_size=1)


@given(texts=st.lists(TEXTS.filter(str.strip), min_size=1), delimiter=st.sampled_from(",;\t"))
def test_any_text_comes_back_as_written(texts, delimiter, tmp_path_factory):
    rows = [["c", str(number), "f", text] for number, text in enumerate(texts)]
    content = delimited([HEADER, *rows], delimiter=delimiter)
    found, _ = read_with_notes(
        tmp_path_factory.mktemp("text"), "a.csv", content, encoding="utf-8", keep=KEEPS
    )
    assert [row.text for row in found] == texts


TOP, NOTED = "concept,instance,form,text\n", "concept,instance,form,text,note\n"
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
    "cut-at-space.csv": (NOTED + "a,1,f,x,\na,2,f,Yes, it is.", "row 3 has ' it is.'"),
    "cut-in-code.csv": (NOTED + "a,1,f,x,\na,2,f,f(1,2),", "row 3 has 6 cells"),
    "cut-into-unnamed.csv": (TOP[:-1] + ",\na,1,f,x,\na,2,f,f(1,2)", r"row 3 has '2\)'"),
    "cut-at-end.csv": (TOP + "a,1,f,x\na,2,f,Well,", "row 3 has 5 cells"),
    "swallowed.csv": (TOP + 'a,1,f,"No\na,2,f,x\na,3,f,Oh"\na,4,f,y', "row 2 opens a quote"),
    "swallowed-in-the-middle.csv": (NOTED + 'a,1,f,"No,p\na,2,f,Oh",q\na,3,f,y,p', "row 2 opens"),
    "thousands.csv": (NOTED + "a,1,f,x\na,2,f,It costs 1,000 yen", "row 3 has '000 yen'"),
    "mac-garbled.csv": (TOP + "a,1,f,it‚Äôs a caf√©", "garbled"),
    "italian.csv": (
        (TOP + "a,1,f,La città è bella e così è la verità").encode("cp1252"),
        "be told",
    ),
    "two-headers.csv": (TOP + "a,1,f,x\ntext,form,instance,concept\n", "row 3 is a second header"),
    "no-header.tsv": ("a\t1\tf\tWell, yes\n" * 3, "has: a, 1, f, well, yes.*add a header row"),
    "wide.csv": (",".join(f"column{at}" for at in range(50)), "column39, and 10 more"),
    "letters.csv": (TOP + "a,1,f,x\nA,2,f,y\nb,1,f,z", "'A' in row 3.*--keep case"),
    "garbled.csv": (TOP + "a,1,f,x\na,2,f,cafÃ©", "row 3, column text is garbled"),
    "lost.csv": (TOP + "a,1,f,caf\ufffd", "row 2, column text is garbled"),
    "line.csv": (TOP + "x" * 2**22, "line 2 has more than"),
    "cut.json": (json.dumps(RECORDS)[:-9], "line 1, column"),
    "deep.json": ("[" * 100_000, "nested too deeply"),
    "scalar.json": ("7", "row 1 is not an object"),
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


FRENCH = [
    "Le garçon a mangé une crème brûlée dans la cuisine.",
    "Où est la clé de la fenêtre que nous avons laissée ouverte ?",
]
POLISH = ["Mój przyjaciel bardzo lubi żółte jabłka.", "Książka leży na stole, a słońce świeci."]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]
ENCODED = [
    *((encoding, encoding, [*FRENCH, "天空是蓝色的。"]) for encoding in UNICODE),
    ("cp1252", "cp1252", FRENCH),
    ("cp1250", "cp1250", POLISH),
    ("cp1251", "cp1251", ["Кошка спит на окне.", "Мы читали новую книгу."]),
    ("koi8-r", "koi8-r", ["Кошка спит на окне.", "Мы читали новую книгу."]),
    ("cp1253", "cp1253", ["Η γάτα κοιμάται στο παράθυρο."]),
    ("cp949", "cp949", ["오늘은 날씨가 좋습니다."]),
    ("mac-roman", "mac-roman", FRENCH),
    ("gbk", "gb18030", ["我们明天去学校，今天的天气很好。"]),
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
        assert f"read as {named}," in notes and texts[0][:12] in notes


@pytest.mark.parametrize(("word", "encoding"), [("Łódź", "cp1250"), ("£5", "cp1252")])
def test_one_late_accent_is_read_in_utf_8_and_is_otherwise_too_little(word, encoding, tmp_path):
    texts = ["The sky is blue today, and it was yesterday. " * 40] * 300 + [f"It is {word}."]
    assert read(tmp_path, "a.csv", with_texts(texts), keep="spaces")[-1].text == texts[-1]
    with pytest.raises(InputError, match=r"encoding cannot be told.*--encoding"):
        read(tmp_path, "a.csv", with_texts(texts).encode(encoding))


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


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never, I said.', "It rains.", 'He left."'],
        ['"Yes," she said.', '"No."'],
        ['A 12" record', '"Wait'],
        ['"Hello."', "Hello."],
    ],
)
def test_quotes_in_a_tab_separated_file_are_read_with_or_without_quoting(texts, tmp_path):
    rows = [HEADER, *(["c", str(number), "f", text] for number, text in enumerate(texts))]
    for content in ("\n".join(map("\t".join, rows)), delimited(rows, delimiter="\t")):
        assert [row.text for row in read(tmp_path, "a.tsv", content)] == texts


@pytest.mark.parametrize("name", ["records.json", "wrapped.json", "lines.jsonl"])
@pytest.mark.parametrize("block", [1, 7, 50])
def test_json_reads_the_same_wherever_its_blocks_end(name, block, tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", block)
    assert read_with_notes(tmp_path, name, SPELLINGS[name])[0] == EXPECTED


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [(0.21, "0%", "21%"), (0.07, "0.0%", "7.0%"), (1.5, "0.00", "1.50"), (1200, "#,##0", "1,200")],
)
def test_a_number_in_a_workbook_is_read_as_it_is_shown(value, number_format, shown, tmp_path):
    def saved(number_format):
        book = openpyxl.Workbook()
        for row in (HEADER, ["c", "1", "f", value]):
            book.active.append(row)
        book.active["D2"].number_format = number_format
        book.save(data := io.BytesIO())
        return data.getvalue()

    assert read(tmp_path, "a.xlsx", saved(number_format))[0].text == shown
    with pytest.raises(InputError, match="row 2, column text is a number in the format # "):
        read(tmp_path, "a.xlsx", saved("# ?/?"))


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
    monkeypatch.setattr(table_file, "MAX_BYTES", 20_000)
    monkeypatch.setattr(workbooks, "MAX_BYTES", 20_000)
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
    rows += [rows[0]]
    file = reader.read_stimulus_file(save(tmp_path / "faulty.csv", rows), unique=False)
    assert {
        name: (count, shown.split(";")[0]) for name, count, shown in audit(file).findings.values
    } == {
        "repeated cells": (1, "rows 2 and 122"),
        "duplicate texts": (1, "rows 2 and 122"),
        "rows without a text": (1, "row 3"),
        "texts that name their concept": (1, "row 4"),
        "missing cells": (1, "sum / 01 / Python"),
    }


def test_answers_are_read_beside_the_stimuli_and_a_faulty_one_costs_no_other():
    rows = pd.DataFrame(
        {"concept": "c", "instance": ["1", "2"], "form": "f", "text": "t", "Answer": ["07 ", " "]}
    )
    found = reader.read_stimulus_file(rows)
    assert found.answers == {found.stimuli[0]: "07"}
    assert (
        reader.read_stimulus_file(rows, columns={"answer": "text"}).answers[found.stimuli[1]] == "t"
    )
    assert reader.read_stimulus_file(rows, columns={"domain": "answer"}).answers == {}
    assert [*reader.read_stimulus_file(rows.assign(Answer=[7, None])).answers.values()] == ["7"]
    read = reader.read_stimulus_file(rows.assign(Answer=["07", [2]]))
    assert read.answers == found.answers and "left out 1 of its answers" in read.notes[0]
    with pytest.raises(InputError, match="two columns are named answer"):
        reader.read_stimulus_file(rows.assign(answer="8"))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize(
    "texts",
    [
        [f"great,pos\tx\nawful,neg\ty\nfilm {at}," for at in range(4)],
        ["Anna, did he come?\nYes, he did.", "Ich weiß…", "NESTLÉ®", "Pick: form, text, concept"],
        ["def f():\n\treturn 1", "def g():\n    ", " 1\n 2"],
        ["Q: a\nA:\n", "Q: b\nA:\n"],
    ],
)
def test_a_text_that_only_looks_untidy_is_left_as_it_is(texts, delimiter, tmp_path):
    rows = [HEADER, *(["pos", str(number), "Yes", text] for number, text in enumerate(texts))]
    found = read(tmp_path, "a.txt", delimited(rows, delimiter=delimiter))
    assert [row.text for row in found] == texts
