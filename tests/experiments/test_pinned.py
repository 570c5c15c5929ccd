"""Stage keys decide what a user's folder reuses, and tables are what other programs read."""

import json

import pytest

from tests import pinned

# Rounding decides where a probe's fit stops, so another processor can turn a few close calls.
TOLERANCES = {"rasp": 0.02, "pretrained": 0.02, "fars": 1e-4, "ask": 0.002, "compare": 0.002}
CLOSE_CALLS = {
    (table, column)
    for table in ("probes", "refit")
    for column in ("chosen", "converged", "grid_edge")
}
CLOSE_CALLS.add(("value_checks", "p"))  # on so few groups, one row of a probe moves it far
# These hold rank correlations on a few rows, which differ by up to 0.0012 between processors.
RANKED_TABLES = dict.fromkeys(
    ("analysis_evidence", "checks", "held_out", "hidden_forms", "leave_out", "spelling"), 0.003
)


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize("name", pinned.RUNS)
def test_the_keys_and_tables_of_a_small_run_stay_as_they_are(name, tmp_path):
    expected = json.loads(pinned.FIXTURE.read_text())[name]
    found = pinned.summarise(pinned.run(name, tmp_path))
    assert found["keys"] == expected["keys"]
    assert found["shapes"].items() >= expected["shapes"].items()  # a new table breaks nothing
    for table, columns in expected["columns"].items():
        tolerance = max(TOLERANCES[name], RANKED_TABLES.get(table, 0))
        for column, summary in columns.items():
            if not isinstance(summary, str):
                summary = pytest.approx(summary, rel=tolerance, abs=tolerance)
            if (table, column) not in CLOSE_CALLS:
                assert found["columns"][table][column] == summary, f"{table}.csv, {column}"
