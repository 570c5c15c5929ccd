"""`ask` from end to end: against plain hooks, on planted truths, and as its users meet it."""

import copy
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

import subspan
from experiments.ask.method import learned, shifts, swaps
from experiments.ask.method.probes import probe_sites
from experiments.method.pairs import PairedExamples
from experiments.run_folder.files import where
from llm_bridge.loading.models import find_blocks
from stats import random_basis
from stats.edits import Site
from tests import digits
from tests.command_line import subspan as run_command
from tests.command_line import succeed
from tests.manual import DOCS
from tests.tiny_models import tiny_model

AGREEMENT = pd.read_csv(DOCS / "examples" / "agreement.csv")
TEMPLATE = "Q: {{ messages[0].content }}{{ '\\nA:' if add_generation_prompt }}"
LAYER = 1


class ByHand:
    """One text at a time, with one hook on one block."""

    def __init__(self, model, tokenizer):
        self.model, self.tokenizer = model, tokenizer

    def tokens(self, text):
        return self.tokenizer(text)["input_ids"]

    def subject(self, row):
        return len(self.tokens(f"Q: The {row.subject}")) - 1

    @torch.no_grad()
    def run(self, row, written="", change=lambda x: x):
        """The log-probability of what is written, and the subject's activation."""
        prompt, seen = self.tokens(f"Q: {row.text}\nA:"), []
        ids = self.tokens(f"Q: {row.text}\nA: {written}".rstrip())

        def hook(block, inputs, output):
            seen.append(output[0, self.subject(row)].numpy().copy())
            output[0, self.subject(row)] = torch.tensor(change(seen[0]))

        with find_blocks(self.model)[LAYER].register_forward_hook(hook):
            logs = self.model(torch.tensor([ids])).logits[0].log_softmax(dim=1)
        return sum(logs[at - 1, ids[at]].item() for at in range(len(prompt), len(ids))), seen[0]

    def margin(self, row, change=lambda x: x):
        return self.run(row, row.answer, change)[0] - self.run(row, row.foil, change)[0]


