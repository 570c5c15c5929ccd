"""The sentences that reports open with, for tables whose meaning is known."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.ask.derived import ensure_report
from experiments.fars.report import terminal
from experiments.report.presentation import OUTDATED
from experiments.report.wording import layer_list, listed, spanned
from experiments.run_folder.folder import open_run
from experiments.tools.redraw import ANY_STUDY
from llm_bridge.triform import build_triform
from tests.command_line import succeed

FORMAT_1 = Path(__file__).parents[2] / "fixtures" / "format-1"


def answer(tables):
    return ANY_STUDY.opening(tables).answer


def table(columns, *rows):
    return pd.DataFrame(rows, columns=columns.split())


def stacked(column, **runs):
    """Several runs' tables, as a folder that gathers them has them."""
    marked = [
        {name: rows.assign(**{column: mark}) for name, rows in tables.items()}
        for mark, tables in runs.items()
    ]
    return {name: pd.concat([run[name] for run in marked], ignore_index=True) for name in marked[0]}


def fars_tables(*, rsa=0.3, shared="supported", code="not supported", accuracy=0.8):
    use = "confounded" if shared == "confounded" else "supported"
    tables = {
        "stimuli": table(
            "concept instance form text", ("sum", "0", "en", "1 and 2"), ("gap", "0", "c", "3 - 1")
        ),
        "claims": table(
            "claim value verdict layers",
            ("fars_shared", rsa, shared, ""),
            ("answer_shift", 0.2, use if accuracy > 0.5 else "not tested", "2, 5"),
        ).assign(cause=""),
        "checks": table(
            "claim rival baseline",
            ("fars_shared", "untrained/fars_concept_rsa", 0.01),
            ("answer_shift", "answer_third/all_forms", 0.03),
            ("answer_shift", "answer_donors_answer/all_forms", 0.02),
        ),
        "form_verdicts": table(
            "claim form value verdict",
            ("fars_shared", "en", rsa, shared),
            ("fars_shared", "c", 0.0, code),
            ("answer_shift", "en", 0.2, use),
        ),
        "accuracy": table("form value", ("en", accuracy), ("c", 0.1)),
        "spelling": table(
            "baseline centred metric value null beats_chance",
            ("counts and lengths", False, "concept_rsa", 0.4, 0.0, shared == "confounded"),
        ),
    }
    return {name: rows.assign(model="tiny") for name, rows in tables.items()}


COUNT = {"task": "count", "variable": "end"}


def rasp_tables(verdict="decodable and used", swap="follows the program", score=1.0, cause=""):
    tables = {
        "exact_match": table("length exact_match train_length", (8, score, 10), (20, 0.4, 10)),
        "verdicts": table(
            "verdict interchange cause interchange_cause", (verdict, swap, cause, "")
        ),
        "probe_checks": table(
            "rival value baseline", ("majority", 0.95, 0.1), ("untrained", 0.95, 0.3)
        ),
        "erasure_checks": table(
            "measure value baseline", ("intact", 0.7, 0.05), ("variance_matched", 0.6, 0.05)
        ).assign(inseparable_from=np.nan, read_out=False),
        "erasure": table("method", ("intact",)),
        "interchange_checks": table(
            "rival value baseline", ("random", 0.92, 0.25), ("halfway", 0.92, 0.62)
        ).assign(read_out=False),
    }
    return {name: rows.assign(**COUNT) for name, rows in tables.items()}


def test_lists_and_ranges():
    assert listed("abca") == "a, b and c"
    assert listed(range(9)) == "0, 1, 2, 3, 4 and 4 more"
    assert (spanned([0.5, 0.201]), spanned([0.2, 0.201])) == ("20% to 50%", "20%")
    assert (layer_list([2, 0, 1]), layer_list([0, 4, 8])) == ("0 to 2", "0, 4, 8")


def test_three_lines_say_whether_it_is_shared_where_and_whether_it_is_used():
    shared, forms, used = answer(fars_tables())
    assert "is found in tiny" in shared
    assert shared.endswith("RSA of 0.30, against 0 by chance and 0.01 with untrained weights.")
    assert forms == "Form by form, it is found in en, and is not found in c."
    assert used.startswith("Use of the subspace is found in tiny.")
    assert "by 0.200 on average over layers 2, 5, against at most 0.030" in used
    assert "Form by form, use is found in en." in used
    assert used.endswith("In c, too few of the model's answers are right for a verdict.")


def test_a_model_that_cannot_do_the_task_gets_no_verdict_on_use():
    assert answer(fars_tables(accuracy=0.3))[2].endswith("30% in en, the best form.")


