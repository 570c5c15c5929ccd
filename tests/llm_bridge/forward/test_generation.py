"""Edits during the model's own `generate`, against a loop with no cache, padding or batch."""

import numpy as np
import peft
import pytest
import torch
from transformers import GenerationConfig

from experiments.language_models.steering import FoundSubspace
from llm_bridge.forward.generation import continue_prompts
from llm_bridge.loading.models import find_blocks
from stats import InputError, random_basis
from stats.edits import Site
from tests.tiny_models import tiny_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
DIRECTION = random_basis(1, 32)
MEANS = {"low": np.full(32, 0.5), "high": 0.5 + 6 * DIRECTION[0]}
NUMBER = FoundSubspace(Site(1), DIRECTION, MEANS)


@torch.no_grad()
def plain_loop(model, prompt, change, new_tokens=5):
    def hook(block, inputs, output):
        hidden = output[0] if isinstance(output, tuple) else output
        hidden[:] = torch.tensor(change(hidden.numpy()))

    ids = list(prompt)
    with find_blocks(model)[1].register_forward_hook(hook):
        while len(ids) < len(prompt) + new_tokens and ids[-1] != 0:
            ids.append(model(torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


def generated(model, temperature=0, seed=0):
    return continue_prompts(model, PROMPTS, new_tokens=5, temperature=temperature, seed=seed)


@pytest.mark.parametrize(
    "family", ["gpt2", "llama", "qwen3", "gemma2", "gpt_neox", "opt", "falcon", "bloom", "mixtral"]
)
def test_a_padded_batch_with_a_cache_writes_what_a_plain_loop_does(family):
    model, middle = tiny_model(family), (MEANS["low"] + MEANS["high"]) / 2
    plain = generated(model)
    with NUMBER.steer(model, toward="low", strength=2):
        steered = generated(model)
    with NUMBER.erase(model):
        erased = generated(model)
    assert steered == [plain_loop(model, ids, lambda x: x - 12 * DIRECTION[0]) for ids in PROMPTS]
    assert erased == [
        plain_loop(model, ids, lambda x: x + (middle - x) @ DIRECTION.T @ DIRECTION)
        for ids in PROMPTS
    ]
    assert steered != plain == generated(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strength_0_is_the_plain_model_also_when_sampling(dtype):
    model = tiny_model("llama").to(dtype)
    state = torch.get_rng_state()
    plain = generated(model, temperature=1, seed=3)
    with NUMBER.steer(model, toward="high", strength=0):
        assert generated(model, temperature=1, seed=3) == plain != generated(model, temperature=1)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "site", [Site(0, "mlp"), Site(1, "attention"), Site(1, "head", 2)], ids=str
)
def test_a_part_is_steered_too(site):
    model, width = tiny_model("opt"), 8 if site.part == "head" else 32
    basis = random_basis(1, width)
    plain = generated(model)
    with FoundSubspace(site, basis, {"a": 0 * basis[0], "b": 50 * basis[0]}).steer(model, "b"):
        assert generated(model) != plain


def test_the_model_is_left_as_it_came_after_an_error():
    model = tiny_model().train()
    with pytest.raises(KeyError), NUMBER.steer(model, toward="high"):
        raise KeyError
    assert model.training and not any(module._forward_hooks for module in model.modules())


def test_among_several_labels_the_gap_is_to_the_mean_of_the_others_within_the_subspace():
    means = {"a": np.array([4.0, 0, 7]), "b": np.array([0.0, 2, 0]), "c": np.array([2.0, 4, 0])}
    assert FoundSubspace(Site(0), np.eye(3)[:2], means).direction("a").tolist() == [3, -3, 0]


@pytest.mark.parametrize(
    ("model", "arguments", "message"),
    [
        (tiny_model, ("middle",), "Unknown label 'middle'"),
        (tiny_model, ("low", float("nan")), "strength must be a number"),
        (lambda: tiny_model(hidden_size=16), ("low",), r"shaped \[16\]"),
        (lambda: tiny_model(num_hidden_layers=1), ("low",), "layers run from 0 to 0"),
        (lambda: "gpt2", ("low",), "Give a loaded"),
    ],
)
def test_a_mistake_is_named(model, arguments, message):
    with pytest.raises(InputError, match=message), NUMBER.steer(model(), *arguments):
        pass


@torch.no_grad()
def test_a_model_that_was_compiled_and_has_run_is_steered():
    model, ids = tiny_model("llama"), torch.tensor(PROMPTS[:1])
    with NUMBER.steer(model, toward="high"):
        expected = model(ids).logits
    find_blocks(model)[1].compile(backend="eager")
    plain = model(ids).logits
    with NUMBER.steer(model, toward="high"):
        torch.testing.assert_close(model(ids).logits, expected)
    assert not torch.allclose(plain, expected) and torch.allclose(model(ids).logits, plain)


def test_hidden_states_show_nested_edits_in_their_order():
    model, ids = tiny_model("llama"), torch.tensor(PROMPTS[:1])

    def coordinates():
        hidden = model(ids, output_hidden_states=True).hidden_states[2]
        return hidden.detach().numpy() @ DIRECTION[0]

    plain, middle = coordinates(), (MEANS["low"] + MEANS["high"]) / 2 @ DIRECTION[0]
    with NUMBER.steer(model, toward="high"):
        np.testing.assert_allclose(coordinates(), plain + 6, atol=1e-4)
    with NUMBER.erase(model), NUMBER.steer(model, toward="high"):
        np.testing.assert_allclose(coordinates(), middle + 6, atol=1e-4)


@pytest.mark.parametrize("is_adapted", [False, True])
@pytest.mark.parametrize(
    "saved",
    [
        {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1, "suppress_tokens": [*range(1, 300)]},
        {"num_beams": 3, "return_dict_in_generate": True},
        {"do_sample": True, "top_k": 1, "top_p": 0.1, "stop_strings": ["a"]},
    ],
)
def test_the_decoding_that_a_model_was_saved_with_is_ignored_and_kept(saved, is_adapted):
    model = tiny_model("llama")
    expected = generated(model), generated(model, temperature=1)
    settings = model.generation_config = GenerationConfig(eos_token_id=0, **saved)
    if is_adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    assert (generated(model), generated(model, temperature=1)) == expected
    assert model.generation_config is settings


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
def test_a_prefix_tuned_adapter_acts_while_generating():
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)
    model, ids = peft.get_peft_model(tiny_model("llama"), config).eval(), list(PROMPTS[0])
    for _ in range(5):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    assert generated(model)[0] == ids[-5:] != generated(tiny_model("llama"))[0]