@pytest.mark.usefixtures("without_figures")
def test_every_effect_is_what_plain_hooks_give(tokenizer, tmp_path, monkeypatch):
    """With texts of unequal length, a chat template, and answers of one token and of several."""
    tokenizer, model = copy.deepcopy(tokenizer), tiny_model("llama")
    tokenizer.chat_template = TEMPLATE
    hand, table = ByHand(model, tokenizer), AGREEMENT[:56].copy()
    table.loc[::3, ["answer", "foil"]] = "was quick", "jumped"
    # A random model can do the task once its own preferences are called right.
    wrong = np.array([hand.margin(row) < 0 for row in table.itertuples()])
    table.loc[wrong, ["answer", "foil"]] = table.loc[wrong, ["foil", "answer"]].to_numpy()
    edits, make_edit = {}, swaps.Map.edit

    def keep_edit(effects, measure, *arguments):
        edits[measure] = make_edit(effects, measure, *arguments)
        return edits[measure]

    monkeypatch.setattr(swaps.Map, "edit", keep_edit)
    monkeypatch.setattr(shifts, "signs_by_label", lambda *arguments: np.ones(56, int))
    options = {"at": "subject", "layers": LAYER, "chat_template": True, "out": tmp_path}
    result = subspan.ask(table, model, tokenizer, **options)

    examples, rows = result.tables["examples"], list(table.itertuples())
    assert examples["tokens"].nunique() > 3
    assert {1} < {len(hand.tokens(f" {answer}")) for answer in table["answer"]}
    x, clean = np.stack([hand.run(row)[1] for row in rows]), np.array([*map(hand.margin, rows)])
    behaviour = result.tables["behaviour"].iloc[0]
    assert (behaviour["accuracy"], behaviour["n"]) == (1, 56)
    assert behaviour["logit_difference"] == pytest.approx(clean.mean(), abs=1e-4)
    both = [np.exp([hand.run(row, row.answer)[0], hand.run(row, row.foil)[0]]) for row in rows]
    assert behaviour["probability"] == pytest.approx(np.sum(both, axis=1).mean(), rel=1e-3)

    fit, test = (np.flatnonzero(examples["split"] == name) for name in ("fit", "test"))
    plural, singular = (x[fit][table["label"][fit] == n].mean(0) for n in ("plural", "singular"))
    direction = (singular - plural) / np.linalg.norm(singular - plural)
    saved = result.subspace(at="subject", layer=LAYER)
    np.testing.assert_allclose(saved.basis, [direction], atol=1e-4)
    np.testing.assert_allclose(saved.means["plural"], plural, atol=1e-4)

    def along(v, toward):
        return lambda h: h + (toward - h) @ v * v

    drops = {measure: [] for measure in swaps.MEASURES}
    for place, at in enumerate(test):
        source, alike = x[at ^ 1], examples["same_label_row"][at]
        assert table["label"][alike] == rows[at].label and table["group"][alike] != rows[at].group
        noise = edits["random"].shift[place]
        gap = plural - singular if rows[at].label == "singular" else singular - plural
        assert np.linalg.norm(noise) == pytest.approx(np.linalg.norm(gap), rel=1e-3)
        changes = {
            "whole": lambda h, source=source: source,
            "subspace": along(direction, source),
            "shift": lambda h, gap=gap: h + gap,
            "learned": along(edits["learned"].read[0], source),
            "erased": along(direction, (plural + singular) / 2),
            "random": lambda h, noise=noise: h + noise,
            "same_label": along(direction, x[alike]),
        }
        for measure, change in changes.items():
            drops[measure].append(clean[at] - hand.margin(rows[at], change))
    for measure, found in drops.items():
        reported = where(result.sites, measure=measure).iloc[0]
        assert np.abs(found).max() > 0.01
        assert reported["logits"] == pytest.approx(np.mean(found), abs=1e-4)
        assert reported["value"] == pytest.approx(np.mean(found) / clean[test].mean() / 2, abs=1e-4)


@pytest.mark.parametrize(("pairs", "width", "rank"), [(6, 40, 1), (6, 40, 2), (50, 8, 1)])
def test_the_closed_form_is_the_eigenvector_of_the_whole_matrix(pairs, width, rank):
    gradients, differences = np.random.default_rng(0).normal(size=(2, pairs, width))
    product = gradients.T @ differences
    expected = np.linalg.eigh(product + product.T)[1][:, :rank]
    found = learned.steepest_subspace(gradients, differences, rank)
    np.testing.assert_allclose(found.T @ found, expected @ expected.T, atol=1e-8)


@pytest.mark.parametrize(("signal", "share"), [(0, 0.97), (0.2, 0.9999)])
def test_one_direction_comes_near_the_eigenvalue_in_a_wide_layer(signal, share):
    """Pure noise is the hardest case, since its eigenvalues lie closest together."""
    rng = np.random.default_rng(0)
    shared = signal * rng.normal(size=(2, 1, 512))
    gradients, differences = (rng.normal(size=(2, 256, 512)) + shared).astype(np.float32)
    product = gradients.T @ differences
    (found,) = learned.steepest_subspace(gradients, differences, 1)
    lowest = np.linalg.eigvalsh(product + product.T)[0]
    assert share < 2 * found @ product @ found / lowest < 1.0001
    (without_gradient,) = learned.steepest_subspace(0 * gradients, differences, 1)
    assert np.linalg.norm(without_gradient) == pytest.approx(1)


def test_the_gradient_of_a_swap_is_the_slope_of_its_margins():
    rng = np.random.default_rng(0)
    x, differences = rng.normal(size=(2, 6, 10))
    basis, turn = random_basis(2, 10), rng.normal(size=(2, 10))
    turn -= turn @ basis.T @ basis

    def swapped(rows):
        return x + differences @ rows.T @ rows

    ahead, behind = (np.sin(swapped(basis + step * turn)).sum() for step in (1e-5, -1e-5))
    found = learned.swap_gradient(basis, np.cos(swapped(basis)), differences)
    assert (found * turn).sum() == pytest.approx((ahead - behind) / 2e-5, rel=1e-6)


