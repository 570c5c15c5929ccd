"""Soft prompts, quantised layers and other models whose batches or blocks are not the usual."""

import warnings

import numpy as np
import peft
import pytest
import torch
from torch import nn

import llm_bridge
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from llm_bridge.loading.models import find_blocks
from llm_bridge.model import HookedModel
from stats import InputError
from stats.edits import Edit, Site
from stats.inputs import Inputs
from tests.llm_bridge.forward.test_patching import assert_matches_plain_hooks, random_case
from tests.tiny_models import tiny_model

TEXTS = ["a", "The red box is wet.", "If it rains, then the road is wet, and so is the red box."]
_SOFT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}


def each_alone(model, tokenizer):
    seen = []
    hooks = [
        block.register_forward_hook(lambda _, inputs, out: seen.append(out[0, -1]))
        for block in find_blocks(model)
    ]
    with torch.no_grad():
        for text in TEXTS:
            model(input_ids=torch.tensor([tokenizer(text)["input_ids"]]))
    for hook in hooks:
        hook.remove()
    return torch.stack(seen).reshape(len(TEXTS), len(hooks), -1)


def with_int8_layers(seed=0):
    """Each layer scales its input by the largest value in the whole call."""
    model = tiny_model("llama", seed)
    with warnings.catch_warnings(action="ignore"):  # PyTorch plans to move it to another package
        torch.ao.quantization.quantize_dynamic(model.model, {nn.Linear}, inplace=True)
    return model


def with_long_rope():
    """The rotation changes for a whole batch, once one text in it passes ten tokens."""
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 10}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "factor": 6.4}
    return tiny_model("llama", max_position_embeddings=64, rope_parameters=rope)


def tuned(config):
    return peft.get_peft_model(tiny_model("llama"), config).eval()


MODELS = {
    "prompt-tuned": lambda: tuned(peft.PromptTuningConfig(**_SOFT)),
    "p-tuned": lambda: tuned(peft.PromptEncoderConfig(**_SOFT, encoder_hidden_size=8)),
    "prefix-tuned": lambda: tuned(peft.PrefixTuningConfig(**_SOFT)),
    "int8": with_int8_layers,
    "long rope": with_long_rope,
}


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("name", MODELS)
def test_a_text_gives_the_same_among_others_as_alone(name, tokenizer):
    model = MODELS[name]()
    found = llm_bridge.extract(model, tokenizer, TEXTS)
    np.testing.assert_allclose(found, each_alone(model, tokenizer), atol=1e-4)
    assert_matches_plain_hooks(model, *random_case([14, 4, 8], [0, 2]))


def test_a_usual_model_still_runs_in_batches(tokenizer):
    model, sizes = tiny_model("llama"), []
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: sizes.append(len(out)))
    llm_bridge.extract(model, tokenizer, TEXTS * 4)
    assert sizes[-1] == 12


def test_blocks_that_put_the_sequence_first_are_refused_by_name(tokenizer):
    model = tiny_model("llama")
    find_blocks(model)[-1].register_forward_hook(lambda _, inputs, out: out.transpose(0, 1))
    with pytest.raises(InputError, match=r"LlamaDecoderLayer returns shape \(3, 1, 32\)"):
        llm_bridge.extract(model, tokenizer, TEXTS)


def test_rows_after_the_text_are_refused_by_name(tokenizer):
    def pad(_, args, kwargs):
        padded = nn.functional.pad(kwargs["input_ids"], (0, 2))
        return args, kwargs | {"input_ids": padded, "attention_mask": None}

    model = tiny_model("llama")
    model.register_forward_pre_hook(pad, with_kwargs=True)
    with pytest.raises(InputError, match="LlamaForCausalLM adds rows after the text"):
        llm_bridge.extract(model, tokenizer, TEXTS)


@pytest.mark.filterwarnings("ignore:.*(autograd kernel|TypedStorage|quantized tensor)")
def test_a_model_without_gradients_is_refused_where_they_are_needed():
    with pytest.raises(InputError, match="No gradient passes"):
        HookedModel(with_int8_layers()).grad(Inputs([[5, 6, 7]], [[1]], [[8]]), [Edit(Site(0))])


@pytest.mark.filterwarnings("ignore:.*(TypedStorage|quantized tensor)")
def test_a_quantised_models_version_follows_its_packed_weights(tokenizer):
    model, other = with_int8_layers(), with_int8_layers(seed=1)

    def version():
        return ModelSource(Loaded(model, tokenizer, "int8"), Loading(), seed=0).version

    before = version()
    assert version() == before
    find_blocks(model)[0].mlp = find_blocks(other)[0].mlp
    assert version() != before
