"""`ask --across`, on activations in which it is known which languages share a direction."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
from scipy.special import log_expit

import subspan
from experiments.ask.method.choices import Choices
from experiments.ask.method.targets import Place
from experiments.ask.method.transfer import transfer_probes, transfer_swaps
from experiments.method.pairs import OTHERS, PairedExamples
from experiments.run_folder.files import where
from stats.edits import Site, change_of, edits_of
from stats.inputs import Scores
from tests.manual import DOCS

ROWS = np.arange(360)
LABELS, LANGUAGE, GROUPS = ROWS % 2, ROWS // 2 % 3, ROWS // 6
VALUES = {name: code == LANGUAGE for code, name in enumerate(["en", "fr", "zh"])}
AXIS = np.array([0, 0, 1])[
    LANGUAGE
]  # en and fr hold the label along one axis, and zh along another


def world(seed, strength=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2, 360, 24)) + 20 * rng.normal(size=(2, 3, 24))[:, LANGUAGE]
    x[1, ROWS, AXIS] += strength * (2 * LABELS - 1)
    design = PairedExamples(LABELS, GROUPS, GROUPS % 3, ROWS ^ 1, ROWS, seed=seed)
    return {Site(0): x[0], Site(1): x[1]}, design


def probes(x, design):
    noise = world(design.seed + 100, strength=0)[0]
    table = transfer_probes(x, noise, lambda both: both.labels[both.rows(2)] == 0, design, VALUES)
    return where(table, measure="probe", chosen=True).set_index(["fitted_on", "tested_on"])


def test_only_a_shared_direction_transfers_however_far_apart_the_languages_lie():
    cells = probes(*world(0))
    shared = [("en", "fr"), ("fr", "en"), ("zh", "zh"), (OTHERS, "en")]
    assert cells.loc[shared, "passed"].all() and (cells.loc[shared, "layer"] == 1).all()
    assert cells.loc[shared, "value"].min() > 0.9
    assert cells.loc[[("en", "zh"), ("zh", "fr"), (OTHERS, "zh")], "value"].max() < 0.7


def test_noise_seldom_transfers():
    passed = np.concatenate([probes(*world(seed, strength=0))["passed"] for seed in range(5)])
    assert len(passed) == 60 and passed.mean() <= 0.1


def test_the_fitted_value_chooses_the_layer_so_that_a_reversal_shows():
    x, design = world(0)
    x[Site(1)][VALUES["fr"], 0] *= -1
    cell = probes(x, design).loc["en", "fr"]
    assert cell["layer"] == 1 and cell["value"] < 0.1 and cell["p_reversed"] < 0.001


def test_a_shift_works_where_the_direction_is_the_one_that_is_read():
    x, design = world(1)
    centred = {name: x[Site(1)][rows].mean(axis=0) for name, rows in VALUES.items()}
    centred = x[Site(1)] - np.stack(list(centred.values()))[LANGUAGE]

    def run(inputs, edits):
        rows, found = np.ravel(inputs.ids), []
        for each in map(edits_of, edits):
            change = sum(change_of(edit, x[edit.site][rows]) * edit.site.layer for edit in each)
            read = (centred[rows] + change)[np.arange(len(rows)), AXIS[rows]]
            margins = read * (2 * np.ravel(inputs.answers) - 1)
            found.append(margins if inputs.foils else log_expit(margins))
        return Scores(np.stack(found) > 0, np.stack(found), None)

    choices = Choices(
        ROWS[:, None].tolist(), *(at[:, None].tolist() for at in (LABELS, 1 - LABELS)), 0 * ROWS
    )
    place = Place(SimpleNamespace(run=run, depth=3), choices, x, lambda design: [])
    with patch("experiments.ask.method.use.origin_checks", return_value=None):
        table = transfer_swaps(place, list(x), design, VALUES, ["fr", "zh"]).tables["transfer"]
    cells = where(table, measure="shift", chosen=True).set_index(["fitted_on", "tested_on"])
    assert cells.loc[("en", "fr"), "value"] == pytest.approx(1, abs=0.15)
    assert cells.loc[("en", "fr"), "passed"] and not cells.loc[("en", "zh"), "passed"]


LANGUAGES = pd.read_csv(DOCS / "examples" / "languages.csv")


def test_the_matrix_joins_the_run_and_its_report(model_folders, tmp_path):
    table = LANGUAGES[["text", "label", "language", "group"]].replace(
        {"French": "=fr", "Spanish": "NA"}
    )
    options = {"at": "last", "layers": 1, "across": "language", "out": tmp_path}
    result = subspan.ask(table, model_folders[0], **options)
    cells = where(result.tables["transfer"], measure="probe")
    assert cells["fitted_on"].unique().tolist() == ["English", "=fr", "NA", OTHERS]
    assert len(cells) == 12 and "of 6 cases" in result.answer[-1]
    assert (tmp_path / "figures/transfer_language_block_last.png").is_file()


@pytest.mark.parametrize(
    ("changes", "across", "message"),
    [
        ({}, "tongue", "Unknown column 'tongue'"),
        ({}, "group", "2 to 12 values, and group has 25"),
        ({}, "label", "fewer than two labels"),
        ({"group": LANGUAGES["language"]}, "language", "'English' have fewer than two labels"),
    ],
)
def test_a_column_that_cannot_be_crossed_is_refused(changes, across, message):
    with pytest.raises(subspan.InputError, match=message):
        subspan.ask(LANGUAGES.assign(**changes), "never/loaded", across=across)
