"""Reads, edits and gradients at any position and part, against hooks written out by hand."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from llm_bridge.forward import paths
from llm_bridge.loading.models import find_blocks
from llm_bridge.model import HookedModel
from stats import InputError, random_basis
from stats.edits import EMBEDDING, Edit, Site
from stats.inputs import Inputs
from tests.tiny_models import FAMILIES, NOT_PACKED, VOCAB, tiny_model

DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[
            pytest.mark.gpu,
            pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
        ],
    ),
]
# Each family's projection after the heads, and the module whose output is the MLP's.
MODULES = dict.fromkeys(FAMILIES, ("self_attn.o_proj", "mlp")) | {
    "gpt2": ("attn.c_proj", "mlp"),
    "opt": ("self_attn.out_proj", "fc2"),
    "falcon": ("self_attention.dense", "mlp"),
    "gpt_neox": ("attention.dense", "mlp"),
    "bloom": ("self_attention.dense", "mlp.dense_4h_to_h"),
    "gpt_neo": ("attn.attention.out_proj", "mlp"),
    "lfm2": ("self_attn.out_proj", "feed_forward"),
    "mpt": ("attn.out_proj", "ffn.down_proj"),
}
# The norms that some families apply to what the attention and the MLP write.
NORMS = dict.fromkeys(
    ["gemma2", "gemma3_text", "gemma4_text", "olmo2"],
    ("post_attention_layernorm", "post_feedforward_layernorm"),
) | {"glm4": ("post_self_attn_layernorm", "post_mlp_layernorm")}
BLOCKS = [Site(1), Site(EMBEDDING), Site(2), Site(0)]
PARTS = [Site(1, "mlp"), Site(0, "head", 2), Site(1, "attention"), Site(2, "head", 0)]
PARTS += [Site(2, "mlp"), Site(0, "head", 3)]


def sites_of(family):
    return BLOCKS if family == "mamba" else BLOCKS + PARTS


def width_of(family, site):
    heads = {"deepseek_v3": 6, "gemma4_text": 16 if site.layer == 2 else 8}
    return heads.get(family, 8) if site.part == "head" else 32


def some_inputs(prefix=0):
    """Of unequal lengths. One answer is predicted before its text's first mark."""
    rng = np.random.default_rng(0)
    ids = [rng.integers(1, VOCAB, size=size).tolist() for size in (6, 11, 3, 8, prefix)]
    return Inputs(ids[:4], [[2], [3, 4, 8], [0, 2], [6]], [[5], [6, 7], [8], [9, 9, 4]], ids[4])


@contextmanager
def plain_hook(model, family, site, change):
    """`change` takes and returns one text's `[seq, width]`."""
    block = find_blocks(model)[max(site.layer, 0)]
    projection, mlp = MODULES[family]
    attention, mlp = NORMS.get(family, (projection, mlp))
    scale = 0.3 if family == "granite" and site.part != "block" else 1

    def on_output(module, inputs, output):
        hidden = output if torch.is_tensor(output) else output[0]
        changed = change(scale * hidden.reshape(-1, 32)).view(hidden.shape) / scale
        return changed if torch.is_tensor(output) else (changed, *output[1:])

    def on_input(module, inputs):
        x = inputs[0].clone()
        start = width_of(family, site) * (site.head or 0)
        columns = slice(start, start + width_of(family, site))
        x[0, :, columns] = change(inputs[0][0, :, columns])
        return (x, *inputs[1:])

    path = {"block": "", "mlp": mlp, "attention": attention}.get(site.part, projection)
    module = block.get_submodule(path)
    if site.layer == EMBEDDING or site.part == "head":
        handle = module.register_forward_pre_hook(on_input)
    else:
        handle = module.register_forward_hook(on_output)
    with handle:
        yield


def plain_pass(model, family, inputs, text, site, change):
    """The answers' log-probabilities, with `change` applied to the marked rows."""
    marks = [len(inputs.prefix) + mark for mark in inputs.marks[text]]

    def at_marks(x):
        x = x.clone()
        x[marks] = change(x[marks]).to(x)
        return x

    ids = torch.tensor([[*inputs.prefix, *inputs.ids[text]]], device=model.device)
    with plain_hook(model, family, site, at_marks):
        logits = model(ids, use_cache=False).logits[0]
    answers = inputs.answers[text]
    return logits.log_softmax(dim=1)[range(-len(answers), 0), answers]