def test_refining_finds_what_the_gradient_at_the_base_cannot_see():
    """The margin falls steeply but not far along axis 0, and along axis 1 only after a while."""
    site, rows = Site(0), np.arange(40)
    x = np.zeros((80, 6))
    x[40:] = 3

    def margin(moved):
        return -np.tanh(moved[:, 0]) - moved[:, 1] ** 2

    def gradient(moved):
        return -np.c_[np.cosh(moved[:, 0]) ** -2, 2 * moved[:, 1], np.zeros((len(moved), 4))]

    choices = SimpleNamespace(
        gradients_under=lambda model, rows, edits: [
            gradient(edit.toward @ edit.read.T @ edit.read) for edit in edits
        ],
    )
    design = SimpleNamespace(seed=0, sources=rows + 40, swappable=lambda split: rows)
    search = learned.LearnedSubspaces(
        None, choices, {site: x}, {site: gradient(x[rows])}, design, rank=1
    )
    start = search.closed_form(site)
    before, after = (
        -margin(x[40:] @ basis.T @ basis).mean()
        for basis in (start, search.refined({site: start}, 8)[site])
    )
    most = (3 * (1 + 6**0.5) / 2) ** 2  # along axis 1, from the direction halfway to the difference
    assert before < 0.2 * most and after > 0.95 * most


@pytest.mark.usefixtures("without_figures")
@pytest.mark.parametrize(
    ("world", "verdicts"),
    [
        ("random labels", {"inconclusive", "not decodable"}),
        ("held but unread", {"decodable"}),
        ("a correlate", {"decodable"}),
        ("used", {"decodable and used"}),
    ],
)
def test_a_planted_truth_gets_its_verdict(world, verdicts, planted_gpt2, tmp_path):
    result = subspan.ask(digits.table(world, 0), *planted_gpt2, at="last", out=tmp_path)
    assert result.verdicts["verdict"].item() in verdicts
    assert result.tables["behaviour"]["can_do_task"].item()
    assert any(line.startswith("The model uses it") for line in result.answer) == (world == "used")
    assert result.verdicts["origin"].item() == ("computed" if world == "used" else "")


@pytest.mark.usefixtures("without_figures")
def test_gradients_pick_the_heads_that_are_measured_and_many_labels_work(
    planted_gpt2, tmp_path, monkeypatch
):
    """The planted model's head 0.1 copies b."""
    monkeypatch.setattr(swaps, "EXACT_HEADS", 3)
    table = digits.table("used", 0)
    table["label"] = "b is " + table["text"].str.split().str[2]
    result = subspan.ask(table, *planted_gpt2, parts="head", out=tmp_path)
    verdict = result.verdicts.iloc[0]
    assert (verdict["verdict"], verdict["layer"], verdict["head"]) == ("decodable and used", 0, 1)
    assert where(result.sites, measure="whole")["estimated"].value_counts().tolist() == [5, 3]
    assert result.subspace(layer=0, part="head", head=1).basis.shape == (3, 12)
    assert "0.1" in result.answer[-1]


@pytest.fixture(scope="module")
def asked(model_folders, tmp_path_factory):
    """Labels and texts that a page, a plot or a spreadsheet could take for code."""
    folder = tmp_path_factory.mktemp("ask")
    table = AGREEMENT[:64].rename(columns={"label": "<i>$x_{"})
    table["<i>$x_{"] = table["<i>$x_{"].map({"singular": "=1+1", "plural": "<script>NA"})
    table["text"], table["note"] = "<b>" + table["text"], "@cmd"
    table.drop(columns=["answer", "foil"]).to_csv(folder / "odd.csv", index=False)
    command = ["ask", folder / "odd.csv", "--model", model_folders[0], "--preset=smoke"]
    command += ["--column", "label=<i>$x_{", "--at", "subject,mean"]
    return folder / "run", command, succeed(*command, "--out", folder / "run")


