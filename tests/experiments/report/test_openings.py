"""The sentences that reports open with, for tables whose meaning is known."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from experiments.ask.derived import ensure_report
from experiments.method.vocabulary import EARLIER_RULES, RULES
from experiments.report.wording import layer_list, listed, spanned
from experiments.run_folder.folder import open_run
from experiments.tools.redraw import ANY_STUDY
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
        ).assign(spelling="at chance", rules=RULES),
        "checks": table(
            "claim against baseline",
            ("fars_shared", "an untrained model", 0.01),
            ("answer_shift", "a donor of a third concept", 0.03),
            ("answer_shift", "the donor's own answer", 0.02),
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


def rasp_tables(verdict="decodable and used", reason=np.nan, swap="follows the program", score=1.0):
    tables = {
        "exact_match": table("length exact_match train_length", (8, score, 10), (20, 0.4, 10)),
        "verdicts": table("verdict reason interchange rules", (verdict, reason, swap, RULES)),
        "probe_checks": table(
            "rival value baseline", ("majority", 0.95, 0.1), ("untrained", 0.95, 0.3)
        ),
        "erasure_checks": table(
            "measure value baseline", ("intact", 0.7, 0.05), ("variance_matched", 0.6, 0.05)
        ).assign(inseparable_from=np.nan),
        "interchange_checks": table(
            "rival value baseline", ("random", 0.92, 0.25), ("halfway", 0.92, 0.62)
        ).assign(read_out=False),
    }
    return {name: rows.assign(task="count", variable="end") for name, rows in tables.items()}


def test_lists_and_ranges():
    assert listed("abca") == "a, b and c"
    assert listed(range(9)) == "0, 1, 2, 3, 4 and 4 more"
    assert (spanned([0.5, 0.201]), spanned([0.2, 0.201])) == ("20% to 50%", "20%")
    assert (layer_list([2, 0, 1]), layer_list([0, 4, 8])) == ("0 to 2", "0, 4, 8")


def test_three_sentences_say_whether_it_is_shared_where_and_whether_it_is_used():
    shared, forms, used = answer(fars_tables())
    assert "is found in tiny" in shared
    assert shared.endswith("RSA of 0.30, against 0 by chance and 0.01 with untrained weights.")
    assert forms == "Form by form, it is found in en, and is not found in c."
    assert used.startswith("Use of the subspace is found in en:")
    assert "by 0.200 on average over layers 2, 5, against at most 0.030" in used
    assert used.endswith("in c, too few of its answers are right for a verdict.")


def test_a_model_that_cannot_do_the_task_gets_no_verdict_on_use():
    assert answer(fars_tables(accuracy=0.3))[2].endswith("30% in en, the best form.")


def test_confounded_stimuli_decide_nothing():
    sentences = answer(fars_tables(shared="confounded", code="confounded"))
    assert sentences[0].startswith("These stimuli cannot show")
    assert "counts and lengths reach a concept RSA of 0.40" in sentences[0]
    assert sentences[2].startswith("Nor can the stimuli show")
    assert "is found" not in " ".join(sentences)


def test_fars_verdicts_of_an_earlier_method_are_not_repeated_as_findings():
    tables = fars_tables()
    del tables["claims"]["rules"]
    assert answer(tables)[1].startswith("The verdicts here come from earlier rules")


def test_compared_models_get_ranges_and_their_agreement():
    tables = stacked("model", a=fars_tables(), b=fars_tables(rsa=0.01, shared="not supported"))
    tables["alignment"] = table(
        "metric protocol features value ceiling",
        ("cca", "held_out", "trained", 0.4, 0.5),
        ("cca", "held_out", "untrained", 0.1, 0.1),
    )
    opening = ANY_STUDY.opening(tables)
    shared, forms, _, agreement = opening.answer
    assert "is found in a, and is not found in b" in shared
    assert "RSA of 0.01 to 0.30" in shared
    assert forms == "Form by form, it is found for en in a; for no form in b."
    assert "0.40 (CCA), against 0.10 between untrained models and 0.50 between a model" in agreement
    assert (opening.facts["model"], opening.figure[0]) == ("a and b", "alignment")


def test_an_extraction_claims_nothing():
    opening = ANY_STUDY.opening({"stimuli": fars_tables()["stimuli"]})
    assert opening.answer == [
        "We saved the activations of tiny on 2 texts of 2 concepts in 2 forms.",
        "Nothing has been tested yet: llm-analyze and llm-patch do that.",
    ]
    assert (opening.facts["sample text"], opening.figure) == ("1 and 2", None)


def test_a_verdict_of_use_comes_with_its_control_and_its_limit():
    ability, probe, erasure, swap = answer(rasp_tables())
    assert "100% at the training lengths and 40% at greater lengths" in ability
    assert 'reads "end" from the activations with 95% accuracy, against 10% by chance' in probe
    assert "from 70% to 5%, against 60%" in erasure
    assert erasure.endswith("the model uses it.")
    assert "92% of the changed tokens that the code predicts, against 25%" in swap
    assert swap.endswith("“follows the program”.")
    tied = rasp_tables("confounded")
    assert answer(tied)[2].endswith("or something that never disagrees with it.")


def test_verdicts_of_an_earlier_method_are_not_repeated_as_findings():
    tables = rasp_tables()
    del tables["verdicts"]["rules"]
    assert answer(tables)[1:] == [EARLIER_RULES]


@pytest.mark.parametrize(
    ("verdict", "reason", "score", "ending"),
    [
        ("decodable", "fails: erasing hurts", 1.0, "use is not shown."),
        ("decodable", "use not tested: run rasp-erase", 1.0, "by erasure: run rasp-erase."),
        ("not decodable", "fails: beats shuffled labels", 1.0, "no clear lead over chance."),
        ("not decodable", "fails: beats shuffled labels", 0.1, "show that a variable is used."),
        ("read-out only", "only after the last block", 1.0, "so that shows no use."),
        ("trivial", "follows from the token", 1.0, "the next token alone."),
    ],
)
def test_no_other_verdict_reads_as_use(verdict, reason, score, ending):
    sentences = answer(rasp_tables(verdict, reason, "not tested", score))
    assert sentences[-1].endswith(ending)
    assert "uses it" not in " ".join(sentences)


def test_seeds_that_disagree_are_counted():
    unused = rasp_tables("decodable", "fails: erasing hurts", "does not follow", 0.8)
    ability, probe, erasure, swap = answer(stacked("seed", a=rasp_tables(), b=unused))
    assert "2 transformers scored 80% to 100%" in ability
    assert 'reads "end" from' in probe
    assert erasure.startswith('Erasing "end" (1 of 2 runs)')
    assert swap.startswith('Swapping "end" (1 of 2 runs)')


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
        ("task", "exact_match", ["0% at the training lengths", "rasp-probe does that"]),
        ("ask", "map", ["come from earlier rules"]),
        ("model", "protocols", ["It was not tested whether", "flatters", "keeps 11%"]),
    ],
)
def test_an_old_folder_opens_with_an_answer_and_draws_no_figure_twice(
    kind, figure, phrases, tmp_path, monkeypatch
):
    drawn = []
    monkeypatch.setattr(
        "experiments.report.page._save_figures",
        lambda _, figures: drawn.extend(name for name, _ in figures) or {},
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
        assert EARLIER_RULES in ensure_report(run).read_text(encoding="utf-8")
        assert {"verdicts", "transfer"} < set(before) == set(run.tables())
        pd.testing.assert_frame_equal(run.table("verdicts"), before["verdicts"])
