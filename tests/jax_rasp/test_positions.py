"""Each position encoding against attention written out in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from experiments.rasp.plans.plan import make_plan
from jax_rasp.decoder.precision import Precision
from jax_rasp.decoder.settings import POSITION_ENCODINGS
from jax_rasp.decoder.train import decoder_builder, initial_params
from stats.errors import InputError

IDS = np.array([[5, 1, 7, 7, 2, 9, 3]])


def plan_with(encoding, **changes):
    return make_plan("sort", "smoke", {"position_encoding": encoding, "depth": "1", **changes})


def large_weights(settings):
    """The first weights are so small that attention is nearly uniform."""
    rng, shapes = np.random.default_rng(0), jax.eval_shape(lambda: initial_params(settings))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype(np.float32), shapes)


def plain_attention(params, encoding):
    block, x = params["blocks"]["0"], params["tokens"]["embedding"][IDS[0]].astype(float)
    if encoding == "learned":
        x += params["positions"]["embedding"][: len(x)]
    x = (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True)
    x = x * block["attention_norm"]["scale"] + block["attention_norm"]["bias"]
    qkv = (x @ block["qkv"]["kernel"] + block["qkv"]["bias"]).reshape(len(x), 3, 2, 8)
    scores = np.full((2, len(x), len(x)), -np.inf)
    for head, to, back in np.ndindex(scores.shape):
        if back > to:
            continue
        query, key = (v[:4] + 1j * v[4:] for v in (qkv[to, 0, head], qkv[back, 1, head]))
        if encoding == "rope":
            query = query * np.exp(1j * (to - back) * np.array([1, 0.1, 0.01, 0.001]))
        scores[head, to, back] = np.vdot(key, query).real / 8**0.5
        if encoding == "alibi":
            scores[head, to, back] -= (to - back) / (16, 256)[head]
    return softmax(scores, axis=2)


@pytest.mark.parametrize("encoding", POSITION_ENCODINGS)
def test_attention_equals_a_plain_loop(encoding):
    settings = plan_with(encoding).settings
    params = large_weights(settings)

    def attention(params):
        model = decoder_builder(settings.decoder)(params)
        return model.blocks[0].attention(model.embed(IDS))[0]

    expected = plain_attention(params, encoding)
    np.testing.assert_allclose(jax.jit(attention)(params), expected, atol=1e-4)


@pytest.mark.parametrize("encoding", POSITION_ENCODINGS)
def test_one_block_sees_the_order_of_earlier_tokens_unless_it_has_no_encoding(encoding):
    settings = plan_with(encoding).settings
    forward = jax.jit(lambda params, ids: decoder_builder(settings.decoder)(params)(ids).logits)
    both = np.vstack([IDS, IDS[:, [5, 4, 3, 2, 1, 0, 6]]])
    first, second = forward(large_weights(settings), both)[:, -1]
    assert np.allclose(first, second, atol=1e-4) == (encoding == "none")


def test_fused_attention_rotates_too():
    settings = plan_with("rope").settings

    def logits(precision):
        build = decoder_builder(settings.decoder, precision)
        return jax.jit(lambda params: build(params)(IDS).logits)(large_weights(settings))

    np.testing.assert_allclose(logits(Precision(fused="xla")), logits(Precision()), atol=1e-4)


def test_one_seed_gives_every_encoding_the_same_other_weights():
    learned, alibi = (
        jax.jit(lambda name=name: initial_params(plan_with(name).settings))()
        for name in ("learned", "alibi")
    )
    del learned["positions"]
    jax.tree.map(np.testing.assert_array_equal, learned, alibi)


def test_the_encoding_enters_the_stage():
    recorded = {name: plan_with(name).stage("train", "cpu") for name in ("learned", "RoPE")}
    assert recorded["learned"].settings["position_encoding"] == "learned"
    assert recorded["RoPE"].settings["position_encoding"] == "rope"


@pytest.mark.parametrize(
    ("encoding", "changes", "cause"),
    [("sine", {}, "learned, none, rope, alibi"), ("rope", {"width": "18"}, "twice the heads")],
)
def test_an_impossible_encoding_is_refused(encoding, changes, cause):
    with pytest.raises(InputError, match=cause):
        plan_with(encoding, **changes)
