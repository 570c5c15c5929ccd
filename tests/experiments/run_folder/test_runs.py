import json

import pandas as pd
import pytest

from experiments.run_folder.files import atomic, read_table, write_table
from experiments.run_folder.folder import Stage, open_run, read_run
from experiments.run_folder.revisions import REVISIONS


def ensure(path, name="first", value=1, needs=(), fail=False):
    """Run a stage that writes `value`, and return whether it was computed."""
    calls = []
    with open_run(path) as run:

        def compute():
            calls.append(run.write_table(name, pd.DataFrame({"value": [value]})))
            if fail:
                raise KeyboardInterrupt

        run.ensure(
            Stage(name=name, settings={"value": value}, needs=needs, tables=[name]),
            compute,
        )
    return bool(calls)


def values(path):
    with open_run(path, create=False) as run:
        return {name: table["value"].item() for name, table in run.tables().items()}


def test_a_finished_stage_is_reused_and_recorded(tmp_path):
    assert [ensure(tmp_path), ensure(tmp_path)] == [True, False]
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    assert {"settings", "seed", "inputs", "versions", "device", "state"} <= set(
        manifest["stages"]["first"]
    )


def test_other_settings_set_aside_a_stage_and_all_built_on_it(tmp_path, capsys):
    for name, needs in (("first", []), ("second", ["first"]), ("third", ["second"]), ("apart", [])):
        ensure(tmp_path, name, needs=needs)
    assert ensure(tmp_path, value=2)
    assert "other settings (value)" in capsys.readouterr().err
    assert values(tmp_path) == {"first": 2, "apart": 1}
    assert values(tmp_path / "superseded/first-1") == {"first": 1, "second": 1, "third": 1}
    ensure(tmp_path, value=3)
    assert values(tmp_path / "superseded/first-2") == {"first": 2}


def test_an_interrupted_stage_is_neither_shown_nor_reused(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        ensure(tmp_path, fail=True)
    assert values(tmp_path) == {}
    assert ensure(tmp_path)


def test_a_deleted_output_is_made_again_and_an_edited_one_is_kept(tmp_path):
    ensure(tmp_path)
    (tmp_path / "tables/first.csv").unlink()
    assert ensure(tmp_path)
    (tmp_path / "tables/first.csv").write_text("value\n7\n")
    assert ensure(tmp_path)
    assert (values(tmp_path), values(tmp_path / "superseded/first-1")) == (
        {"first": 1},
        {"first": 7},
    )


def test_a_folder_in_use_is_refused(tmp_path):
    with open_run(tmp_path), pytest.raises(ValueError, match="Another command"):
        ensure(tmp_path)
    assert ensure(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("manifest.json", "{", "damaged"),
        ("manifest.json", '{"name": "a web app"}', "not a subspan manifest"),
        ("manifest.json", '{"format_version": 3}', "Upgrade"),
        ("manifest.json", '{"format_version": 1, "stages": {}, "derived": ["../x"]}', "damaged"),
        ("report.html", "mine", "no run folder"),
    ],
)
def test_a_folder_that_is_not_ours_is_left_alone(tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with pytest.raises(ValueError, match=message):
        ensure(tmp_path)
    assert (tmp_path / file).read_text() == content


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="disk full"), atomic(path) as partial:
        partial.write_text("half")
        raise OSError("disk full")
    assert [(own.name, own.read_text()) for own in tmp_path.iterdir()] == [("file", "old")]


def test_labels_come_back_as_written_and_are_no_formulas(tmp_path):
    labels = ["NA", "01", "=1+1", "'quoted", "-x", "两\n行", ""]
    table = pd.DataFrame({"concept": labels, "value": [-0.1 * n for n in range(7)]})
    write_table(tmp_path / "t.csv", table)
    assert "\n'=1+1," in (tmp_path / "t.csv").read_text()
    assert read_table(tmp_path / "t.csv").to_dict() == table.to_dict()


def test_no_column_holds_a_formula_and_numbers_stay_numbers(tmp_path):
    table = pd.DataFrame({"any": ["=1+1", "-x", "'a", "b"], "layer": [-1, "-2", 0, 1]})
    write_table(tmp_path / "t.csv", table)
    assert (tmp_path / "t.csv").read_text() == "any,layer\n'=1+1,-1\n'-x,-2\n''a,0\nb,1\n"
    assert read_table(tmp_path / "t.csv")["any"].tolist() == table["any"].tolist()


def test_derived_files_are_made_again_only_when_a_stage_changes_or_one_is_lost(tmp_path):
    def derive():
        with open_run(tmp_path) as run:

            def make():
                (tmp_path / "report.html").write_text(" ".join(run.finished))
                run.record_derived(["report.html"])
                made.append(True)

            made = []
            return run.ensure_derived(make).read_text(), bool(made)

    ensure(tmp_path)
    assert [derive(), derive()] == [("first", True), ("first", False)]
    ensure(tmp_path, "second")
    assert derive() == ("first second", True)
    (tmp_path / "report.html").unlink()
    assert derive() == ("first second", True)


def test_a_raised_revision_outdates_its_stage_and_keeps_the_ones_before(
    tmp_path, monkeypatch, capsys
):
    ensure(tmp_path)
    ensure(tmp_path, "second", needs=["first"])
    ensure(tmp_path, "third", needs=["second"])
    with open_run(tmp_path / "gathered") as gathered:
        gathered.ensure_derived(lambda: None, [read_run(tmp_path)])
    assert not gathered.is_outdated
    monkeypatch.setitem(REVISIONS, "", {"second": 1})
    assert read_run(tmp_path).outdated == {"second", "third"}
    assert read_run(tmp_path / "gathered").is_outdated
    assert [ensure(tmp_path), ensure(tmp_path, "second", needs=["first"])] == [False, True]
    assert "an earlier revision of the method" in capsys.readouterr().err
    assert values(tmp_path / "superseded/second-1") == {"second": 1, "third": 1}
    assert not read_run(tmp_path).is_outdated and not ensure(tmp_path, "second", needs=["first"])
