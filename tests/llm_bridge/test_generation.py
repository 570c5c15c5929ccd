"""Edits during the model's own `generate`, against a loop with no cache, padding or batch."""

import numpy as np
import pytest
import torch

from experiments.resources.subspace import Subspace
from llm_bridge.forward.generation import continue_prompts
from llm_bridge.loading.models import find_blocks
from stats import InputError, random_basis
from stats.edits import Site
from tests.tiny_models import tiny_model

PROMPTS = [[5, 6, 7, 8, 9, 10, 11], [12], [13, 14, 15]]
DIRECTION = random_basis(1, 32)
MEANS = {"low": np.full(32, 0.5), "high": 0.5 + 6 * DIRECTION[0]}
NUMBER = Subspace(Site(1), DIRECTION, MEANS)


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
    with Subspace(site, basis, {"a": 0 * basis[0], "b": 50 * basis[0]}).steer(model, "b"):
        assert generated(model) != plain


def test_the_model_is_left_as_it_came_after_an_error():
    model = tiny_model().train()
    with pytest.raises(KeyError), NUMBER.steer(model, toward="high"):
        raise KeyError
    assert model.training and not any(module._forward_hooks for module in model.modules())


def test_among_several_labels_the_gap_is_to_the_mean_of_the_others_within_the_subspace():
    means = {"a": np.array([4.0, 0, 7]), "b": np.array([0.0, 2, 0]), "c": np.array([2.0, 4, 0])}
    assert Subspace(Site(0), np.eye(3)[:2], means).direction("a").tolist() == [3, -3, 0]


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