def test_confounded_stimuli_decide_nothing():
    sentences = answer(fars_tables(shared="confounded", code="confounded"))
    assert sentences[0].startswith("On these stimuli, spelling alone passes the test")
    assert "counts and lengths reach a concept RSA of 0.40" in sentences[0]
    assert sentences[0].endswith("So subspan gives no verdict.")
    assert "subspan llm-stimuli" in sentences[-1]
    assert "is found" not in " ".join(sentences)


def patched_triform():
    overlaps = {"full": (0.51, 0.5), "fars": (0.79, 0.73), "random": (0.98, 0.98)}
    tables = fars_tables(shared="confounded")
    return {
        name: rows.assign(model="my model")
        for name, rows in {
            "stimuli": pd.DataFrame(build_triform()).assign(tokens=9),
            "spelling": tables["spelling"],
            "claims": table(
                "claim paper paper_null value null",
                ("fars_overlap", 0.79, 0.73, 0.84, 0.82),
                ("donor_shift", np.nan, np.nan, 0.315, 0.068),
            ).assign(verdict="confounded", layers="2, 5", cause="confounded"),
            "patch_summary": table(
                "pair method donor value",
                *(
                    (pair, method, donor, value)
                    for pair in ("en-math", "all")
                    for method, values in overlaps.items()
                    for donor, value in zip(("same", "other"), values, strict=True)
                ),
            ).assign(layer="all", metric="overlap", ending="own", low=0.1, high=1.0),
        }.items()
    }


def test_patching_triform_gives_the_papers_comparison_then_the_controls_then_a_command():
    tables = patched_triform()
    found, control, shift, spelling, command = answer(tables)
    assert "en-math 51% (paper: 71%)" in found and "subspace keeps 79% (paper: 90%)" in found
    assert "GPT-2 XL" in found
    assert "keeps 98%" in control and "50% with the whole activation and 73%" in control
    assert "0.315 nats" in shift and "0.068 for a random change" in shift
    assert spelling.endswith("So subspan gives no verdict.")
    assert command.endswith("subspan llm-study --stimuli matched --model 'my model'")
    (printed,) = terminal.patches(tables, {"en-math": "hooks"})[1].values()
    assert len(printed) == 3


def test_other_stimuli_are_not_set_beside_the_paper():
    tables = patched_triform()
    tables["stimuli"] = tables["stimuli"].query("form != 'zh'")
    tables["claims"] = tables["claims"].assign(verdict="not tested", value=np.nan)
    found, _, reason = answer(tables)
    assert "en-math 51%." in found and "paper" not in found
    assert reason.startswith("The study gives no verdict.") and "--protocol paper" in reason


def test_the_question_that_is_left_names_its_command():
    tables = fars_tables()
    tables["claims"] = tables["claims"].iloc[:1]
    del tables["accuracy"]
    assert answer(tables)[-1].startswith("Activations cannot show whether the model uses it.")
    tables["stimuli"]["tokens"] = 3
    assert answer(tables)[-1].startswith("To test whether the model uses it, run subspan llm-patch")


def test_too_few_concepts_are_the_reason_only_for_the_question_that_lacks_them():
    tables = fars_tables()
    judged = tables["claims"]
    tables["claims"] = judged.assign(verdict=["supported", "not tested"], cause=["", "too_few"])
    assert answer(tables)[-1].endswith("uses it has no verdict. A verdict needs 5 concepts.")
    minor = judged.iloc[:1].assign(claim="cka", verdict="not tested", cause="too_few")
    tables["claims"] = pd.concat([judged, minor])
    assert answer(tables) == answer(fars_tables())


def test_compared_models_get_ranges_and_their_agreement():
    tables = stacked("model", a=fars_tables(), b=fars_tables(rsa=0.01, shared="not supported"))
    tables["alignment"] = table(
        "metric protocol features value ceiling",
        ("cca", "held_out", "trained", 0.4, 0.5),
        ("cca", "held_out", "untrained", 0.1, 0.1),
    )
    opening = ANY_STUDY.opening(tables)
    shared, in_a, in_b, _, agreement = opening.answer
    assert "is found in a, and is not found in b" in shared
    assert "RSA of 0.01 to 0.30" in shared
    assert in_a == "Form by form, in a it is found in en, and is not found in c."
    assert in_b == "Form by form, in b it is not found in en and c."
    assert "0.40 (CCA), against 0.10 between untrained models and 0.50 between a model" in agreement
    assert opening.facts["model"] == "a and b"


def test_an_extraction_claims_nothing():
    opening = ANY_STUDY.opening({"stimuli": fars_tables()["stimuli"]})
    assert opening.answer == [
        "We saved the activations of tiny on 2 texts of 2 concepts in 2 forms.",
        "To test them, run subspan llm-analyze or llm-patch with the same options.",
    ]
    assert (opening.facts["sample text"], opening.figure) == ("1 and 2", None)


