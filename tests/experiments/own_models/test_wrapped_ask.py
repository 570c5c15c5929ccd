"""`ask` on a user's own module: its results, its control, its reuse, and what is refused."""

import numpy as np
import pytest
from flax import nnx
from torch import nn

import subspan
from experiments.language_models.source import Fed
from experiments.own_models.wrapped import WrappedSource
from stats import InputError
from tests import digits
from tests.own_modules import Flax, Nano, wrapped

WORDS = [*"0123]["]
TABLE = digits.table("used", 0)[:120]
OPTIONS = {"parts": "block,attention,mlp", "preset": "smoke"}
KEYS = ["part", "layer", "measure"]


@pytest.fixture(scope="module")
def gpt2(planted_gpt2):
    return planted_gpt2[0]


@pytest.fixture(scope="module")
def expected(planted_gpt2, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("experiments.report.page._save_figures", lambda *arguments: {})
        return subspan.ask(TABLE, *planted_gpt2, out=tmp_path_factory.mktemp("gpt2"), **OPTIONS)


def assert_same_effects(found, expected):
    joint = [each.tables["together"].set_index(["part", "measure"]) for each in (found, expected)]
    assert (joint[0]["value"] - joint[1]["value"]).abs().max(skipna=False) < 0.01
    found, expected = (each.sites.set_index(KEYS)["value"] for each in (found, expected))
    assert set(found.index) == set(expected.index) and expected["block", 0, "shift"] > 0.5
    assert (found - expected).drop("untrained", level="measure").abs().max() < 0.01


def test_a_torch_module_gives_the_effects_of_hugging_face_and_is_left_as_it_came(
    gpt2, expected, tmp_path, without_figures, capsys
):
    net = Nano(gpt2)
    before = {name: weights.clone() for name, weights in net.state_dict().items()}
    result = subspan.ask(TABLE, wrapped(net), WORDS, out=tmp_path, **OPTIONS)
    assert_same_effects(result, expected)
    assert result.verdicts["verdict"].tolist() == expected.verdicts["verdict"].tolist()
    assert "Nano" in result.answer[0]
    assert all(weights.equal(before[name]) for name, weights in net.state_dict().items())
    assert all(weights.requires_grad and weights.grad is None for weights in net.parameters())
    for module in net.modules():
        assert module.training and "forward" not in vars(module)
        assert not (module._forward_hooks or module._forward_pre_hooks)
    capsys.readouterr()
    subspan.ask(TABLE, wrapped(Nano(gpt2)), WORDS, out=tmp_path, **OPTIONS)
    assert "Running" not in capsys.readouterr().err


def test_a_flax_module_does_too(planted_gpt2, expected, tmp_path, without_figures):
    net = Flax(planted_gpt2[0])
    graph = nnx.graphdef(net)
    result = subspan.ask(TABLE, wrapped(net), planted_gpt2[1], out=tmp_path, **OPTIONS)
    assert_same_effects(result, expected)
    assert nnx.graphdef(net) == graph and not net.h[0].mlp.layers[-1].deterministic


@pytest.mark.filterwarnings("ignore")
def test_a_model_of_transformer_lens_does_too(planted_gpt2, expected, tmp_path, without_figures):
    pytest.importorskip("transformer_lens", reason="TransformerLens comes with the extra bench")
    from experiments.tools.bench.peers import _lens_bridge

    gpt2, tokenizer = planted_gpt2
    spelling = digits.digit_tokenizer()
    spelling.add_special_tokens({"bos_token": "[", "eos_token": "]"})
    net = _lens_bridge(gpt2, spelling).eval()
    parts = {"attention": [at.attn for at in net.blocks], "mlp": [at.mlp for at in net.blocks]}
    model = subspan.wrap(net, blocks=net.blocks, **parts)
    assert_same_effects(subspan.ask(TABLE, model, tokenizer, out=tmp_path, **OPTIONS), expected)


def proved(model, words=WORDS, seed=0):
    source = WrappedSource(model, words, "net", seed)
    source.prove([Fed(2, [5, 0, 1, 2, 3, 1, 2, 0, 3, 1, 4, 5], [1])])
    return source


def test_the_control_has_fresh_weights_by_the_seed_and_the_same_buffers(gpt2):
    net = Nano(gpt2)
    one, again, other = (proved(wrapped(net), seed=seed)._control.net for seed in (0, 0, 1))
    for name, weights in one.named_parameters():
        assert weights.equal(again.get_parameter(name))
        if weights.ndim > 1:
            rivals = [each.get_parameter(name).detach().flatten() for each in (one, net, other)]
            assert np.abs(np.corrcoef(rivals)[0, 1:]).max() < 0.3
        else:
            assert (weights == ("ln_" in name and "weight" in name)).all()
    assert one.h[0].attn.visible.equal(net.h[0].attn.visible)
    assert proved(wrapped(net, untrained=one))._control.net is one
    flax = Flax(gpt2)
    fresh = WrappedSource(wrapped(flax), WORDS, "net", 0)._control.net
    assert np.std(fresh.places[...]) == pytest.approx(0.02, rel=0.2)
    assert np.array_equal(flax.places[...], net.places.detach())


def test_the_version_follows_the_weights_the_blocks_the_code_and_the_words(gpt2):
    net, tuned, scaled = Nano(gpt2), Nano(gpt2), Nano(gpt2)
    tuned.places.data[-1, 0] += 1
    scaled.ln_f.register_forward_hook(lambda _, __, x: 2 * x)
    sources = [proved(wrapped(each)) for each in (net, tuned, scaled)]
    sources += [proved(wrapped(net), WORDS[::-1]), proved(wrapped(net, untrained=tuned))]
    sources.append(proved(wrapped(net, mlp=[block.mlp.c_proj for block in net.h])))
    assert len({source.version for source in sources}) == len(sources)


def with_stream(stream):
    return lambda kind: type("Bad", (kind,), {"stream": lambda self, x: stream(*self.h, x)})


def with_blocks_that(returns):
    def make(kind):
        method = "forward" if kind is Nano else "__call__"

        class Bad(kind):
            def __init__(self, gpt2):
                super().__init__(gpt2)
                plain = type(self.h[1])
                call = lambda own, x: returns(x, getattr(plain, method)(own, x))  # noqa: E731
                object.__setattr__(self.h[1], "__class__", type("Block", (plain,), {method: call}))

            def stream(self, x):
                return (x := self.h[0](x)) + self.h[1](x).reshape(x.shape)

        return Bad

    return make


BAD_MODULES = {
    "runs the block of layer 1 before": with_stream(lambda a, b, x: a(b(x))),
    "runs the block of layer 1 2 times": with_stream(lambda a, b, x: b(b(a(x)))),
    "never calls the block of layer 1": with_stream(lambda a, b, x: a(x)),
    "block of layer 0 does not return the residual": with_stream(lambda a, b, x: b(x + a(x))),
    "block of layer 1 does not return the residual": with_blocks_that(lambda x, y: y - x),
    r"layer 1 returns the shape \[33, 48\]": with_blocks_that(lambda x, y: y.reshape(-1, 48)),
    r"layer 0 takes the shape \[11, ": with_stream(lambda a, b, x: b(a(x.swapaxes(0, 1)))),
    "is not causal": with_stream(lambda a, b, x: b(a(x + x[:, -1:]))),
    "different calls or batches": with_stream(lambda a, b, x: b(a(x + x.mean(0)))),
    "change with the length": with_stream(lambda a, b, x: b(a(x * x.shape[1]))),
}


def refusal(model, tmp_path, table=TABLE, words=WORDS, **options):
    with pytest.raises(InputError) as caught:
        subspan.ask(table, model, words, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
    return caught


@pytest.mark.parametrize("message", BAD_MODULES)
def test_a_bad_module_is_refused_before_the_study(message, gpt2, tmp_path):
    table = TABLE.assign(text=[TABLE["text"][0][2:], *TABLE["text"][1:]])
    refusal(wrapped(BAD_MODULES[message](Nano)(gpt2)), tmp_path, table).match(message)


@pytest.mark.parametrize("message", [*BAD_MODULES][4:8:3])
def test_so_is_one_in_flax(message, gpt2):
    with pytest.raises(InputError, match=message):
        proved(wrapped(BAD_MODULES[message](Flax)(gpt2)))


@pytest.mark.parametrize(
    ("message", "head"),
    [
        ("different calls", lambda net, x: net.lm_head(nn.functional.dropout(x))),
        ("logits for one position", lambda net, x: net.lm_head(x.mean(dim=1))),
        ("returns probabilities", lambda net, x: net.lm_head(x).softmax(dim=2)),
        ("in place of its logits", lambda net, x: net.lm_head(x).sum()),
        ("gives only 2 logits", lambda net, x: net.lm_head(x)[..., :2]),
        ("not finite", lambda net, x: net.lm_head(x) / 0),
    ],
)
def test_logits_that_would_mislead_are_refused(message, head, gpt2, tmp_path):
    net = Nano(gpt2)
    net.forward = lambda ids: head(net, net.stream(net.embed(ids)))
    refusal(wrapped(net, untrained=Nano(gpt2)), tmp_path).match(message)


@pytest.mark.parametrize("kind", [Nano, Flax])
def test_a_text_or_a_token_past_the_modules_tables_is_refused_by_its_row(kind, gpt2, tmp_path):
    for ending, size in ((" 1" * 6, "17 tokens"), (" x", "12 tokens with ids up to 6")):
        table = TABLE.assign(text=TABLE["text"].mask(TABLE.index == 3, TABLE["text"] + ending))
        found = refusal(wrapped(kind(gpt2)), tmp_path, table, [*WORDS, "x"])
        found.match(f"cannot run row 3, which has {size}")


def test_mistakes_in_the_call_are_named(gpt2, tmp_path):
    net = Nano(gpt2)
    plain = subspan.wrap(net, blocks=net.h)
    refusal(net, tmp_path).match("through subspan.wrap")
    refusal(plain, tmp_path, parts="mlp").match("without the part mlp")
    refusal(wrapped(net), tmp_path, parts="head").match("no single heads")
    refusal(plain, tmp_path, dtype="bfloat16").match("Leave out --device, --dtype")
    refusal(plain, tmp_path, words=None).match("the list of its words")
    refusal(plain, tmp_path, words=WORDS[:-1]).match(r"text of row 0 has the word '\['")
    refusal(plain, tmp_path, TABLE.assign(foil="no")).match("foil of row 0 has the word 'no'")
    refusal(plain, tmp_path, words=[*WORDS, "0"]).match("the word '0' twice")
    refusal(plain, tmp_path, words=[*WORDS, " "]).match("without spaces")
    refusal(wrapped(net, untrained=net), tmp_path).match("It has the same weights")
    refusal(wrapped(net, mlp=net.h, attention=None), tmp_path).match("before the mlp of layer 0")
    for message, arguments in {
        "blocks must list modules of this Nano": {"blocks": Nano(gpt2).h},
        "mlp must list modules": {"mlp": [net.h[0].mlp]},
        "must be built like Nano": {"untrained": nn.Linear(2, 2)},
    }.items():
        with pytest.raises(InputError, match=message):
            wrapped(net, **arguments)
    with pytest.raises(InputError, match=r"takes a torch\.nn\.Module or"):
        subspan.wrap("gpt2", blocks=[])


def test_a_part_that_returns_the_stream_is_refused(gpt2):
    net = Nano(gpt2)
    for block in net.h:
        block.mlp.register_forward_hook(lambda _, given, update: given[0] + update)
        block.forward = lambda x, block=block: block.mlp(x + block.attn(x))
    with pytest.raises(InputError, match="the mlp of layer 0 returns the whole stream"):
        proved(wrapped(net))
