import json

import pandas as pd
import pytest

from tests.command_line import intervening_on_any_model, subspan, succeed


@pytest.mark.usefixtures("without_figures")
def test_a_model_that_cannot_do_the_task_is_probed_but_not_erased(model_folders, tmp_path):
    options = [
        "copy",
        "--model",
        model_folders[1],
        "--preset=smoke",
        "--layers=1",
        "--out",
        tmp_path,
    ]
    options += ["--set=train_length=10", "--set=test_length=12", "--set=vocab_size=14", "--shots=2"]
    stopped = succeed("rasp-erase", *options, "--stop-if-unable")
    assert "cannot do copy" in stopped.err and "Running probe" not in stopped.err
    assert "Can the model do the task?" in stopped.out
    result = succeed("rasp-erase", *options, "--json")
    assert result.err.index("nothing is erased or swapped") < result.err.index("Running probe")
    assert not (tmp_path / "tables/erasure.csv").exists()
    with intervening_on_any_model():
        succeed("rasp-erase", *options)
        sizes = ["--set=interchange_pairs=16", "--set=interchange_steps=2"]
        succeed("rasp-interchange", *options, *sizes)
    (ability,) = json.loads(result.out)["tables"]["Can the model do the task?"]
    assert ability["can do it"] == "no, so no verdict on use"
    probes, erasure = (
        pd.read_csv(tmp_path / f"tables/{name}.csv") for name in ("probes", "erasure")
    )
    assert set(probes["layer"]) == {-1, 1}
    assert {"trained", "untrained", "shuffled", "majority"} < set(probes["condition"])
    assert {"probe", "leace", "random", "variance_matched"} < set(erasure["method"])
    draws = erasure.query("method == 'random'").groupby("whole")["draw"].nunique()
    assert draws.to_dict() == {False: 3, True: 10}
    assert "no verdict on use" in (tmp_path / "report.html").read_text(encoding="utf-8")
    swaps = pd.read_csv(tmp_path / "tables/interchange.csv")
    assert set(swaps["rank"][swaps["condition"] == "learned"]) == {1, 4, 16}
    assert {"untrained", "probe", "whole", "random", "wrong_source"} < set(swaps["condition"])
    assert pd.read_csv(tmp_path / "tables/verdicts.csv")["interchange"].item() == "only the output"
    assert "Running" not in succeed("rasp-probe", *options).err
    assert "Moved the earlier prompt" in succeed("rasp-probe", *options, "--shots=1").err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--layers 1", "goes with --model"),
        ("--model MODEL --layers 3", "from 0 to 2"),
        ("--model MODEL --set depth=3", "probe_tokens"),
        ("--model MODEL --distributed", "one host"),
        ("--model ./nowhere", "nowhere"),
    ],
)
def test_a_mistake_writes_nothing(options, cause, model_folders, tmp_path):
    words = [model_folders[0] if word == "MODEL" else word for word in options.split()]
    result = subspan("rasp-probe", "copy", *words, "--out", tmp_path / "run")
    assert (result.status, cause in result.err) == (2, True)
    assert not (tmp_path / "run").exists()