def test_a_verdict_of_use_comes_first_and_with_its_control_and_its_limit():
    finding, erasure, swap, probe, ability = answer(rasp_tables())
    assert finding == 'The model uses the program\'s variable "end".'
    assert "100% at the training lengths and 40% at greater lengths" in ability
    assert 'reads "end" from the activations with 95% accuracy, against 10% by chance' in probe
    assert "from 70% to 5%, against 60%" in erasure
    assert "92% of the changed tokens that the code predicts, against 25%" in swap
    assert swap.endswith("“follows the program”.")
    tied = rasp_tables("confounded")
    assert answer(tied)[0].endswith("or something that never disagrees with it.")


@pytest.mark.parametrize(
    ("verdict", "phrase"),
    [
        ("decodable", "no erasure has shown use"),
        ("not decodable", "cannot read"),
        ("inconclusive", "cannot tell"),
        ("read-out only", "so that shows no use"),
        ("trivial", "a probe shows nothing"),
    ],
)
def test_no_other_verdict_reads_as_use(verdict, phrase):
    sentences = answer(rasp_tables(verdict, "not tested"))
    assert phrase in sentences[0]
    assert "model uses" not in " ".join(sentences)


def test_the_last_line_names_the_next_test_unless_the_model_cannot_do_the_task():
    tables = rasp_tables("decodable", "not tested")
    del tables["verdicts"]["interchange"]
    assert "run subspan rasp-interchange" in answer(tables)[-1]
    del tables["erasure"], tables["erasure_checks"]
    assert "run subspan rasp-erase" in answer(tables)[-1]
    assert answer(rasp_tables("decodable", score=0.1))[-1].endswith("that a variable is used.")


def test_an_erasure_of_a_fragile_model_and_too_few_concepts_are_told_by_their_causes():
    assert answer(rasp_tables("decodable", cause="fragile"))[1].endswith("so that tests nothing.")
    tables = patched_triform()
    tables["claims"] = tables["claims"].assign(verdict="not tested", cause="too_few")
    assert answer(tables)[-1].startswith("A verdict needs 5 concepts.")


def test_erasure_stands_beside_the_papers_table_1():
    tables = {name: rows.assign(variable="count_is_end") for name, rows in rasp_tables().items()}
    tables["erasure"] = table(
        "method exact_match", ("intact", 1.0), ("probe", 0.2), ("random", 0.9)
    )
    tables["erasure"] = tables["erasure"].assign(
        task="count", variable="count_is_end", layer=1, rank=1, width=64, whole=True, draw=0
    )
    (line,) = [line for line in answer(tables) if "paper" in line]
    assert "of 20% (paper: 92%). Erasing a random one leaves 90% (paper: 94%)" in line


def test_seeds_that_disagree_are_counted():
    unused = rasp_tables("decodable", "does not follow", 0.8)
    finding, erasure, swap, probe, ability = answer(stacked("seed", a=rasp_tables(), b=unused))
    assert finding.count('"end" (1 of 2 runs)') == 2
    assert "2 transformers scored 80% to 100%" in ability
    assert 'reads "end" from' in probe
    assert erasure.startswith('Erasing "end" (1 of 2 runs)')
    assert swap.startswith('Swapping "end" (1 of 2 runs)')


def ask_tables(verdict, note="", effect=np.nan):
    tables = {
        "examples": table("text label", ("a cat", "one"), ("cats", "many")).assign(chance=0.5),
        "verdicts": table(
            "verdict note effect origin cause", (verdict, note, effect, "computed", "")
        ),
        "sites": table("measure value low", ("probe", 0.9, 0.8)),
        "site_checks": table(
            "measure rival value baseline", ("probe", "", 0.4, 0), ("shift", "random", effect, 0.01)
        ),
    }
    site = {"position": "last", "part": "block", "layer": 3, "head": np.nan}
    tables["behaviour"] = table("can_do_task accuracy logit_difference n", (True, 0.9, 2.0, 50))
    tables["positions"] = table("token", ("cat",))
    return {
        name: rows.assign(model="m", variable="number", **site) for name, rows in tables.items()
    }


def test_a_variable_that_is_not_needed_is_told_by_the_erasure_of_every_layer():
    tables = rasp_tables("decodable", "not tested", cause="not_needed")
    scrubbed = table("measure value baseline", ("intact", 1.0, 0.94), ("shuffled", 0.85, 0.94))
    finding, erasure, *_ = answer(tables | {"scrubbing_checks": scrubbed.assign(**COUNT)})
    assert finding.endswith('"end", but it is not needed where the program reads it.')
    assert "94% of the outputs at stake are right, against 100% in the intact model" in erasure
    assert erasure.endswith("85% under shuffled labels. So the model does not need it there.")


