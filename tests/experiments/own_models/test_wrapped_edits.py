"""A user's module in either framework, against plain hooks on a GPT-2 with the same weights."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from experiments.language_models.steering import FoundSubspace
from llm_bridge.model import HookedModel
from stats import random_basis
from stats.edits import CLEAN, EMBEDDING, Edit, Site, edits_of
from stats.erasure import Eraser
from stats.inputs import Inputs, Search
from stats.wrapped import Shape
from tests.own_modules import Flax, Nano, wrapped
from tests.tiny_models import tiny_model

WIDTH, MARKS = 32, 5
INPUTS = Inputs(
    ids=[[5, 1, 2, 3, 0, 4], [5, 3, 3, 1], [5, 0, 2, 2, 1]],
    marks=[[2, 4], [1], [3, 4]],
    answers=[[1, 2], [0], [3]],
)
SITES = [Site(EMBEDDING), *(Site(at, p) for at in (0, 1) for p in ("attention", "mlp", "block"))]


@pytest.fixture(scope="module")
def gpt2():
    model = tiny_model(vocab_size=6, num_hidden_layers=2, n_inner=48, n_positions=6)
    model.lm_head.bias = torch.nn.Parameter(torch.zeros(6))
    return model


@pytest.fixture(scope="module", params=["torch", "torch with all logits", "flax"])
def model(request, gpt2):
    if request.param == "torch with all logits":
        gpt2.h = gpt2.transformer.h
        return wrapped(gpt2).model(Shape(WIDTH, 6))
    net = Flax(gpt2) if request.param == "flax" else Nano(gpt2)
    return wrapped(net).model(Shape(WIDTH, 5, by_token=True))


def interventions():
    rng = np.random.default_rng(1)
    source, basis = rng.normal(size=(MARKS, WIDTH)), random_basis(3, WIDTH, seed=rng)
    oblique = Eraser(basis, rng.normal(size=(3, WIDTH)) / 3, rng.normal(size=WIDTH))
    some = np.array([True, False, True, False, True])
    return [
        CLEAN,
        *(Edit.swap(site, source, basis) for site in SITES),
        tuple(Edit.erase(site, oblique) for site in SITES),
        (Edit.swap(Site(1, "attention"), source).only_at(some), Edit.steer(Site(0), source[0])),
        (Edit.steer(Site(0, "mlp"), source).only_at(~some), Edit.erase(Site(0, "mlp"), oblique)),
    ]


def module_at(gpt2, site):
    block = gpt2.transformer.h[site.layer]
    by_part = {"block": block, "attention": block.attn.c_proj, "mlp": block.mlp}
    return gpt2.transformer.drop if site.layer == EMBEDDING else by_part[site.part]


def by_plain_hooks(gpt2, inputs, intervention):
    """The answers' scores, their gradient after each edit, and the activations of every site."""
    edits, scores, read = edits_of(intervention), [], {site: [] for site in SITES}
    nudges = [torch.zeros(MARKS, WIDTH, requires_grad=True) for _ in edits]

    def change(hidden, site, text):
        hidden, marks = hidden.clone(), inputs.marks_of([text])
        x = hidden[0, inputs.marks[text]]
        for edit, nudge in zip(edits, nudges, strict=True):
            if edit.site == site:
                own = vars(edit.at_marks(marks))
                arrays = [own[name] for name in ("read", "write", "toward", "shift", "at")]
                r, w, toward, shift, at = (a if a is None else x.new_tensor(a) for a in arrays)
                new = x if toward is None else toward if r is None else x + (toward - x) @ r.T @ w
                new = new + nudge[marks] + (0 if shift is None else shift)
                x = new if at is None else torch.where(at[:, None] > 0, new, x)
        hidden[0, inputs.marks[text]] = x
        read[site].append(x.detach())
        return hidden

    for text, ids in enumerate(inputs.ids):
        with ExitStack() as hooks:
            for site in SITES:
                hook = lambda _, __, out, site=site, text=text: change(out, site, text)  # noqa: E731
                hooks.enter_context(module_at(gpt2, site).register_forward_hook(hook))
            logs = gpt2(torch.tensor([ids])).logits[0, inputs.answering(text)].log_softmax(dim=1)
        scores.append(logs[range(len(logs)), inputs.answers[text]])
    scores = torch.cat(scores)
    slopes = torch.autograd.grad(scores.sum(), nudges) if edits else ()
    return scores.detach(), slopes, {site: torch.cat(rows) for site, rows in read.items()}


def test_edits_reads_and_gradients_match_plain_hooks(model, gpt2):
    """`ask` on the same modules tests them with foils."""
    inputs, each = INPUTS, interventions()
    found, gradients = model.run(inputs, each), model.grad(inputs, each)
    for number, intervention in enumerate(each):
        scores, slopes, activations = by_plain_hooks(gpt2, inputs, intervention)
        alone = model.run(inputs, [intervention]).log_probability[0]
        np.testing.assert_allclose([found.log_probability[number], alone], [scores] * 2, atol=1e-3)
        for ours, theirs in zip(gradients[number], slopes, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
        for site, x in model.read(inputs, SITES, under=intervention).items():
            np.testing.assert_allclose(x, activations[site], atol=1e-3)
    assert len(np.unique(found.log_probability.sum(axis=1).round(3))) == len(each)


def test_flax_runs_its_python_once_for_any_sites(gpt2):
    calls = []

    class Counting(Flax):
        def embed(self, ids):
            calls.append(ids.shape)
            return super().embed(ids)

    wrapped(Counting(gpt2)).model(Shape(WIDTH, 6)).run(INPUTS, interventions()[:-1])
    assert len(calls) == 1


@pytest.mark.parametrize("kind", [Nano, Flax])
def test_a_subspace_steers_and_erases_in_every_call_and_then_lets_go(kind, gpt2):
    basis, ids = random_basis(2, WIDTH), np.array(INPUTS.ids[:1])
    subspace = FoundSubspace(Site(0, "mlp"), basis, {"a": 3 * basis[0], "b": basis[1]})
    net = kind(gpt2)
    net.eval()

    def last(module):
        logits = module(ids if isinstance(module, Flax) else torch.tensor(ids))
        logits = logits if isinstance(module, Flax) else logits[0].detach()
        return np.asarray(logits[0, -1])

    plain = last(net)
    for edited in (lambda model: subspace.steer(model, "a", 2), subspace.erase):
        with edited(wrapped(net)), edited(gpt2):
            np.testing.assert_allclose(last(net), last(gpt2), atol=1e-4)
            assert np.abs(last(net) - plain).max() > 0.01
        assert (last(net) == plain).all()


def test_a_search_finds_what_it_finds_in_the_hugging_face_model(model, gpt2):
    rng = np.random.default_rng(2)
    source, start = rng.normal(size=(MARKS, WIDTH)), rng.normal(size=(WIDTH, 2)) / WIDTH**0.5
    weights, batches = np.array([1.0, 1, 3, 2]), rng.integers(3, size=(5, 2))
    search = Search(Site(0), source, weights, start, batches, 0.05, np.eye(WIDTH))
    (found,), (expected,) = (at.search(INPUTS, search, [2]) for at in (model, HookedModel(gpt2)))
    np.testing.assert_allclose(found.T @ found, expected.T @ expected, atol=2e-3)
    assert np.abs(found.T @ found - start @ np.linalg.pinv(start)).max() > 0.05
