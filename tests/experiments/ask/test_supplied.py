"""`ask --direction`, on a planted model and against plain hooks."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file, save_file
from sklearn.metrics import balanced_accuracy_score
from torch import nn

import subspan
from experiments.run_folder.files import where
from stats.errors import InputError
from tests.command_line import subspan as run_command
from tests.command_line import succeed
from tests.manual import DOCS
from tests.tiny_models import downloaded

pytestmark = pytest.mark.usefixtures("without_figures")

USED, WIDTH, NOUNS = "decodable and used", 48, 240
# The last block reads the vote and the dormant coordinate, in which no word differs. Nothing reads
# the echo of the vote, nor the colour.
VOTE, ECHO, COLOUR, DORMANT, OUTPUT = AXES = np.eye(WIDTH, dtype=np.float32)[:5]
WORDS = ["yes", "no", "so", "not", "far", "?", *(f"w{number}" for number in range(NOUNS))]
OLD, NEW = np.arange(NOUNS).reshape(2, -1)


class Offset(nn.Module):
    """After "far", the echo lies far from where it otherwise does."""

    def forward(self, x):
        return x + 5 * x[:, :1, 6:7] * torch.tensor(ECHO)


class Answering(nn.Module):
    """After "not", it answers the other way."""

    def forward(self, x):
        said = (x @ torch.tensor(VOTE + 2 * DORMANT)).cumsum(dim=1) * (1 - 2 * x[:, :1, 5])
        return x + said.tanh()[..., None] * torch.tensor(OUTPUT)


class Planted(nn.Module):
    def __init__(self):
        super().__init__()
        nouns, table = np.arange(NOUNS)[:, None], np.zeros((len(WORDS), WIDTH))
        table[6:] = np.random.default_rng(0).normal(size=(NOUNS, WIDTH)) / 10
        table[:, [3, 4, 5, 6]] = 0
        table[6:] += (1 - 2 * (nouns % 2)) * (VOTE + ECHO) + (1 - 2 * (nouns // 2 % 2)) * COLOUR
        table[WORDS.index("not"), 5] = table[WORDS.index("far"), 6] = 1
        self.table = nn.Parameter(torch.tensor(table, dtype=torch.float32))
        self.blocks = nn.ModuleList([Offset(), Offset(), Answering()])

    def forward(self, ids):
        x = self.table[ids]
        for block in self.blocks:
            x = block(x)
        return x[..., 4:5] * torch.tensor([2.0, -2.0] + [0] * (len(WORDS) - 2))


NET = Planted()


def votes(nouns, start="so", labels=("for", "against")):
    words, says_no = pd.Series(nouns).map("w{}".format), (nouns + (start == "not")) % 2
    columns = {"text": f"{start} " + words + " ?", "label": np.take(labels, nouns % 2)}
    answers = {"answer": np.take(WORDS, says_no), "foil": np.take(WORDS, 1 - says_no)}
    return pd.DataFrame(columns | answers | {"noun": words})


def ask(table, folder, **options):
    model, options = subspan.wrap(NET, blocks=NET.blocks), {"at": "noun"} | options
    return subspan.ask(table, model, WORDS, out=folder, preset="smoke", **options)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    return ask(votes(OLD), tmp_path_factory.mktemp("fitted"), layers=[1])


def test_the_labels_own_subspace_supplied_gets_its_figures_and_its_verdict(fitted, tmp_path):
    basis = fitted.subspace(at="noun", layer=1).basis
    found = ask(votes(OLD), tmp_path, direction=torch.tensor(-3 * basis), layers=[1])
    values = found.sites.set_index("measure")[["value", "low", "high"]]
    theirs = values.loc[["supplied", "supplied_swap", "supplied_erased"]]
    assert theirs.to_numpy() == pytest.approx(values.loc[["shift", "subspace", "erased"]], abs=1e-5)
    assert found.tables["supplied"]["cosine"].item() == pytest.approx(1)
    assert found.verdicts["verdict"].tolist() == [USED]
    assert found.tables["own_verdicts"].equals(fitted.verdicts)
    assert "in the direction, and uses it" in found.answer[0]
    assert "Side by side at noun" in found.report.read_text()
    opening = f"import subspan, sys; print(subspan.load({str(tmp_path)!r}).answer[0]); "
    opening += "assert not {'torch', 'jax'} & set(sys.modules)"
    assert found.answer[0] in subprocess.check_output([sys.executable, "-c", opening], text=True)


@pytest.mark.parametrize(
    ("direction", "verdict", "note"),
    [
        (VOTE, USED, ""),
        (ECHO, "decodable", "below 0.1"),
        (COLOUR + 10 * np.eye(WIDTH)[9], ("not decodable", "inconclusive"), ""),
        (np.eye(WIDTH), "decodable", "beat random subspaces of its rank"),
    ],
    ids=["the vote", "its echo", "noise", "all of the space"],
)
def test_only_what_the_model_reads_is_used(direction, verdict, note, tmp_path):
    found = ask(votes(OLD), tmp_path, direction={0: direction, 1: direction}).verdicts.iloc[0]
    assert found["verdict"] in np.atleast_1d(verdict) and note in found["note"]
    assert found["origin"] != "read-out"


def test_a_direction_that_only_follows_the_texts_main_variation_is_not_used(tmp_path):
    found = ask(votes(OLD), tmp_path, direction={1: VOTE + ECHO + 2 * COLOUR})
    assert where(found.sites, measure="supplied")["value"].item() > 0.15
    checks = where(found.tables["supplied_checks"], rival="noise")
    assert found.verdicts["verdict"].item() == "decodable" and not checks["passed"].any()
    assert len(checks)


def test_the_finding_says_if_a_random_subspace_reads_the_label_as_well(tmp_path):
    wide = np.random.default_rng(1).normal(size=(24, WIDTH))
    found = ask(votes(OLD).filter(["text", "label", "noun"]), tmp_path, direction={1: wide})
    assert "more than in a random one" in found.answer[0]


def test_a_direction_that_writes_where_the_model_does_not_is_not_used(tmp_path):
    """This model copies the echo to the last token, where it would read the dormant axis."""
    table, net = votes(OLD), Planted()
    net.blocks[0].register_forward_hook(
        lambda _, inputs, x: x + (x.cumsum(1) - x)[..., 1:2] * torch.tensor(COLOUR)
    )
    model, options = subspan.wrap(net, blocks=net.blocks), {"layers": [1], "preset": "smoke"}
    found = subspan.ask(table, model, WORDS, direction=COLOUR + DORMANT, out=tmp_path, **options)
    effects = found.sites.set_index("measure")["value"]
    assert effects["supplied"] > 0.5 and abs(effects["shift"]) < 0.01
    assert found.verdicts["verdict"].item() == "decodable"
    assert "the label's own shift" in found.verdicts["note"].item()


def test_a_correlates_direction_is_confounded_although_its_share_of_the_label_works(tmp_path):
    nouns = np.arange(NOUNS)
    nouns = nouns[(nouns % 2 == nouns // 2 % 2) | (nouns < 60)]
    table = votes(nouns).assign(colour=np.take(["red", "blue"], nouns // 2 % 2))
    verdicts = [
        ask(table, tmp_path, direction=direction, layers=[1]).verdicts.iloc[0]
        for direction in (VOTE + ECHO + 0.5 * COLOUR, VOTE + ECHO + 2.1 * COLOUR)
    ]
    assert [row["verdict"] for row in verdicts] == [USED, "confounded"]
    assert "colour" in verdicts[1]["note"]


def test_a_direction_that_was_fitted_on_the_test_rows_reads_no_noise(tmp_path):
    coins = np.random.default_rng(0).integers(2, size=60)
    x = NET.table.detach().numpy()[6:66]
    cheat = np.linalg.lstsq(x - x.mean(axis=0), 2.0 * coins - 1, rcond=1e-4)[0]
    table = votes(OLD[:60])[["text", "noun"]].assign(label=np.take(["heads", "tails"], coins))
    found = ask(table, tmp_path, direction=cheat, layers=[0])
    assert where(found.sites, measure="supplied_probe")["value"].item() > 0.9
    assert found.verdicts[["verdict", "cause"]].values.tolist() == [
        ["inconclusive", "only_supplied"]
    ]


def test_the_unembedding_is_named_as_the_read_out_whatever_the_verdict(tmp_path):
    for layer, verdict in ((2, "read-out only"), (1, "not decodable")):
        found = ask(votes(OLD), tmp_path, direction=OUTPUT, layers=[layer], at="last")
        assert found.verdicts[["verdict", "origin"]].values.tolist() == [[verdict, "read-out"]]
        assert "It is the read-out" in found.answer[1]


def by_plain_hooks(examples, subspace):
    """The frozen threshold's balanced accuracy, and the frozen shift's effect, on the test rows."""
    test, means = where(examples, split="test"), subspace.means
    ids = torch.tensor([[WORDS.index(word) for word in text.split()] for text in test["text"]])
    sources = examples.set_index("row")["label"][test["source_row"]]
    shifts = np.stack(
        [means[to] - means[own] for own, to in zip(test["label"], sources, strict=True)]
    )
    seen = []

    def margins(shift):
        def hook(module, inputs, x):
            seen.append(x[:, 1].numpy())
            return x + torch.tensor([0, 1, 0])[:, None] * torch.tensor(shift)[:, None]

        with torch.no_grad(), NET.blocks[subspace.site.layer].register_forward_hook(hook):
            logits = NET(ids)[:, -1].numpy()
        return (logits[:, 0] - logits[:, 1]) * np.where(test["answer"] == "yes", 1, -1)

    clean, shifted = margins(0 * shifts), margins(shifts)
    is_for = (seen[0] - (means["for"] + means["against"]) / 2) @ (
        means["for"] - means["against"]
    ) > 0
    accuracy = balanced_accuracy_score(test["label"] == "for", is_for)
    return accuracy, (clean - shifted).mean() / (2 * clean.mean())


@pytest.mark.parametrize(
    ("table", "verdict", "note"),
    [
        (votes(NEW), USED, ""),
        (votes(NEW, labels=("against", "for")), "reversed", "takes each label for another"),
        (votes(NEW, "not"), USED, ""),
        (votes(NEW, "far"), "inconclusive", "frozen threshold"),
    ],
    ids=["new words", "labels exchanged", "negated", "beyond the threshold"],
)
def test_a_frozen_direction_gives_the_figures_of_plain_hooks(
    table, verdict, note, fitted, tmp_path
):
    found = ask(table, tmp_path, direction=fitted.path, at=None)
    values = found.sites.set_index("measure")["value"][["supplied_probe", "supplied"]]
    wanted = by_plain_hooks(found.tables["examples"], fitted.subspace(at="noun", layer=1))
    assert values.tolist() == pytest.approx(wanted, abs=1e-4)
    assert found.verdicts[["position", "layer", "verdict"]].values.tolist() == [
        ["noun", 1, verdict]
    ]
    assert note in found.verdicts["note"].item()


def test_a_frozen_shift_that_moves_the_answer_backward_is_reversed(fitted, tmp_path):
    subspace = fitted.subspace(at="noun", layer=1)
    backward = {
        label: mean * (1 - 2 * VOTE) * (1 + 2 * ECHO) for label, mean in subspace.means.items()
    }
    gap = backward["for"] - backward["against"]
    frozen = type(subspace)(subspace.site, gap[None] / np.linalg.norm(gap), backward)
    found = ask(votes(NEW), tmp_path, direction=frozen)
    assert where(found.sites, measure="supplied_probe")["value"].item() == 1
    assert found.verdicts["verdict"].item() == "reversed"
    assert found.verdicts["note"].item().startswith("a shift moves the answer the other way")


def test_a_frozen_direction_is_not_tested_on_texts_that_it_has_seen(fitted, tmp_path, capsys):
    found = ask(votes(OLD), tmp_path, direction=fitted.path, seed=1)
    earlier, now = (where(at.tables["examples"], split="test")["text"] for at in (fitted, found))
    assert set(found.tables["supplied_checks"]["test_groups"]) == {now.isin(earlier).sum()}
    assert f"leaves out {(~now.isin(earlier)).sum()} groups" in capsys.readouterr().err


def test_a_position_that_the_run_lacks_gets_its_best_direction(fitted, tmp_path, capsys):
    table = votes(NEW).rename(columns={"noun": "word_here"})
    found = ask(table, tmp_path, direction=fitted.path, at="word_here")
    assert found.verdicts["verdict"].item() == USED
    assert "so that of noun is tested there" in capsys.readouterr().err


def test_the_fit_split_picks_an_autoencoders_features_and_steer_and_erase_take_them(tmp_path):
    decoder = np.random.default_rng(0).normal(size=(40, WIDTH)).astype(np.float32) / 30
    decoder[[12, 30]] = VOTE, -VOTE
    weights = {"W_dec": decoder, "W_enc": decoder.T.copy(), "b_enc": 0 * decoder[:, 0]}
    save_file(weights | {"b_dec": 0 * VOTE}, tmp_path / "sae_weights.safetensors")
    (tmp_path / "cfg.json").write_text(json.dumps({"hook_name": "blocks.2.hook_resid_pre"}))
    picked = ask(votes(OLD), tmp_path / "run", direction=tmp_path)
    assert set(picked.tables["supplied"]["features"].item().split(",")[:2]) == {"12", "30"}
    assert picked.verdicts[["layer", "verdict"]].values.tolist() == [[1, USED]]

    named = ask(votes(OLD), tmp_path / "run", direction=tmp_path, features=[12])
    subspace, model = named.subspace(at="noun", layer=1), subspan.wrap(NET, blocks=NET.blocks)
    assert subspace.direction("for") == pytest.approx(2 * VOTE, abs=0.1)
    ids = torch.tensor([[2, 6, 5]])
    with subspace.erase(model):
        assert abs(NET(ids)[0, -1, 0]) < 0.2
    with subspace.steer(model, "against"):
        assert NET(ids)[0, -1, 0] < -1.9


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"direction": np.ones(7), "layers": [1]}, "has the width 7, and the model has 48"),
        ({"direction": {1: VOTE}, "parts": "head"}, "not of 'head'"),
        ({"direction": {1: VOTE}, "across": "noun"}, "Leave out --program and --across"),
        ({"features": "1"}, "--features goes with"),
    ],
)
def test_a_mistake_is_refused_before_a_folder_is_made(options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        ask(votes(OLD), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_run_is_refused_as_its_own_folder_and_for_a_label_that_it_lacks(fitted, tmp_path):
    with pytest.raises(InputError, match="holds the direction"):
        ask(votes(NEW), fitted.path, direction=fitted.path)
    with pytest.raises(InputError, match="and not 'maybe'"):
        ask(votes(NEW, labels=("For", "maybe")), tmp_path, direction=fitted.path)


def test_steer_pushes_along_the_supplied_direction_and_exports_it(model_folders, tmp_path):
    table, run = pd.read_csv(DOCS / "examples" / "sentiment.csv")[:60], tmp_path / "run"
    width = json.loads((model_folders[1] / "config.json").read_text())["hidden_size"]
    axis = np.eye(width)[3]
    subspan.ask(table, model_folders[1], direction=axis, layers=[0, 1], out=run)
    steer = ["steer", run, "--toward=positive", "--max-new-tokens=1", "--strength=1"]
    succeed(*steer, "--layer=0", "--export", tmp_path / "v.safetensors")
    vector = load_file(tmp_path / "v.safetensors")["direction.0"]
    assert np.flatnonzero(np.abs(vector) > 1e-9).tolist() == [3]
    refused = run_command(*steer, "--layer=0", "--export", tmp_path / "v.gguf")
    assert refused.status == 2 and "cannot express the block of layer 0" in refused.err
    assert "at layer 1" in succeed(*steer, "--export", tmp_path / "v.gguf").out
    assert "judges a supplied direction" in run_command("compare", run, run.with_name("x")).err


@pytest.mark.pretrained
def test_calibrate_finds_each_true_direction_in_a_real_model_and_affirms_no_impostor(tmp_path):
    downloaded("EleutherAI/pythia-14m")
    succeed("calibrate", "--only=directions", "--seeds=1", "--out", tmp_path)
    trials = subspan.load(tmp_path).tables["trials"]
    assert len(where(trials, truth="no")) > 10 and not where(trials, truth="no")["positive"].any()
    assert where(trials, truth="yes")["positive"].tolist() == [True] * 5