def test_ask_leads_with_the_finding_and_then_gives_its_evidence():
    finding, reading, use, origin, *_ = answer(ask_tables("decodable and used", effect=0.6))
    assert (
        finding == "m holds the variable number (many or one) in the residual stream, and uses it."
    )
    assert "at the last token in layer 3, for up to 90% of held-out texts" in reading
    assert "by 0.60 at the last token in layer 3, where a random change gives 0.01" in use
    assert origin == "At the last token the model has computed it."


@pytest.mark.parametrize(
    ("verdict", "effect", "phrase"),
    [
        ("decodable", 0.05, "is not shown to use it"),
        ("confounded", 0.6, "or something that goes with it"),
        ("read-out only", 0.6, "only in the last block"),
        ("trivial", 0.6, "is trivial"),
        ("inconclusive", np.nan, "cannot tell"),
    ],
)
def test_any_lesser_verdict_of_ask_comes_with_its_whole_note(verdict, effect, phrase):
    sentences = answer(ask_tables(verdict, "one reason; another", effect))
    assert phrase in sentences[0]
    assert f"At the last token the verdict is “{verdict}”. One reason; another." in sentences


def test_the_finding_on_a_whole_table_does_not_deny_use_within_a_value():
    tables = ask_tables("decodable")
    used = ask_tables("decodable and used", effect=0.8)["verdicts"]
    tables["value_verdicts"] = used.assign(across="language", within="English")
    finding, *_, by_value = answer(tables)
    assert finding.endswith("is not shown to use it, over the whole table.")
    assert "“decodable and used” for English" in by_value


def test_a_sweep_counts_its_jobs():
    runs = table("run state", ("a", "done"), ("b", "failed"))
    first, *rest = answer(rasp_tables() | {"runs": runs})
    assert first.startswith("Of the sweep's jobs, 1 finished and 1 failed")
    assert rest == answer(rasp_tables())
    none = answer({"runs": runs.assign(state="failed")})
    assert none[0] == "Of the sweep's jobs, 0 finished and 2 failed, so there are no results."


def test_a_benchmark_compares_only_equal_answers():
    bench = table(
        "work peer ratio result",
        ("rsa", "slow", 12.0, "met"),
        ("ridge", "close", 0.5, "missed"),
        ("ridge", "wrong", 99.0, "answers differ"),
        ("ridge", "absent", np.nan, "absent is not installed"),
    ).assign(hardware="a CPU", repeats=3)
    _, speed, differing, targets = answer({"bench": bench})
    assert "0.5 to 12.0 times the speed" in speed
    assert "wrong in ridge" in differing
    assert targets == "It met 1 of 2 speed targets, and missed in ridge."
    assert answer({"bench": bench.iloc[3:].drop(columns="ratio")})[1:] == [
        "No other tool ran beside it."
    ]


@pytest.mark.parametrize(
    ("kind", "figure", "phrases"),
    [
        ("task", "exact_match", ["0% at the training lengths", "run subspan rasp-probe"]),
        ("ask", "map", [OUTDATED, "lexicon holds the label"]),
        ("model", "protocols", ["0.00 (paper: 0.32)", "flatters", "keeps 11% (paper: 90%)"]),
    ],
)
def test_an_old_folder_opens_with_an_answer_and_draws_no_figure_twice(
    kind, figure, phrases, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(
        "experiments.report.page._save_figures",
        lambda _, figures, kinds: drawn.extend(name for name, _ in figures) or {},
    )
    folder = shutil.copytree(FORMAT_1 / kind, tmp_path / kind)
    printed = succeed("report", folder).out
    assert all(phrase in printed for phrase in phrases)
    assert drawn.count(figure) == 1
    assert "smoke run" not in (folder / "report.html").read_text(encoding="utf-8")
    with open_run(folder) as run:
        assert ANY_STUDY.opening(run.tables()).figure[0] == figure


@pytest.mark.usefixtures("without_figures")
def test_drawing_an_old_folder_of_ask_again_keeps_its_tables(tmp_path):
    with open_run(shutil.copytree(FORMAT_1 / "ask", tmp_path / "run")) as run:
        before = run.tables()
        assert OUTDATED in ensure_report(run).read_text(encoding="utf-8")
        assert {"verdicts", "transfer"} < set(before) == set(run.tables())
        pd.testing.assert_frame_equal(run.table("verdicts"), before["verdicts"])
