"""Joint edits in `ask`: their verdicts on a planted vote, and their effects against plain hooks."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import subspan
from experiments.run_folder.files import where
from experiments.tools.calibrate import sentences
from experiments.tools.calibrate.voting import Voting
from tests.lexicon import MOVER, lexicon_model
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.usefixtures("without_figures")

USED, WIDTH, NOUNS = "decodable and used", 24, 80
VOTE, COLOUR = 0, 1  # coordinates
WORDS = ["yes", "no", "so", "?", *(f"w{number}" for number in range(NOUNS))]
COPIES = ["first", "second", "third"]


class Mixing(nn.Module):
    """It writes the vote anew into another coordinate, and some noise into the rest."""

    def __init__(self, into):
        super().__init__()
        self.into, self.noise = into, nn.Linear(WIDTH - 4, WIDTH - 4)

    def forward(self, x):
        update = torch.zeros_like(x)
        update[..., self.into] = x[..., VOTE] / 2
        update[..., 4:] = self.noise(x[..., 4:]).tanh() / 10
        return x + update


class Counting(nn.Module):
    """The last block. Each noun so far casts one whole vote, and the majority wins outright."""

    def forward(self, x):
        votes = x[..., VOTE].sign() * torch.tensor([0, 1, 1, 1, 0])[: x.shape[1]]
        return torch.cat([votes.cumsum(dim=1).sign()[..., None], x[..., 1:]], dim=2)


class Majority(nn.Module):
    """A noun's parity is its vote, and its next bit is a colour that nothing reads."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        table, nouns = torch.randn(len(WORDS), WIDTH) / 10, torch.arange(NOUNS)
        table[4:, VOTE] += 1 - 2 * (nouns % 2)
        table[4:, COLOUR] += 1 - 2 * (nouns // 2 % 2)
        self.table = nn.Parameter(table)
        self.blocks = nn.ModuleList([Mixing(2), Mixing(3), Mixing(2), Counting()])

    def forward(self, ids):
        x = self.table[ids]
        for block in self.blocks:
            x = block(x)
        return x[..., VOTE, None] * torch.tensor([2.0, -2.0] + [0] * (len(WORDS) - 2))


def table_of(nouns, label):
    words = pd.Series(nouns).map("w{}".format)
    copies = {name: words + f"#{copy}" for copy, name in enumerate(COPIES, 1)}
    answers = {"answer": np.take(WORDS, nouns % 2), "foil": np.take(WORDS, 1 - nouns % 2)}
    return pd.DataFrame(
        {"text": "so " + (words + " ") * 3 + "?", "label": label} | answers | copies
    )


ALL_NOUNS = np.arange(NOUNS)
VOTES = table_of(ALL_NOUNS, np.take(["for", "against"], ALL_NOUNS % 2))


def ask(table, at, folder, **options):
    net = Majority()
    model = subspan.wrap(net, blocks=net.blocks)
    return subspan.ask(table, model, WORDS, at=at, out=folder, **options)


@pytest.fixture(scope="module")
def voted(tmp_path_factory):
    return ask(VOTES, COPIES, tmp_path_factory.mktemp("vote"))


def test_three_copies_under_a_vote_are_used_together_and_none_is_needed_alone(voted):
    verdicts = voted.verdicts.set_index("position")
    assert verdicts.index.tolist() == [*COPIES, "first + second + third"]
    assert verdicts["verdict"].tolist() == ["decodable"] * 3 + [USED]
    assert verdicts["cause"].tolist() == ["not_needed"] * 3 + ["together"]
    assert where(voted.sites, measure="shift")["value"].max() == 0
    assert "and uses it" in voted.answer[0]
    assert "by 1.00 at first, second and third together" in " ".join(voted.answer)
    assert "Several sites at once" in voted.report.read_text()
    columns = ["position", "part", "sites", "measure", "value", "low", "high"]
    assert list(pd.read_csv(voted.path / "tables/together.csv"))[:7] == columns


def test_the_same_positions_in_another_order_are_reused(voted, capsys):
    again = ask(VOTES, COPIES[::-1], voted.path)
    assert "Running" not in capsys.readouterr().err
    assert again.tables["together"].equals(voted.tables["together"])


def test_all_finds_the_vote_without_being_told_where_the_copies_are(tmp_path):
    (verdict,) = ask(VOTES.drop(columns=COPIES), "all", tmp_path).verdicts.itertuples()
    assert (verdict.position, verdict.verdict) == ("all", USED)


@pytest.mark.parametrize("at", [COPIES, "all"])
def test_a_label_that_nothing_reads_is_not_used_together(at, tmp_path):
    colours = VOTES.assign(label=np.take(["red", "blue"], ALL_NOUNS // 2 % 2))
    result = ask(colours, at, tmp_path)
    assert set(result.verdicts["verdict"]) == {"decodable"}
    assert ("it is not needed at these positions" in result.answer[0]) == (at != "all")


@pytest.mark.parametrize("at", [COPIES, "all"])
def test_a_correlate_of_the_vote_is_not_used_together(at, tmp_path):
    nouns = ALL_NOUNS[(ALL_NOUNS % 2 == ALL_NOUNS // 2 % 2) | (ALL_NOUNS < 16)]
    result = ask(table_of(nouns, np.take(["red", "blue"], nouns // 2 % 2)), at, tmp_path)
    assert where(result.tables["together"], measure="shift")["value"].max() >= 0.1
    assert USED not in set(result.verdicts["verdict"])


def test_positions_that_were_only_erased_one_by_one_are_not_called_unneeded_together(tmp_path):
    for position in COPIES[:2]:
        result = ask(VOTES, position, tmp_path)
    assert result.verdicts["cause"].tolist() == ["not_needed"] * 2
    assert "is not shown to use it" in result.answer[0]


def test_nothing_is_called_unneeded_unless_every_layer_was_erased(tmp_path):
    assert set(ask(VOTES, "first", tmp_path, layers=[0, 2]).verdicts["cause"]) == {"not_shown"}


class ByHand:
    """Plain hooks on GPT-2, for the examples of a run."""

    def __init__(self, model, tokenizer, examples):
        self.model, self.tokenizer, self.examples = model, tokenizer, examples.set_index("row")
        self.fit, self.test = (where(self.examples, split=name) for name in ("fit", "test"))
        self.test = self.test.dropna(subset="source_row")

    def run(self, row, changes):
        """The margin, and each hooked output. A change gets the row and the text's activations."""
        seen = {}

        def hook(module, _, output):
            output = output.clone()
            output[0] = changes[module](row, output[0].clone())
            seen[module] = output[0]
            return output

        with ExitStack() as hooks, torch.no_grad():
            for module in changes:
                hooks.enter_context(module.register_forward_hook(hook))
            logits = self.model(torch.tensor([self.tokenizer.encode(row.text)])).logits[0, -1]
        answer, foil = (self.tokenizer.encode(word)[0] for word in (row.answer, row.foil))
        return (logits[answer] - logits[foil]).item(), seen

    def means(self, module, pick, changes=None):
        changes = (changes or {}) | {module: lambda row, x: x}
        return {
            label: torch.stack(
                [pick(self.run(row, changes)[1][module]) for row in rows.itertuples()]
            ).mean(dim=0)
            for label, rows in self.fit.groupby("label")
        }

    def shift(self, row, means):
        return means[self.examples["label"][row.source_row]] - means[row.label]

    def effect(self, changes):
        clean, edited = (
            np.mean([self.run(row, each)[0] for row in self.test.itertuples()])
            for each in ({}, changes)
        )
        return (clean - edited) / (2 * clean)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    """Every block does a little, so that each layer has a direction of its own."""
    model, tokenizer = lexicon_model()
    torch.manual_seed(0)
    for block in model.transformer.h:
        block.attn.c_attn.weight.data += torch.randn_like(block.attn.c_attn.weight) / 100
        block.attn.c_proj.weight.data += torch.randn_like(block.attn.c_proj.weight) / 100
    table = sentences.number(np.random.default_rng(0))[:120]
    out = tmp_path_factory.mktemp("noisy")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experiments.report.page._save_figures", lambda *arguments: {})
        for at, part in (("subject,last,all", "block"), ("subject", "block"), ("last", "head")):
            options = {"at": at, "parts": part, "layers": "all", "preset": "smoke", "out": out}
            result = subspan.ask(table, model, tokenizer, exhaustive=True, **options)
    return result, ByHand(model, tokenizer, result.tables["examples"])


def reported(result, position, measure, part="block"):
    row = where(result.tables["together"], position=position, measure=measure, part=part).iloc[0]
    return row["sites"].split(), pytest.approx(row["value"], abs=2e-3)


def test_the_erasure_of_every_layer_matches_plain_hooks(noisy):
    result, by_hand = noisy
    (layers, value), changes = reported(result, "subject + last", "erased"), {}
    assert layers == ["0", "1", "2", "3", "4"]
    for block in by_hand.model.transformer.h[:-1]:
        first, second = by_hand.means(block, lambda x: x[[1, -1]], changes).values()
        unit = nn.functional.normalize(first - second)

        def erase(row, x, unit=unit, middle=(first + second) / 2):
            x[[1, -1]] -= ((x[[1, -1]] - middle) * unit).sum(dim=1, keepdim=True) * unit
            return x

        changes[block] = erase
    assert by_hand.effect(changes) == value


@pytest.mark.parametrize(("position", "tokens"), [("subject + last", [1, -1]), ("subject", [1])])
def test_a_joint_shift_matches_plain_hooks(noisy, position, tokens):
    result, by_hand = noisy
    (layers, value), changes, lower = reported(result, position, "shift"), {}, []
    assert len(layers) * len(tokens) > 1
    for block in (by_hand.model.transformer.h[int(layer)] for layer in layers):
        means, keep = by_hand.means(block, lambda x: x[tokens]), {block: lambda row, x: x}
        clean = {row.Index: by_hand.run(row, keep)[1][block] for row in by_hand.test.itertuples()}
        lower.append(means["plural"] - means["singular"])
        bases = torch.linalg.qr(torch.stack(lower, dim=2))[0]

        def shift(row, x, clean=clean, means=means, bases=bases):
            missing = clean[row.Index][tokens] + by_hand.shift(row, means) - x[tokens]
            x[tokens] += torch.einsum("tw,twk,tvk->tv", missing, bases, bases)
            return x

        changes[block] = shift
    assert by_hand.effect(changes) == value


def test_a_shift_at_all_tokens_matches_plain_hooks(noisy):
    result, by_hand = noisy
    block = by_hand.model.transformer.h[1]
    means = by_hand.means(block, lambda x: x[1:].mean(dim=0))

    def shift(row, x):
        return torch.cat([x[:1], x[1:] + by_hand.shift(row, means)])

    (value,) = where(result.sites, position="all", part="block", layer=1, measure="shift")["value"]
    assert by_hand.effect({block: shift}) == pytest.approx(value, abs=2e-3)
    assert value > 0.5


def test_the_set_of_heads_is_the_one_that_moves_the_number(noisy):
    result, by_hand = noisy
    heads, value = reported(result, "last", "shift", "head")
    assert heads == [f"{MOVER}.0"]
    # The layer's only head is all that its attention writes.
    projection = by_hand.model.transformer.h[MOVER].attn.c_proj
    means = by_hand.means(projection, lambda x: x[-1])

    def shift(row, x):
        return torch.cat([x[:-1], x[-1:] + by_hand.shift(row, means)])

    assert by_hand.effect({projection: shift}) == value
    found = where(result.tables["together"], position="last", part="head").set_index("measure")
    share = found["value"]["shift"] / found["value"]["all_heads"]
    assert found["value"]["share"] == pytest.approx(share)
    assert f"shifting head {MOVER}.0 moves the answer" in " ".join(result.answer)
    assert f"{share:.0%} of the effect of all the heads" in " ".join(result.answer)


@pytest.mark.parametrize("copies", ["clauses", "passes"])
def test_the_voting_model_of_calibrate_gives_its_median_copy(copies, tokenizer):
    model, words = tiny_model("gpt_neox"), ["is", "the", "a", "of", "to", "and"]
    ids = torch.tensor([tokenizer.encode(f" {word}")[-1] for word in words])
    clauses = torch.tensor([[2, 3, 4], [5, 1, 2], [4, 4, 0]])[: 3 if copies == "clauses" else 1]
    with torch.no_grad():
        apart = model(ids[clauses]).logits[:, -1, ids]
        voted = Voting(model, tokenizer, words, copies)(clauses.reshape(1, -1))[0, -1]
    median = (apart[:, 0] - apart[:, 1]).median(dim=0).indices
    torch.testing.assert_close(voted, apart[median], atol=1e-4, rtol=0)


def test_a_frozen_direction_keeps_the_span_and_the_positions_of_its_joint_verdict(voted, tmp_path):
    other_texts = VOTES.assign(text=VOTES["text"].str.replace("so", "?"))
    joint = ask(other_texts, None, tmp_path, direction=voted.path).verdicts.iloc[-1]
    assert joint[["position", "verdict", "sites"]].equals(
        voted.verdicts.iloc[-1][["position", "verdict", "sites"]]
    )