def edits_and_formulas(family, marks):
    """Each edit, beside a function of one text's rows and their numbers that should equal it."""
    rng, sites = np.random.default_rng(1), sites_of(family)
    for site in sites:
        width = width_of(family, site)
        source, basis = 3 * rng.normal(size=(marks, width)), random_basis(3, width, seed=rng)
        write, mean = rng.normal(size=(3, width)), rng.normal(size=width)
        yield Edit.swap(site, source), lambda x, at, s=source: s[at]
        yield (
            Edit.swap(site, source, basis),
            lambda x, at, s=source, b=basis: x - x @ b.T @ b + s[at] @ b.T @ b,
        )
        yield (
            Edit(site, basis, write, mean, shift=source),
            lambda x, at, s=source, b=basis, w=write, m=mean: x - (x - m) @ b.T @ w + s[at],
        )
    yield Edit(sites[0]), lambda x, at: x


@torch.no_grad()
def assert_edits_match(model, family, inputs):
    edits, formulas = zip(*edits_and_formulas(family, 7), strict=True)
    hooked = HookedModel(model)
    found = hooked.run(inputs, edits).log_probability
    for edit, formula, row in zip(edits, formulas, found, strict=True):
        expected = []
        for text in range(len(inputs)):

            def change(x, formula=formula, at=inputs.marks_of([text])):  # noqa: B008
                return torch.tensor(formula(x.cpu().numpy(), at))

            expected += plain_pass(model, family, inputs, text, edit.site, change).tolist()
        np.testing.assert_allclose(row, expected, atol=1e-3, err_msg=str(edit.site))
    assert np.abs(found[:-1] - found[-1]).max(axis=1).min() > 0.002
    return hooked.path


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_edits_match_plain_hooks(family, device):
    path = assert_edits_match(tiny_model(family).to(device), family, some_inputs())
    assert path.is_packed == (family not in NOT_PACKED)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_zero_changes_nothing_the_parts_add_up_and_gradients_pass(family, dtype, device):
    model, inputs, sites = tiny_model(family).to(device, dtype), some_inputs(), sites_of(family)
    hooked, tolerance = HookedModel(model), 1e-3 if dtype == torch.float32 else 0.05
    zeros = [Edit.steer(site, np.zeros(width_of(family, site))) for site in sites]
    for marked in (inputs, replace(inputs, marks=[[len(ids) - 1] for ids in inputs.ids])):
        found = hooked.run(marked, [*zeros, Edit(Site(2))]).log_probability
        assert np.abs(found - found[-1]).max() < tolerance
        # Rounding can change a router's choice, and the packed path then fails its check.
        assert hooked.path.is_packed == (family not in NOT_PACKED) or family == "gemma4_text"
    with torch.no_grad():
        plain = [plain_pass(model, family, inputs, at, Site(0), lambda x: x) for at in range(4)]
    np.testing.assert_allclose(found[-1], torch.cat(plain).float().cpu(), atol=3 * tolerance)
    assert all(gradient.any() for gradient in hooked.grad(inputs, [tuple(map(Edit, sites))])[0])
    if family != "mamba":
        wanted = [Site(0), Site(1, "attention"), Site(1, "mlp"), Site(1)]
        *terms, after = hooked.read(inputs, wanted).values()
        assert np.linalg.norm(sum(terms) - after) < tolerance / 4 * np.linalg.norm(after)


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "opt", "bloom", "mamba"])
def test_edits_match_after_a_prefix_and_in_several_calls(family, monkeypatch):
    monkeypatch.setattr(paths, "_COPIED_SLOTS", 40)
    path = assert_edits_match(tiny_model(family), family, some_inputs(prefix=5))
    assert path.is_packed == (family not in ("bloom", "mamba"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("family", "prefix"),
    [*((family, 0) for family in FAMILIES), *((family, 5) for family in list(FAMILIES)[::2])],
)
def test_reads_and_gradients_match_plain_hooks(family, prefix, device):
    model, inputs, sites = tiny_model(family).to(device), some_inputs(prefix), sites_of(family)
    hooked = HookedModel(model)
    read, (found,) = hooked.read(inputs, sites), hooked.grad(inputs, [tuple(map(Edit, sites))])
    gradients = dict(zip(sites, found, strict=True))
    assert all(weights.grad is None and weights.requires_grad for weights in model.parameters())
    for site in sites:
        seen = []
        for text in range(len(inputs)):

            def watch(x, seen=seen):
                seen.append(x.detach().requires_grad_())
                return seen[-1]

            plain_pass(model, family, inputs, text, site, watch).sum().backward(inputs=seen[-1:])
        np.testing.assert_allclose(read[site], torch.cat(seen).detach().cpu(), atol=1e-3)
        expected = torch.cat([x.grad for x in seen]).cpu()
        np.testing.assert_allclose(gradients[site], expected, atol=1e-3, rtol=1e-3)
        assert expected.abs().max() > 1e-3


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", ["gpt2", "gemma2", "bloom"])
def test_foils_and_gradients_under_edits_match_plain_hooks(family, device):
    model, inputs = tiny_model(family).to(device), some_inputs()
    rivals = replace(inputs, answers=[[token + 50 for token in text] for text in inputs.answers])
    hooked, contrasted = HookedModel(model), replace(inputs, foils=rivals.answers)
    shift = np.random.default_rng(0).normal(size=(7, 32))
    edits = [Edit.steer(site, shift) for site in (Site(1), Site(0, "mlp"), Site(0))]
    scores, gradients = hooked.run(contrasted, edits), hooked.grad(contrasted, edits)
    for at, edit in enumerate(edits):
        moved, margins = torch.tensor(shift, device=device, requires_grad=True), []
        for text in range(len(inputs)):

            def steer(x, moved=moved, text=text):
                return x + moved[inputs.marks_of([text])]

            answer, foil = (
                plain_pass(model, family, side, text, edit.site, steer) for side in (inputs, rivals)
            )
            margins.append(answer - foil)
        expected = torch.cat(margins)
        expected.sum().backward(inputs=[moved])
        np.testing.assert_allclose(scores.log_probability[at], expected.detach().cpu(), atol=1e-3)
        assert scores.correct[at].tolist() == (expected > 0).tolist()
        np.testing.assert_allclose(gradients[at][0], moved.grad.cpu(), atol=1e-3)


def test_what_lies_below_an_edit_or_before_its_mark_runs_once():
    model, slots = tiny_model(), []
    hooked, inputs = HookedModel(model), Inputs([range(1, 11)], [[7]], [[5]])
    edits = [Edit.steer(site, np.ones(32)) for site in (Site(2, "mlp"), Site(0), Site(2), Site(0))]
    hooked.run(inputs, edits)  # which also checks the path
    for block in find_blocks(model):
        block.ln_1.register_forward_hook(lambda _, __, output: slots.append(output.shape[1]))
    hooked.run(inputs, edits)
    assert slots == [10, 10 + 2 * 3, 10 + 3 * 3]


@pytest.mark.parametrize(
    ("family", "edit", "cause"),
    [
        ("mamba", Edit(Site(0, "head", 0)), "the part head in MambaBlock"),
        ("mamba", Edit(Site(0, "mlp")), "the part mlp in MambaBlock"),
        ("mamba", Edit(Site(0, "attention")), "the part attention in MambaBlock"),
        ("lfm2", Edit(Site(3, "attention")), "Layer 3 has no attention. Give --layers 0,1,2"),
        ("gpt2", Edit(Site(3)), "layers run from 0 to 2"),
        ("gpt2", Edit(Site(0, "head", 4)), "heads run from 0 to 3"),
        ("gpt2", Edit.swap(Site(0, "head", 1), np.ones(32)), r"head 1 of layer 0 .* \[7, 8\]"),
    ],
)
def test_a_site_or_shape_that_is_not_there_is_refused_by_name(family, edit, cause):
    hooked = HookedModel(tiny_model(family))
    with pytest.raises(InputError, match=cause):
        hooked.run(some_inputs(), [edit])
    if edit.toward is None:
        with pytest.raises(InputError, match=cause):
            hooked.read(some_inputs(), [edit.site])


@pytest.mark.parametrize(
    "make",
    [
        lambda: Site(0.5),
        lambda: Site(-1, "mlp"),
        lambda: Site(0, "head"),
        lambda: Site(0, "mlp", 1),
        lambda: Site(0, "neuron"),
        lambda: Inputs([[1, 2]], [[2]], [[]]),
        lambda: Inputs([[1, 2]], [[1, 0]], [[]]),
        lambda: Inputs([[1]], [[0]], [[1, 2]]),
    ],
)
def test_a_place_that_means_nothing_cannot_be_made(make):
    with pytest.raises(InputError):
        make()
