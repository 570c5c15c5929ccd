from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

import llm_bridge
from llm_bridge.forward.effects import measure_effects
from llm_bridge.forward.proofs import packing
from llm_bridge.loading.models import find_blocks
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import Edit, Site
from stats.inputs import Inputs
from tests.tiny_models import FAMILIES, VOCAB, tiny_model, tiny_multimodal


@torch.no_grad()
def one_hooked_forward(model, ids, layer=None, vector=None):
    def replace(module, inputs, output):
        (output if torch.is_tensor(output) else output[0])[0, -1] = torch.tensor(vector)

    hook = None if layer is None else find_blocks(model)[layer].register_forward_hook(replace)
    logits = model(torch.tensor([ids], device=model.device)).logits[0, -1]
    if hook:
        hook.remove()
    return logits


def patch_last_tokens(hooked, prompts, layers, vectors):
    """Each prompt's logits under each patch, and then its clean ones."""
    edits = [Edit.swap(Site(layer), vectors[:, at]) for at, layer in enumerate(layers)]
    return torch.from_numpy(hooked.logits(Inputs.at_last_tokens(prompts), [*edits, ()]))


def assert_matches_plain_hooks(model, prompts, layers, vectors):
    hooked = HookedModel(model)
    results = patch_last_tokens(hooked, prompts, layers, vectors)
    for ids, patches, found in zip(prompts, vectors, results, strict=True):
        variants = [*zip(layers, patches, strict=True), ()]
        expected = torch.stack([one_hooked_forward(model, ids, *patch) for patch in variants])
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
        assert (found - found[-1]).abs().max() > 0.1
    return hooked.path


def random_case(lengths, layers):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1, VOCAB, size=length).tolist() for length in lengths]
    return prompts, layers, rng.normal(size=(len(prompts), len(layers), 32)).astype(np.float32)


@pytest.mark.parametrize(
    ("family", "changes", "path"),
    [
        *(
            (family, {"attn_implementation": attention}, "shared_prefix")
            for family in ("gpt2", "llama", "qwen2", "mistral")
            for attention in ("sdpa", "eager")
        ),
        ("gemma2", {"attn_implementation": "eager"}, "shared_prefix"),
        *(
            (family, {}, "shared_prefix")
            for family in ("gpt_neox", "qwen3", "gemma3_text", "phi3", "mixtral", "opt", "falcon")
        ),
        ("gemma3_text", {"sliding_window": 8}, "copied_cache"),
        ("falcon", {"alibi": True}, "copied_cache"),
        ("mistral", {"sliding_window": 8}, "copied_cache"),
        ("gemma2", {"sliding_window": 8}, "copied_cache"),
        ("gpt_neo", {}, "copied_cache"),  # the prompts fit its window, but not with the variants
        ("bloom", {}, "copied_cache"),
        ("mamba", {}, "copied_cache"),
    ],
)
def test_patched_logits_match_one_hooked_forward_a_variant(family, changes, path):
    case = random_case([9, 1, 22, 2, 22], [2, 0, 1, 0, 1, 1, 2, 0])
    choice = assert_matches_plain_hooks(tiny_model(family, **changes), *case)
    assert choice.name == path
    assert ("shared_prefix" in choice.rejected) == (path != "shared_prefix")


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 4}])
def test_more_variants_and_prompts_than_fit_in_one_call(changes):
    assert_matches_plain_hooks(
        tiny_model("mistral", **changes), *random_case([7, 5, 6], [1, 0] * 200)
    )


def test_blocks_under_a_multimodal_wrapper_are_found():
    model = tiny_multimodal()
    assert find_blocks(model) is model.model.language_model.layers
    assert assert_matches_plain_hooks(model, *random_case([9, 4], [0, 2])).name == "shared_prefix"


def test_the_check_alone_catches_an_ignored_window(monkeypatch):
    monkeypatch.setattr(packing, "exceeds_window", lambda model, length: False)
    choice = assert_matches_plain_hooks(
        tiny_model("mistral", sliding_window=8), *random_case([5, 20], [0, 1])
    )
    assert "differ from plain hooks" in choice.rejected["shared_prefix"]


def test_plain_hooks_are_the_last_resort():
    model = tiny_model("llama")
    # A user's hook that mixes positions is right on no path that reorders or caches them.
    find_blocks(model)[1].register_forward_hook(
        lambda _, inputs, out: out + out.mean(1, keepdim=True)
    )
    choice = assert_matches_plain_hooks(model, *random_case([9, 4], [0, 0, 1]))
    assert (choice.name, list(choice.rejected)) == (
        "plain_hooks",
        ["shared_prefix", "copied_cache"],
    )


def test_half_precision_takes_float32_vectors_on_the_fast_path():
    prompts, layers, vectors = random_case([12], [0, 1, 2])
    model = tiny_model("llama").bfloat16()
    hooked = HookedModel(model)
    (result,) = patch_last_tokens(hooked, prompts, layers, vectors)
    assert hooked.path.name == "shared_prefix"
    expected = one_hooked_forward(model, prompts[0], 1, vectors[0, 1]).float()
    torch.testing.assert_close(result[1], expected, atol=0.1, rtol=0)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_patch_follows_the_model_to_the_gpu():
    choice = assert_matches_plain_hooks(
        tiny_model("llama").cuda(), *random_case([9, 22], [0, 1, 2])
    )
    assert choice.name == "shared_prefix"


