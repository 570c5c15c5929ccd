"""A model that is not what it seems is run by plain hooks, or refused by name."""

import numpy as np
import pytest
import torch
from torch import nn

from llm_bridge.forward import paths
from llm_bridge.forward.proofs import agreement
from llm_bridge.loading.models import find_blocks
from llm_bridge.model import HookedModel
from stats import InputError
from stats.edits import CLEAN, Edit, Site
from stats.inputs import Inputs
from tests.as_gpt2 import as_gpt2
from tests.llm_bridge.forward.test_sites import some_inputs
from tests.planted import Planted
from tests.tiny_models import ENCODERS, tiny_encoder, tiny_model

PARTS = [Site(1, "attention"), Site(1, "mlp")]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_that_the_structure_hides_shows_under_an_edit_of_zero(dtype, monkeypatch):
    """The marks lie so early that large patches alone would let it pass."""
    monkeypatch.setattr(paths, "why_not_packed", lambda *arguments: None)
    monkeypatch.setattr(agreement, "tolerance", lambda dtype: np.inf)
    hooked = HookedModel(tiny_model("lfm2").to(dtype))
    hooked.run(some_inputs(), [Edit.steer(Site(2), np.zeros(32)), Edit(Site(2))])
    assert "an edit of zero moves" in hooked.path.rejected["shared_prefix"]


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("lfm2", {}, "convolution"),
        ("mamba", {}, "recurrence"),
        ("mpt", {}, "ALiBi"),
        ("bloom", {}, "ALiBi"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("gpt_neo", {"window_size": 256}, "local window"),
    ],
)
def test_the_structure_rules_out_the_packed_path(family, changes, reason):
    hooked = HookedModel(tiny_model(family, **changes).bfloat16())
    hooked.run(some_inputs(), [Edit(Site(0)), CLEAN])
    assert reason in hooked.path.rejected["shared_prefix"]


def scaled_stream():
    model = tiny_model("gemma4_text")
    find_blocks(model)[1].layer_scalar.fill_(0.8)
    return model


def with_a_third_part():
    return tiny_model("gemma4_text", hidden_size_per_layer_input=8, vocab_size_per_layer_input=600)


def with_an_unknown_norm():
    model = tiny_model("llama")
    find_blocks(model)[1].mlp.register_forward_hook(lambda _, inputs, output: 1.25 * output)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [scaled_stream, with_a_third_part, with_an_unknown_norm])
def test_parts_that_do_not_add_up_are_refused_and_the_rest_still_serves(make, dtype):
    hooked = HookedModel(make().to(dtype))
    for site in PARTS:
        with pytest.raises(InputError, match=r"DecoderLayer do not add up to what layer 1"):
            hooked.read(some_inputs(), [site])
        with pytest.raises(InputError, match="do not add up"):
            hooked.run(some_inputs(), [Edit(site)])
    assert len(hooked.read(some_inputs(), [Site(1), Site(1, "head", 0)])) == 2


def test_shared_and_routed_experts_are_one_mlp():
    sizes = {"num_local_experts": 2, "shared_intermediate_size": 16, "residual_multiplier": 0.3}
    model = tiny_model("granitemoeshared", **sizes)
    hooked, inputs = HookedModel(model), some_inputs()
    before, attention, mlp, after = hooked.read(inputs, [Site(0), *PARTS, Site(1)]).values()
    np.testing.assert_allclose(before + attention + mlp, after, atol=1e-4)
    edits = [Edit.swap(PARTS[1], 0 * mlp), Edit.swap(Site(1), before + attention), Edit(Site(1))]
    silenced, expected, clean = hooked.run(inputs, edits).log_probability
    np.testing.assert_allclose(silenced, expected, atol=1e-4)
    assert np.abs(silenced - clean).max() > 0.01


@pytest.mark.parametrize("family", ENCODERS)
def test_parts_add_up_between_the_norms_of_an_encoder(family):
    model, _ = tiny_encoder(family)
    assert len(HookedModel(model).read(some_inputs(), PARTS)) == 2
    last_norm = [at for at in find_blocks(model)[1].modules() if isinstance(at, nn.LayerNorm)][-1]
    last_norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1)
    with pytest.raises(InputError, match="do not add up"):
        HookedModel(model).read(some_inputs(), PARTS)


