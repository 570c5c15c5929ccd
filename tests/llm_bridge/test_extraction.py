import numpy as np
import pytest
import torch
from tokenizers import processors

from llm_bridge import extract, patched_logits
from llm_bridge.loading.models import find_blocks, tokenize
from llm_bridge.triform import build_triform
from tests.tiny_models import FAMILIES, tiny_model, tiny_tokenizer

TEXTS = ["a", *(row.text for row in build_triform()[::13])]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_gives_what_each_text_gives_alone_at_the_blocks(family, tokenizer):
    model, seen = tiny_model(family), []
    activations = extract(model, tokenizer, TEXTS)
    assert (activations.shape, activations.dtype) == (
        (len(TEXTS), len(find_blocks(model)), 32),
        np.float32,
    )
    for block in find_blocks(model):
        block.register_forward_hook(
            lambda _, inputs, out: seen.append((out if torch.is_tensor(out) else out[0])[0, -1])
        )
    with torch.no_grad():
        for text in TEXTS:
            model(torch.tensor([tokenizer(text)["input_ids"]]))
    np.testing.assert_allclose(activations.reshape(-1, 32), torch.stack(seen), atol=1e-3)


def test_layer_zero_is_the_first_blocks_output_and_the_last_is_before_the_norm(tokenizer):
    model = tiny_model("llama")
    (own,) = torch.tensor(extract(model, tokenizer, TEXTS[1:2]))
    with torch.no_grad():
        output = model(torch.tensor(tokenizer(TEXTS[1:2])["input_ids"]), output_hidden_states=True)
        torch.testing.assert_close(own[0], output.hidden_states[1][0, -1])
        torch.testing.assert_close(model.lm_head(model.model.norm(own[2])), output.logits[0, -1])


def test_no_logits_are_computed(tokenizer):
    model, calls = tiny_model(), []
    model.lm_head.register_forward_hook(lambda *arguments: calls.append(arguments))
    extract(model, tokenizer, TEXTS)
    assert calls == []


def state_of(model):
    return [
        (m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in model.modules()
    ]


def test_the_model_and_tokenizer_are_left_as_they_came_even_after_an_error(tokenizer):
    model = tiny_model()
    expected = extract(model, tokenizer, TEXTS)
    model.train().transformer.ln_f.eval()
    find_blocks(model)[0].register_forward_hook(lambda *arguments: None)
    before = state_of(model)
    np.testing.assert_array_equal(extract(model, tokenizer, TEXTS), expected)  # so no dropout
    patched_logits(model, tokenizer, TEXTS[1], 0, expected[0])
    assert state_of(model) == before
    assert (tokenizer.pad_token, tokenizer.padding_side) == (None, "right")

    find_blocks(model)[1].register_forward_hook(lambda _, inputs, out: {"hidden": out})
    before = state_of(model)
    with pytest.raises(ValueError, match=r"GPT2Block returns .*dict"):
        extract(model, tokenizer, TEXTS)
    assert state_of(model) == before


def test_bos_is_added_once_and_only_by_the_tokenizer(tokenizer):
    with_bos = tiny_tokenizer()
    template = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 7)])
    with_bos.backend_tokenizer.post_processor = template
    (plain,), (marked,) = (tokenize(tiny_model(), own, ["a box"]) for own in (tokenizer, with_bos))
    assert marked == [7, *plain]


def test_overflow_stops_at_its_layer_and_suggests_a_dtype(tokenizer):
    model = tiny_model("llama").half()
    find_blocks(model)[1].mlp.down_proj.weight.data.fill_(60_000)
    with pytest.raises(ValueError, match=r"Layer 1 .* bfloat16 or float32"):
        extract(model, tokenizer, TEXTS[:2])


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", ""], "Text 1 has no tokens"),
        (["a", "a", "¤" * 20], "Text 2 has 40 tokens, and the model takes 16"),
        ("one string", "list of strings"),
        ([], "no texts"),
    ],
)
def test_texts_that_cannot_run_are_refused_not_cut(texts, message, tokenizer):
    with pytest.raises(ValueError, match=message):
        extract(tiny_model(n_positions=16), tokenizer, texts)
