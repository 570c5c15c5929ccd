"""The first token's huge activation stays out of the labels' means."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import subspan
from experiments.ask import reading
from experiments.ask.question import make_question, read_study_table
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from llm_bridge.loading.prompts import PLAIN
from llm_bridge.model import HookedModel
from stats.edits import Site
from tests.tiny_models import tiny_model

TEXTS = ["The red box is wet", "It rains. The road is wet", "If so, a box", "So the box."]


def parking_model(tokenizer):
    """Layer 1 writes one huge vector at the first token and at a full stop, and a large one of
    its own at the word box."""
    model, ids = tiny_model(), []
    (stop,), (box,) = tokenizer(".")["input_ids"], tokenizer(" box")["input_ids"][-1:]

    def write(_, inputs, output):
        parks = (ids[-1] == stop) | (torch.arange(ids[-1].shape[1]) == 0)
        output[..., 0] += 2000 * parks
        output[..., 1] += 200 * (ids[-1] == box)

    model.transformer.wte.register_forward_pre_hook(lambda _, inputs: ids.append(inputs[0]))
    model.transformer.h[1].mlp.c_proj.register_forward_hook(write)
    return model, stop


@pytest.mark.parametrize("marks_a_read", [7, 2048])
def test_the_mean_leaves_out_just_the_tokens_that_park_attention(
    marks_a_read, tokenizer, monkeypatch
):
    monkeypatch.setattr(reading, "MARKS_A_READ", marks_a_read)
    (model, stop), prompts = parking_model(tokenizer), tokenizer(TEXTS)["input_ids"]
    positions = {"mean": [np.arange(1, len(ids)) for ids in prompts]}
    positions["last"] = [tokens[-1:] for tokens in positions["mean"]]
    blocks, mlp = model.transformer.h, model.transformer.h[1].mlp
    modules = {Site(0): blocks[0], Site(1): blocks[1], Site(1, "mlp"): mlp}
    found = reading.read_positions(HookedModel(model), prompts, positions, list(modules))
    for site, module in modules.items():
        seen = []
        with module.register_forward_hook(lambda _, __, x, seen=seen: seen.append(x[0].detach())):
            for ids in prompts:
                model(torch.tensor([ids]))
        kept = [torch.tensor(ids[1:]).ne(stop) | (site.layer == 0) for ids in prompts]
        means = [x[1:][rows].mean(dim=0) for x, rows in zip(seen, kept, strict=True)]
        np.testing.assert_allclose(found["mean"][site], torch.stack(means), atol=1e-3)
        np.testing.assert_allclose(found["last"][site], [x[-1].numpy() for x in seen], atol=1e-3)


def table(first):
    texts = [f"The box {at}" if at % 2 else first.format(chr(97 + at)) for at in range(20)]
    return pd.DataFrame({"text": texts, "label": ["a", "b"] * 10, "word": ["a", "box"] * 10})


def question(texts, at, tokenizer):
    source = ModelSource(Loaded(tiny_model(vocab_size=601), tokenizer, "tiny"), Loading(), 0)
    studied = read_study_table(texts, None, [at], None, 0)
    return make_question(studied, source, PLAIN, ["block"], None, smoke=True)


@pytest.mark.parametrize(("first", "at"), [("a {}x", "word"), ("{}", "last"), ("{}", "mean")])
def test_a_position_that_is_first_in_some_texts_gets_a_bos_or_is_refused(
    first, at, tokenizer, tmp_path
):
    texts = table(first)
    with_bos = copy.deepcopy(tokenizer)
    with_bos.add_special_tokens({"bos_token": "<s>"})
    found = question(texts, at, with_bos)
    assert {ids[0] for ids in found.prompts} == {600} and min(map(min, found.positions[at])) == 1
    with pytest.raises(subspan.InputError, match=f"row 0, the position {at} is the first token"):
        subspan.ask(texts, parking_model(tokenizer)[0], tokenizer, at=at, out=tmp_path)


def test_the_mean_starts_at_the_second_token_and_adds_no_bos(tokenizer):
    found = question(table("a box {}"), "mean", tokenizer)
    assert found.form == PLAIN and {tokens[0] for tokens in found.positions["mean"]} == {1}
