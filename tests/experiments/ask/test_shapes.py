"""Numbers and circles through `ask`, `steer` and `compare`, on models whose shape is planted."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import subspan
from experiments.run_folder.files import where
from experiments.tools.calibrate.tables import MODEL
from stats.errors import InputError
from tests.command_line import subspan as run_command
from tests.command_line import succeed
from tests.manual import DOCS
from tests.tiny_models import downloaded

pytestmark = pytest.mark.usefixtures("without_figures")

USED, COUNT, GROUPS = "decodable and used", 12, 20
VALUES = np.arange(COUNT)
WORDS = [*(f"v{at}" for at in VALUES), *(f"g{at}" for at in range(GROUPS)), "?"]
WORDS += [f"u{at}" for at in VALUES]  # other words for the same values
ANGLES = 2 * np.pi * VALUES / COUNT
LINE, RING = np.c_[VALUES / 3, 0 * VALUES], 2 * np.c_[np.cos(ANGLES), np.sin(ANGLES)]
MONTHS = pd.read_csv(DOCS / "examples" / "months.csv")
ORDER = ",".join(MONTHS["label"].unique())


class Fetching(nn.Module):
    def forward(self, x):
        return torch.cat([x[:, :2], x[:, 2:] + x[:, 1:2]], dim=1)


class Nearest(nn.Module):
    """It answers with the value whose point is nearest. Each word also has a code of its own, which
    is all that counts if it only `looks_up`."""

    def __init__(self, points, looks_up=False):
        super().__init__()
        torch.manual_seed(0)
        table = torch.randn(len(WORDS), 2 + COUNT) / 50
        table[:COUNT] = torch.tensor(np.c_[points, np.eye(COUNT) / 4])
        table[-COUNT:] = table[:COUNT]
        turn = torch.linalg.qr(torch.randn(2 + COUNT, 2 + COUNT))[0]
        self.table, self.turn = nn.Parameter(table @ turn), nn.Parameter(turn)
        self.read, self.gain = (slice(2, None), 40) if looks_up else (slice(2), 1)
        self.blocks = nn.ModuleList([nn.Identity(), Fetching(), nn.Identity()])

    def forward(self, ids):
        x = self.table[ids]
        for block in self.blocks:
            x = block(x)
        points, x = ((at @ self.turn.T)[..., self.read] for at in (self.table, x))
        return self.gain * (x @ points.T - (points**2).sum(dim=1) / 2)


def table_of(labels=VALUES):
    rows = [
        {"text": f"g{group} v{at} ?", "label": labels[at], "word": f"v{at}", "group": group}
        for group in range(GROUPS)
        for at in VALUES
    ]
    return pd.DataFrame(rows).assign(answer=lambda table: table["word"])


def ask(net, table, folder, **options):
    model = subspan.wrap(net, blocks=net.blocks)
    return subspan.ask(table, model, WORDS, at="word", out=folder, **options)


@pytest.fixture(scope="module")
def line(tmp_path_factory):
    return ask(Nearest(LINE), table_of(10 * VALUES), tmp_path_factory.mktemp("n"), kind="number")


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    return ask(Nearest(RING), table_of(), tmp_path_factory.mktemp("c"), period=COUNT)


@pytest.mark.parametrize(
    ("name", "ranks", "step"), [("line", [1, 2, 4, 8], 10), ("ring", [2, 4, 8], 1)]
)
def test_a_planted_shape_is_read_and_used_and_the_answer_follows_a_dose(name, ranks, step, request):
    result = request.getfixturevalue(name)
    assert result.verdicts["verdict"].tolist() == [USED]
    assert where(result.sites, measure="probe")["value"].min() > 0.99
    first = where(result.tables["ranks"], layer=0)
    assert first["rank"].tolist() == ranks
    np.testing.assert_allclose(first["value"], 1, atol=0.03)
    doses = result.tables["dose_curve"]
    assert doses["added"].tolist() == list(range(-4 * step, 5 * step, step))
    np.testing.assert_allclose(doses["value"], doses["added"], atol=step / 10)
    assert "%" not in result.answer[1] and "shuffled order" in result.answer[2]


def test_a_rank_is_a_swap_of_the_regressions_span_by_plain_hooks(ring):
    net, examples = Nearest(RING), ring.tables["examples"].set_index("row")
    ids = torch.tensor([[WORDS.index(at) for at in text.split()] for text in examples["text"]])
    labels, x = examples["label_code"].to_numpy(), net.table[ids[:, 1]].detach().numpy()
    is_fit, rows = examples["split"] == "fit", np.flatnonzero(examples["split"] == "test")
    slopes = np.linalg.lstsq(np.c_[RING, np.ones(COUNT)][labels[is_fit]], x[is_fit])[0]
    plane, sources = np.linalg.qr(slopes[:2].T)[0], examples["source_row"].to_numpy(int)[rows]
    change = torch.zeros(len(rows), 3, x.shape[1])
    change[:, 1] = torch.tensor((x[sources] - x[rows]) @ plane @ plane.T)

    def margin():
        logits, each = net(ids[rows])[:, -1], np.arange(len(rows))
        return (logits[each, labels[rows]] - logits[each, labels[sources]]).mean().item()

    clean = margin()
    with net.blocks[0].register_forward_hook(lambda _, __, output: output + change):
        expected = (clean - margin()) / (2 * clean)
    found = where(ring.tables["ranks"], layer=0, rank=2)["value"].item()
    assert found == pytest.approx(expected, abs=1e-4)


def test_the_picture_shows_a_ring_in_its_order(ring):
    means = ring.tables["shape"].groupby("label_code")[["x", "y"]].mean()
    points = (means - means.mean()) @ [1, 1j]
    steps = np.abs(np.angle(points / np.roll(points, 1)))
    np.testing.assert_allclose(steps, 2 * np.pi / COUNT, atol=0.02)


def test_a_jumbled_ring_and_a_line_are_no_circles(tmp_path):
    jumbled = table_of(np.random.default_rng(0).permutation(COUNT))
    found = ask(Nearest(RING), jumbled, tmp_path / "a", period=COUNT)
    assert found.verdicts["cause"].item() in ("at_chance", "any_order")
    found = ask(Nearest(LINE), table_of(), tmp_path / "b", period=COUNT)
    assert found.verdicts["cause"].item() == "other_shape"
    assert "that shape is not shown" in found.answer[0]


def test_a_model_that_only_looks_the_values_up_does_not_use_their_order(tmp_path):
    found = ask(Nearest(RING / 8, looks_up=True), table_of(), tmp_path, period=COUNT)
    verdict = found.verdicts.iloc[0]
    assert verdict["verdict"] == "decodable" and verdict["effect"] > 0.1
    assert "not shown to beat a shuffled order" in verdict["note"]


def test_a_number_that_goes_with_the_answer_is_not_used(tmp_path):
    table = table_of()
    table["label"] += 2 * np.random.default_rng(0).normal(size=len(table))
    found = ask(Nearest(LINE), table.drop(columns="group"), tmp_path)
    assert found.tables["examples"]["kind"].iloc[0] == "number"
    assert found.verdicts["verdict"].item() != USED and found.verdicts["effect"].item() > 0.1


def test_a_number_transfers_and_is_reversed_where_it_runs_backward(tmp_path):
    table = table_of().assign(way=lambda rows: np.take(["up", "also", "down"], rows["group"] % 3))
    down = table[table["way"] == "down"]
    table.loc[down.index, ["text", "word"]] = down[["text", "word"]].replace("v", "u", regex=True)
    table.loc[down.index, "label"] = 11 - down["label"]
    table = table.drop(columns="group")
    found = ask(Nearest(LINE), table, tmp_path, kind="number", across="way", layers=[0])
    cells = where(found.tables["transfer"], fitted_on="up", measure="probe").set_index("tested_on")
    assert cells["verdict"].to_dict() == {
        "up": "decodable",
        "also": "decodable",
        "down": "reversed",
    }
    shifts = where(found.tables["transfer"], fitted_on="up", measure="shift").set_index("tested_on")
    assert shifts["value"]["also"] > 0.8 > -0.8 > shifts["value"]["down"]


def test_a_subspace_points_toward_any_value_in_its_range(line, ring):
    subspace = subspan.load(line.path).subspace(at="word", layer=0)
    moved = (subspace.direction(85) - subspace.direction("20")) @ Nearest(
        LINE
    ).turn.T.detach().numpy()
    assert moved[0] == pytest.approx(6.5 / 3, abs=1e-4)
    for toward, message in (("500", "outside the values"), ("many", "no value of this number")):
        with pytest.raises(InputError, match=message):
            subspace.direction(toward)
    around = ring.subspace(at="word", layer=0)
    np.testing.assert_allclose(around.direction(11.5), around.direction(-0.5))
    np.testing.assert_allclose(
        2 * around.direction(11.5), around.direction(11) + around.direction(0)
    )


def test_steer_and_compare_take_a_circle(model_folders, tmp_path):
    runs = {name: tmp_path / name for name in ("first", "second", "plain")}
    for name, folder in runs.items():
        kind = {} if name == "plain" else {"kind": "circle", "order": ORDER}
        subspan.ask(MONTHS, model_folders[1], at="month", out=folder, preset="smoke", **kind)
    succeed("steer", runs["first"], "--toward=march", "--max-new-tokens=2", "--strength=1")
    assert where(subspan.load(runs["first"]).tables["dose"], strength=1)["value"].ne(0).all()
    assert "one of January" in run_command("steer", runs["first"], "--toward=Smarch").err
    succeed("compare", runs["first"], runs["second"], "--out", tmp_path / "both")
    probes = where(subspan.load(tmp_path / "both").tables["comparison"], measure="probe")
    assert len(probes) and probes["floor"].eq(0).all()
    np.testing.assert_allclose(probes["value"], probes["ceiling"], atol=1e-6)
    assert "different kinds of variable" in run_command("compare", runs["first"], runs["plain"]).err
    assert len(subspan.load(runs["plain"]).tables["shape"]) == 8 * 12


def test_pairs_that_lie_far_apart_do_not_make_a_lookup_a_number(tmp_path):
    table = table_of().assign(pair=lambda rows: 6 * rows["group"] + rows["label"] % 6)
    found = ask(Nearest(LINE / 3, looks_up=True), table, tmp_path, kind="number").verdicts
    assert found["verdict"].item() == "decodable" and found["effect"].item() > 0.1


def test_a_coarser_column_is_ruled_out_unless_it_is_all_that_counts(tmp_path):
    table = table_of().assign(half=lambda rows: np.where(rows["label"] < 6, "low", "high"))
    found = ask(Nearest(LINE), table, tmp_path / "a", kind="number")
    assert found.verdicts["verdict"].item() == USED
    assert "half" in set(found.tables["site_checks"]["column"])
    found = ask(Nearest(LINE[VALUES // 6 * 11]), table, tmp_path / "b", kind="number")
    assert "which side of one threshold" in found.verdicts["note"].item()


def test_values_that_grow_tenfold_are_not_denied(tmp_path):
    found = ask(Nearest(LINE), table_of(10**VALUES), tmp_path, kind="number").verdicts
    assert found["verdict"].item() == "inconclusive" and "logarithms" in found["note"].item()


@pytest.mark.pretrained
def test_calibrate_finds_each_shape_in_a_real_model_and_affirms_no_impostor(tmp_path):
    downloaded(MODEL)
    succeed("calibrate", "--only=shapes", "--seeds=1", "--out", tmp_path)
    trials = subspan.load(tmp_path).tables["trials"]
    assert len(where(trials, truth="no")) > 10 and not where(trials, truth="no")["positive"].any()
    assert where(trials, truth="yes")["positive"].tolist() == [True] * 8


@pytest.mark.pretrained
@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("months", {"kind": "circle", "order": ORDER, "at": "month"}),
        ("greater_than", {"kind": "number", "at": "year"}),
    ],
)
def test_the_manuals_examples_are_read_in_gpt2(file, options, tmp_path):
    table = pd.read_csv(DOCS / "examples" / f"{file}.csv").filter(regex="^(?!answer)")
    found = subspan.ask(
        table, *downloaded("openai-community/gpt2"), layers=[0], out=tmp_path, **options
    )
    assert found.verdicts["verdict"].item() == "decodable"
    assert where(found.sites, measure="probe")["value"].item() > 0.95
