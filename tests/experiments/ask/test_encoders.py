"""`ask` on masked language models, against one text and one hook at a time."""

import numpy as np
import pandas as pd
import pytest
import torch

import subspan
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from experiments.run_folder.files import where
from experiments.tables.tokens import tokenize_texts
from llm_bridge.loading.models import find_blocks
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.inputs import Inputs
from tests.command_line import subspan as run_command
from tests.manual import DOCS
from tests.tiny_models import ENCODERS, tiny_encoder

AGREEMENT = pd.read_csv(DOCS / "examples" / "agreement.csv")[:56]


@torch.no_grad()
def by_hand(model, ids, module, change):
    """The logits at every position, with `change` made to a module's output."""
    with module.register_forward_hook(lambda _, inputs, output: change(output[0])):
        return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize("family", ENCODERS)
def test_an_edit_after_the_mask_reaches_it_on_the_packed_path(family):
    model = tiny_encoder(family)[0]
    texts, marks, masks = [[600, 5, 602, 7, 8, 9, 601], [600, 602, 4, 601]], [[4], [2]], [2, 1]
    inputs = Inputs(texts, marks, [[10], [11]], foils=[[12], [13]], masks=masks)
    hooked, shift = HookedModel(model), torch.linspace(-3, 3, 32)
    sites = [Site(0), Site(1), Site(1, "mlp"), Site(1, "attention")]
    found = hooked.run(inputs, [*(Edit.steer(site, shift) for site in sites), Edit(Site(0))])
    assert hooked.path.name == "shared_prefix"
    for text, (ids, (mark,), mask) in enumerate(zip(texts, marks, masks, strict=True)):

        def push(hidden, mark=mark):
            hidden[mark] += shift

        for edit, site in enumerate(sites):
            logits = by_hand(model, ids, hooked.sites.module(site), push)[mask]
            expected = (logits[10 + text] - logits[12 + text]).item()
            assert found.log_probability[edit, text] == pytest.approx(expected, abs=1e-4)
            assert abs(expected - found.log_probability[-1, text]) > 1e-3


@pytest.mark.usefixtures("without_figures")
def test_the_margin_and_the_swap_are_those_at_the_mask(tmp_path):
    model, tokenizer = tiny_encoder("distilbert")
    block, words = find_blocks(model)[0], tokenizer(" is a", add_special_tokens=False).input_ids
    texts = [tokenizer(f"{text} <mask>.").input_ids for text in AGREEMENT["text"]]

    def run(ids, replacement=None):
        seen = []

        def change(hidden):
            seen.append(hidden[ids.index(602)].clone())
            hidden[ids.index(602)] = seen[0] if replacement is None else replacement

        logits = by_hand(model, ids, block, change)[ids.index(602), words]
        return (logits[0] - logits[1]).item(), seen[0]

    margins, x = zip(*map(run, texts), strict=True)
    signs = np.sign(margins)  # a random model can do the task once its preferences are called right
    table = AGREEMENT.assign(
        answer=np.where(signs > 0, "is", "a"), foil=np.where(signs > 0, "a", "is")
    )
    model.save_pretrained(tmp_path / "model")
    tokenizer.save_pretrained(tmp_path / "model")
    result = subspan.ask(table, tmp_path / "model", at="last,mean", layers=0, out=tmp_path / "run")
    test = np.flatnonzero(result.tables["examples"]["split"] == "test")
    drops = [signs[at] * (margins[at] - run(texts[at], x[at ^ 1])[0]) for at in test]
    behaviour = result.tables["behaviour"].iloc[0]
    assert behaviour["logit_difference"] == pytest.approx(np.abs(margins).mean(), abs=1e-4)
    assert where(result.sites, measure="whole")["logits"].item() == pytest.approx(
        np.mean(drops), abs=1e-4
    )
    assert result.tables["positions"]["token"].tolist() == ["", "<mask>"]
    for command in (
        ["llm-extract", "--model", tmp_path / "model"],
        ["steer", result.path, "--toward=plural"],
    ):
        refusal = run_command(*command)
        assert refusal.status == 2 and "is an encoder" in refusal.err and "ask" in refusal.err


def test_a_word_after_a_written_mask_keeps_its_place():
    model, tokenizer = tiny_encoder("bert")
    source = ModelSource(Loaded(model, tokenizer, "bert"), Loading(), 0, encoders=True)
    texts = pd.Series(["Here [MASK] the box", "Here <mask> the box", "Here is the box"])
    *masked, plain = tokenize_texts(texts, source, PLAIN, has_answers=False)
    assert masked[0].ids == masked[1].ids and masked[0].ids[masked[0].last] == 602
    for prompt, text in zip([*masked, plain], texts, strict=True):
        assert tokenizer.decode(prompt.ids[prompt.token_of(text.index("the") + 2)]) == " the"
        assert prompt.tokens_to_pool(len(text)).tolist() == list(range(1, len(prompt.ids) - 1))
    assert plain.last == len(plain.ids) - 2


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"answer": "is", "foil": "zyzzyva"},
            {},
            "foil of row 0 .* a mask stands for one known token",
        ),
        ({"text": AGREEMENT["text"] + " [MASK] [MASK]"}, {}, "row 0 has several masks"),
        ({}, {"bos": "never"}, "Leave out --chat-template and --bos"),
    ],
)
def test_what_a_mask_cannot_hold_is_refused(changes, options, message, tmp_path):
    with pytest.raises(subspan.InputError, match=message):
        subspan.ask(AGREEMENT.assign(**changes), *tiny_encoder("bert"), out=tmp_path, **options)