@pytest.mark.pretrained
def test_real_gpt2_matches_on_the_shared_prefix_path():
    try:
        model, tokenizer = llm_bridge.load_model("openai-community/gpt2", device="cpu")
    except ValueError as error:
        pytest.skip(str(error))
    texts = [row.text for row in build_triform()[:6] if row.form in ("en", "code", "math")]
    layers = [0, 2, 3, 5, 6, 8, 9, 11]
    donors = llm_bridge.extract(model, tokenizer, texts)[[1, 2, 0]][:, layers]
    choice = assert_matches_plain_hooks(model, tokenizer(texts)["input_ids"], layers, donors)
    assert choice.name == "shared_prefix"


def test_patching_a_texts_own_activation_changes_nothing(tokenizer):
    model, text = tiny_model("llama"), "The red box is wet."
    own = llm_bridge.extract(model, tokenizer, [text])[0]
    clean = one_hooked_forward(model, tokenizer(text)["input_ids"]).numpy()
    logits = llm_bridge.patched_logits(model, tokenizer, text, [0, 1, 2], own)
    np.testing.assert_allclose(logits, [clean] * 3, atol=1e-4)
    with pytest.raises(ValueError, match="from 0 to 2"):
        llm_bridge.patched_logits(model, tokenizer, text, 3, own[0])
    with pytest.raises(ValueError, match=r"\[variant, 32\]"):
        llm_bridge.patched_logits(model, tokenizer, text, 0, own[0, :5])


def test_tensors_are_taken_and_a_fractional_layer_is_refused(tokenizer):
    def logits(layers, vectors):
        return llm_bridge.patched_logits(tiny_model("llama"), tokenizer, "a box", layers, vectors)

    expected = logits(1, np.ones(32))
    for vector in (torch.ones(32, dtype=torch.bfloat16), torch.ones(32, requires_grad=True)):
        np.testing.assert_array_equal(logits(torch.tensor([1]), vector), expected)
    with pytest.raises(ValueError, match=r"from 0 to 2, not 1\.8"):
        logits(1.8, np.ones(32))


def test_overlap_and_kl_match_sets_and_scipy():
    rng = np.random.default_rng(0)
    references = rng.normal(size=(2, 50)).astype(np.float32) - 100
    variants = (
        references[0]
        + rng.normal(size=(40, 50)).astype(np.float32)
        * np.logspace(-3, 0, 40, dtype=np.float32)[:, None]
    )
    overlaps, kls = measure_effects(torch.tensor(variants), torch.tensor(references))
    for i, j in np.ndindex(40, 2):
        p, q = references[j].astype(float), variants[i].astype(float)
        assert overlaps.numpy()[i, j] == len(set(p.argsort()[-10:]) & set(q.argsort()[-10:])) / 10
        assert kls.numpy()[i, j] == pytest.approx(entropy(softmax(p), softmax(q)), rel=1e-4)


@pytest.mark.parametrize("scale", [0.01, 1, 40], ids=["small", "large", "past float32"])
def test_overlap_and_kl_hold_in_a_large_vocabulary(scale):
    rng = np.random.default_rng(0)
    references = 5 * rng.normal(size=(3, 1000)).astype(np.float32) - 100
    variants = references[0] + scale * rng.normal(size=(20, 1000)).astype(np.float32)
    variants[::2, -1] = references.max()  # among the words that fill no block
    overlaps, kls = measure_effects(torch.tensor(variants), torch.tensor(references))
    for i, j in np.ndindex(20, 3):
        p, q = references[j].astype(float), variants[i].astype(float)
        assert overlaps.numpy()[i, j] == len(set(p.argsort()[-10:]) & set(q.argsort()[-10:])) / 10
        assert kls.numpy()[i, j] == pytest.approx(entropy(softmax(p), softmax(q)), rel=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom", "mamba", "mixes the batch"])
def test_a_list_of_texts_gets_one_patch_each(family, tokenizer):
    model = tiny_model(family if family in FAMILIES else "llama")
    if family not in FAMILIES:
        find_blocks(model)[1].register_forward_hook(lambda _, inputs, out: out + out.mean())
    texts, layers = ["a box", "The red box is wet, and so on.", "x = 7"], [1, 0, 2]
    vectors = np.random.default_rng(0).normal(size=(3, 32)).astype(np.float32)
    expected = map(partial(one_hooked_forward, model), tokenizer(texts).input_ids, layers, vectors)
    found = llm_bridge.patched_logits(model, tokenizer, texts, layers, vectors)
    np.testing.assert_allclose(found, np.stack(list(expected)), atol=1e-4)
    with pytest.raises(ValueError, match="3 texts but 2 vectors"):
        llm_bridge.patched_logits(model, tokenizer, texts, 1, vectors[:2])
