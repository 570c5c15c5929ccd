"""Passes that take their texts' starts from an earlier one, against plain hooks."""

import numpy as np
import pytest
import torch

from llm_bridge.forward.recall import Recall
from llm_bridge.last_token import read_last_tokens
from llm_bridge.model import HookedModel
from stats.inputs import Inputs
from tests.llm_bridge.forward.test_patching import (
    one_hooked_forward,
    patch_last_tokens,
    random_case,
)
from tests.tiny_models import FAMILIES, NOT_PACKED, tiny_model

WITHOUT_KEYS_TO_SHARE = (*NOT_PACKED, "gemma4_text", "deepseek_v3")  # or with several sizes


def having_read(model, prompts, room=1e9):
    hooked = HookedModel(model)
    hooked.recall.expect(prompts, room)
    found = read_last_tokens(hooked, prompts)
    np.testing.assert_allclose(found, read_last_tokens(HookedModel(model), prompts), atol=1e-4)
    return hooked


def assert_patches_are_right(hooked, prompts, layers, vectors):
    results = patch_last_tokens(hooked, prompts, layers, vectors)
    for ids, patches, found in zip(prompts, vectors, results, strict=True):
        variants = [*zip(layers, patches, strict=True), ()]
        expected = [one_hooked_forward(hooked.module, ids, *patch) for patch in variants]
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_known_texts_and_their_extensions_give_what_whole_ones_do(family):
    model, (prompts, layers, vectors) = tiny_model(family), random_case([30, 4, 17], [0, 1, 0, 2])
    hooked = having_read(model, prompts)
    assert_patches_are_right(hooked, prompts, layers, vectors)
    assert hooked.path.recalls == (family not in WITHOUT_KEYS_TO_SHARE)
    longer = [prompts[0] + [5, 6], [*prompts[1][:-1], 7, 8, 9], prompts[2] + [5]]
    expected = read_last_tokens(HookedModel(model), longer)
    np.testing.assert_allclose(read_last_tokens(hooked, longer), expected, atol=1e-3)
    assert_patches_are_right(hooked, longer, layers, vectors)


def test_only_the_ends_run_again():
    model, case = tiny_model("llama"), random_case([30, 17], [0, 1])
    hooked, lengths = having_read(model, case[0]), []
    patch_last_tokens(hooked, *case)  # with its check
    model.model.layers[0].register_forward_hook(lambda _, x, out: lengths.append(x[0].shape[1]))
    patch_last_tokens(hooked, *case)
    assert lengths == [1]


def test_texts_that_found_no_room_run_whole():
    case = random_case([30, 17], [0, 1])
    hooked = having_read(tiny_model("llama"), case[0], room=13_000)  # the longer one takes 11,520
    assert_patches_are_right(hooked, *case)
    assert hooked.path.is_packed and not hooked.path.recalls


def test_only_the_expected_texts_are_kept():
    prompts = random_case([30, 17], [0])[0]
    hooked = HookedModel(tiny_model("llama"))
    hooked.recall.expect(prompts[1:], 1e9)
    assert hooked.recall.awaits(prompts)
    read_last_tokens(hooked, prompts)
    assert not hooked.recall.awaits(prompts)
    held = [hooked.recall.holds(Inputs.at_last_tokens([ids])) for ids in prompts]
    assert held == [False, True]


def test_the_check_catches_wrong_keys(monkeypatch):
    case, recall = random_case([30, 17], [0, 1]), Recall.recall

    def halved(self, inputs):
        found = recall(self, inputs)
        found.cache.layers[-1].values *= 0.5
        return found

    monkeypatch.setattr(Recall, "recall", halved)
    hooked = having_read(tiny_model("llama"), case[0])
    assert hooked.recall.holds(Inputs.at_last_tokens(case[0]))
    assert_patches_are_right(hooked, *case)
    assert (hooked.path.name, hooked.path.recalls, hooked.path.rejected) == (
        "shared_prefix",
        False,
        {},
    )
