import numpy as np
import pytest
import torch

from llm_bridge.forward import kernels
from llm_bridge.forward.paths import Paths
from llm_bridge.last_token import read_last_tokens
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.inputs import Inputs
from tests.llm_bridge.forward.test_patching import patch_last_tokens
from tests.tiny_models import tiny_model


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(
    ("family", "onednn", "count"),
    # GPT-2's three blocks have an activation and four products each. Llama's have seven products.
    [("gpt2", False, 4), ("gpt2", True, 16), ("llama", True, 22)],
)
@torch.no_grad()
def test_the_faster_kernels_give_the_models_own_logits_and_then_leave(
    bias, family, onednn, count, monkeypatch
):
    if onednn and not torch.backends.mkldnn.is_available():
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: onednn)
    monkeypatch.setattr(kernels, "_WORDS_AT_ONCE", 256)
    model, ids = tiny_model(family), torch.arange(80).view(2, 40)
    if bias:
        model.lm_head.bias = torch.nn.Parameter(torch.randn(600))
    with kernels.faster_kernels(model):
        replaced = sum("forward" in vars(module) for module in model.modules())
        found = model(ids).logits
    assert replaced == count
    assert not any("forward" in vars(module) for module in model.modules())
    np.testing.assert_allclose(found, model(ids).logits, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@torch.no_grad()
def test_arranged_weights_keep_to_their_room_and_give_the_same_logits(family, monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    model, ids = tiny_model(family), torch.arange(80).view(2, 40)
    layers = [module for module in model.modules() if kernels._is_plain_on_cpu(module)]
    room = sum(layer.weight.nbytes for layer in layers) / 2
    weights = kernels.ArrangedWeights(room)
    with kernels.faster_kernels(model, weights):
        found = model(ids).logits
    copied = [layer.weight.nbytes for layer in layers if weights.of(layer).is_mkldnn]
    assert room / 2 < sum(copied) <= room
    np.testing.assert_allclose(found, model(ids).logits, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("is_trained", [False, True])
def test_gradients_pass_through_the_faster_kernels(family, is_trained, monkeypatch):
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    model = tiny_model(family).requires_grad_(is_trained)
    x = torch.randn(2, 40, 32, requires_grad=True)
    leaves = [x, *model.get_decoder().parameters()][2:] * is_trained + [x]

    def gradients():
        return torch.autograd.grad(model(inputs_embeds=x).logits.square().mean(), leaves)

    with kernels.faster_kernels(model, kernels.ArrangedWeights(np.inf)):
        found = gradients()
    torch.testing.assert_close(found, gradients(), atol=1e-5, rtol=1e-3)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")
@pytest.mark.parametrize(
    ("processor", "vectors", "expected"),
    [
        ("vendor_id\t: AuthenticAMD", "AVX512", True),
        ("AMD64 Family 25 Model 97 Stepping 2, AuthenticAMD", "AVX512", True),
        ("vendor_id\t: AuthenticAMD", "AVX2", False),
        ("vendor_id\t: GenuineIntel", "AVX512", False),
    ],
)
def test_onednn_is_only_for_amd_with_avx512(processor, vectors, expected, monkeypatch):
    monkeypatch.setattr(kernels, "_describe_processor", lambda: processor)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: vectors)
    assert kernels.prefers_onednn() is expected


def test_a_model_is_checked_again_only_past_what_has_been_checked(monkeypatch):
    checks, truth = [], Paths._truth

    def counted(*given, **named):
        checks.append(1)
        return truth(*given, **named)

    monkeypatch.setattr(Paths, "_truth", counted)
    hooked = HookedModel(tiny_model())
    for length, layers, total in (
        (9, [0, 1], 1),
        (5, [1], 1),
        (12, [1], 2),
        (5, [2], 3),
        (5, [0] * 9, 4),
    ):
        patch_last_tokens(hooked, [[1] * length], layers, np.ones((1, len(layers), 32)))
        assert len(checks) == total


@torch.no_grad()
def test_a_last_block_that_mixes_tokens_after_its_mlp_is_run_whole():
    model, prompts = tiny_model(), [[1, 2, 3], [4, 5]]
    last, seen = model.transformer.h[-1], []
    last.mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    found = read_last_tokens(HookedModel(model), prompts)
    last.register_forward_hook(
        lambda _, __, out: seen.append(out[0] if type(out) is tuple else out)
    )
    model(torch.tensor(prompts[1:]))
    np.testing.assert_allclose(found[1, -1], seen[0][0, -1], atol=1e-4)


@pytest.mark.parametrize(("family", "path"), [("gpt2", "shared_prefix"), ("bloom", None)])
def test_many_texts_with_foils_score_as_a_few_do(family, path):
    ids = np.random.default_rng(0).integers(1, 500, (300, 4)).tolist()
    inputs = Inputs(ids, [[2]] * 300, [[5]] * 300, foils=[[7]] * 300)
    hooked, edits = HookedModel(tiny_model(family)), [Edit(Site(1))]
    few = inputs.take(range(5))
    scores, ((gradients,),) = hooked.run(few, edits).log_probability, hooked.grad(few, edits)
    assert hooked.path is None
    np.testing.assert_allclose(hooked.run(inputs, edits).log_probability[:, :5], scores, atol=1e-4)
    np.testing.assert_allclose(hooked.grad(inputs, edits)[0][0][:5], gradients, atol=1e-4)
    assert (hooked.path and hooked.path.name) == path