def test_a_variable_without_answers_gets_its_verdict_on_decoding(asked):
    folder, _, printed = asked
    result = subspan.load(folder)
    assert list(result.verdicts)[:6] == ["variable", "position", "part", "layer", "verdict", "note"]
    assert list(result.sites)[:9] == [
        "position",
        "part",
        "layer",
        "head",
        "measure",
        "value",
        "low",
        "high",
        "logits",
    ]
    assert set(result.sites["measure"]) == {"probe", "untrained"}
    assert set(result.verdicts["position"]) == {"subject", "mean"}
    assert "decodable and used" not in set(result.verdicts["verdict"])
    assert "add a column answer" in result.answer[-1]
    assert printed.out.endswith("\n".join([*result.answer, "", f"Report: {result.report}", ""]))


def test_labels_and_texts_stay_text(asked):
    result = subspan.load(asked[0])
    page = result.report.read_text(encoding="utf-8")
    assert "This is a smoke run" in page and "odd.csv" in page and "&lt;b&gt;The key" in page
    for shown in (page, result._repr_html_()):
        assert "&lt;script&gt;NA" in shown and "data:image/png" in shown
        assert not any(tag in shown for tag in ("<script", "<b>", "<i>"))
    raw = pd.read_csv(asked[0] / "tables/examples.csv")
    assert set(raw["label"]) == {"'=1+1", "<script>NA"} and set(raw["table.note"]) == {"'@cmd"}
    assert set(result.subspace(at="mean", layer=0).means) == {"=1+1", "<script>NA"}
    with pytest.raises(subspan.InputError, match="no subspace for the block of layer 1"):
        result.subspace(at="mean", layer=1)


@pytest.mark.usefixtures("without_figures")
def test_finished_stages_are_reused_and_an_interrupted_study_carries_on(
    asked, tmp_path, monkeypatch
):
    folder = shutil.copytree(asked[0], tmp_path / "run")
    command = [*asked[1], "--out", folder]
    assert "Running" not in succeed(*command).err

    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr("experiments.ask.stages.probe_sites", interrupt)
        assert run_command(*command, "--at=last").status == 130
    resumed = succeed(*command, "--at=last").err
    assert "Resuming probes at last (block)" in resumed and "Running" not in resumed
    assert subspan.load(folder).verdicts["position"].tolist() == ["mean", "subject", "last"]
    assert "Moved the earlier examples" in succeed(*command, "--suffix=!").err


@pytest.mark.usefixtures("without_figures")
def test_a_model_that_cannot_do_the_task_is_not_intervened_on(tokenizer, tmp_path):
    model = tiny_model()
    result = subspan.ask(
        AGREEMENT[:64].to_dict("records"), model, tokenizer, out=tmp_path, preset="smoke"
    )
    assert "cannot do the task, and use is not tested. The answer, joined" in result.answer[-1]
    assert set(result.sites["measure"]) == {"probe", "untrained"}
    assert result.verdicts["position"].tolist()[::3] == ["changed", "last"]
    assert not any(module._forward_hooks for module in model.modules())


def test_a_layer_that_reads_only_some_groups_is_not_chosen_by_luck():
    """Layer 0 holds the label in half of the groups, and layer 1 in all of them."""
    groups, labels = np.repeat(np.arange(20), 10), np.tile(np.arange(2), 100)
    splits, chosen = np.minimum(groups // 6, 2), []
    for seed in range(12):
        x = np.random.default_rng(seed).normal(size=(2, 200, 4))
        x[0, :, 0] += 20 * (labels - 0.5) * (groups % 2)
        x[1, :, 0] += 12 * labels
        sites, design = (
            {Site(0): x[0], Site(1): x[1]},
            PairedExamples(labels, groups, splits, [], [], seed=seed),
        )
        found = probe_sites(sites, sites, labels[splits == 2] == 0, None, design)
        chosen += [found.tables["site_checks"]["layer"].iloc[0]]
    assert chosen == [1] * 12