def test_heads_that_the_configuration_miscounts_are_refused():
    model = tiny_model("llama")
    model.config.num_attention_heads = 2
    with pytest.raises(InputError, match="Cannot divide LlamaAttention into 2 heads"):
        HookedModel(model).read(some_inputs(), [Site(1, "head", 0)])


def test_blocks_that_pass_the_stream_around_their_outputs_are_refused():
    model, outputs = tiny_model("llama"), []
    first, second, _ = find_blocks(model)
    first.register_forward_hook(lambda _, inputs, output: outputs.append(output))
    second.register_forward_pre_hook(lambda _, inputs: outputs[-1])
    with pytest.raises(InputError, match="An edit of layer 0 does not reach the next Llama"):
        HookedModel(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_without_a_backward_pass_are_named(dtype):
    model = tiny_model("mixtral").to(dtype)
    find_blocks(model)[1].mlp.experts.register_forward_hook(lambda _, __, output: output.detach())
    with pytest.raises(InputError, match="No gradient passes through MixtralExperts"):
        HookedModel(model).grad(some_inputs(), [Edit(Site(0))])


@pytest.mark.parametrize("share", [0, 2])
def test_a_wrong_backward_pass_differs_from_finite_differences(share):
    model = tiny_model("llama")
    mlp = find_blocks(model)[1].mlp
    mlp.register_forward_hook(lambda _, __, x: share * x + (1 - share) * x.detach())
    with pytest.raises(InputError, match="differs from finite differences"):
        HookedModel(model).grad(some_inputs(), [Edit(Site(0))])


def test_a_compiled_model_and_inference_mode_give_the_plain_results():
    def results(model):
        hooked, edit = HookedModel(model), Edit.steer(Site(1), np.ones(32))
        scores = hooked.run(some_inputs(), [edit]).log_probability
        return np.r_[scores.ravel(), np.ravel(hooked.grad(some_inputs(), [edit]))]

    expected = results(tiny_model("llama"))
    compiled = torch.compile(tiny_model("llama"), backend="eager")
    with torch.inference_mode():
        np.testing.assert_allclose(results(compiled), expected, atol=1e-5)
        with pytest.raises(InputError, match=r"loaded inside torch\.inference_mode"):
            results(tiny_model("llama"))


def test_a_text_past_the_window_is_not_packed_even_in_a_later_batch():
    model = tiny_model("mistral", sliding_window=450, max_position_embeddings=1024)
    hooked, edits = HookedModel(model), [Edit.steer(Site(0), np.ones(32)), Edit(Site(0))]
    ids = np.random.default_rng(0).integers(600, size=520).tolist()
    hooked.run(Inputs([ids[:400], ids], [[5], [519]], [[7], [7]]), edits)
    assert "window" in hooked.path.rejected["shared_prefix"]


def test_one_intervention_does_without_shortcuts_that_change_its_logits(monkeypatch):
    model, edit = tiny_model("llama"), Edit.steer(Site(0), np.ones(32))
    expected = HookedModel(model).run(some_inputs(), [edit]).log_probability

    def wrong_head(model, weights):
        return model.lm_head.register_forward_hook(lambda *given: given[2].flip(-1))

    monkeypatch.setattr("llm_bridge.forward.paths.faster_kernels", wrong_head)
    found = HookedModel(model).run(some_inputs(), [edit]).log_probability
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_logits_that_overflow_are_refused_for_one_intervention_too():
    model = tiny_model("llama")
    model.model.norm.weight.data[0] = torch.inf
    with pytest.raises(InputError, match="logits are not finite"):
        HookedModel(model).run(some_inputs(), [CLEAN])


def test_rounding_does_not_cost_a_model_whose_logits_tie_its_fast_path():
    planted = Planted(values=15, width=116)
    hooked = HookedModel(as_gpt2(planted.settings.decoder, planted.params()))
    hooked.run(Inputs([[16, 1, 2, 3, 4, 5, 15, 16, 3]], [[7]], [[3, 15]]), [Edit(Site(0)), CLEAN])
    assert hooked.path.is_packed
