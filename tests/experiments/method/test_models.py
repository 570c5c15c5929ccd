"""Both kinds of model with the same weights: against plain hooks, and their trips to a device."""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from experiments.method.interchange.tables import Swap
from experiments.method.pairs import Counterfactuals
from experiments.method.together import erasing, scrub
from experiments.rasp.method import swaps
from experiments.rasp.method.use import score_erasures
from jax_rasp.decoder.train import initial_snapshot
from jax_rasp.model import FrozenDecoder
from llm_bridge.model import HookedModel
from stats import random_basis
from stats.edits import CLEAN, EMBEDDING, Edit, Site, edits_of
from stats.erasure import Eraser
from stats.inputs import Inputs
from tests.as_gpt2 import as_gpt2
from tests.planted import Planted

WIDTH, MARKS = 48, 5
INPUTS = Inputs(
    ids=[[5, 1, 2, 3, 0, 4], [5, 3, 3, 1], [5, 0, 2, 2, 1]],
    marks=[[2, 4], [1], [3, 4]],
    answers=[[1, 2], [0], [3]],
)
WITH_FOILS = replace(INPUTS, foils=[[0, 3], [2], [1]])


@pytest.fixture(scope="module")
def weights():
    settings, rng = Planted(values=4, width=WIDTH).settings, np.random.default_rng(0)
    params = jax.tree.map(
        lambda w: w + rng.normal(0, 0.15, w.shape).astype(w.dtype),
        initial_snapshot(settings).params,
    )
    return settings.decoder, params


@pytest.fixture(scope="module", params=["jax", "hugging face"])
def model(request, weights):
    return FrozenDecoder(*weights) if request.param == "jax" else HookedModel(as_gpt2(*weights))


def interventions():
    rng = np.random.default_rng(1)
    source, basis = rng.normal(size=(MARKS, WIDTH)), random_basis(3, WIDTH, seed=rng)
    oblique = Eraser(basis, rng.normal(size=(3, WIDTH)) / 3, rng.normal(size=WIDTH))
    some, steer = np.array([True, False, True, False, True]), Edit.steer(Site(1), source[0])
    return [
        (Edit.erase(Site(0), oblique), Edit.swap(Site(1), source, basis[:2])),
        CLEAN,
        (
            Edit.swap(Site(0), source).only_at(some),
            Edit.swap(Site(0), source, basis).only_at(~some),
        ),
        (
            steer,
            Edit.erase(Site(1), oblique),
            Edit.steer(Site(EMBEDDING), source / 4).only_at(some),
        ),
        steer,
    ]


def by_plain_hooks(gpt2, inputs, intervention, streams=None):
    """The answers' scores, and their gradient after each edit. `streams` collects each layer's
    activations at the marks."""
    edits, scores = edits_of(intervention), []
    nudges = [torch.zeros(MARKS, WIDTH, requires_grad=True) for _ in edits]
    for text, ids in enumerate(inputs.ids):

        def change(hidden, edit, nudge, text=text):
            hidden = hidden.clone()
            for position, mark in zip(inputs.marks[text], inputs.marks_of([text]), strict=True):
                own = edit.at_marks([mark])
                if own.at is None or own.at.all():
                    x = hidden[0, position].clone()
                    read, write, toward, shift = (
                        None if each is None else torch.tensor(each).float()
                        for each in (own.read, own.write, own.toward, own.shift)
                    )
                    if toward is not None:
                        x = toward if read is None else x + (toward - x) @ read.T @ write
                    hidden[0, position] = x + nudge[mark] + (0 if shift is None else shift)
            return hidden

        with ExitStack() as hooks:
            for edit, nudge in zip(edits, nudges, strict=True):
                module = [gpt2.transformer.drop, *gpt2.transformer.h][edit.site.layer + 1]
                hook = lambda _, __, out, edit=edit, nudge=nudge: change(out, edit, nudge)  # noqa: E731
                hooks.enter_context(module.register_forward_hook(hook))
            for layer, kept in (streams or {}).items():
                keep = lambda _, __, out, kept=kept, at=inputs.marks[text]: kept.extend(out[0, at])  # noqa: E731
                module = [gpt2.transformer.drop, *gpt2.transformer.h][layer + 1]
                hooks.enter_context(module.register_forward_hook(keep))
            logs = gpt2(torch.tensor([ids])).logits[0, inputs.answering(text)].log_softmax(dim=1)
        rows = range(len(logs))
        against = logs[rows, inputs.foils[text]] if inputs.foils else 0
        scores.append(logs[rows, inputs.answers[text]] - against)
    scores = torch.cat(scores)
    return scores.detach(), torch.autograd.grad(scores.sum(), nudges) if edits else ()


@pytest.mark.parametrize("inputs", [INPUTS, WITH_FOILS], ids=["answers", "foils"])
def test_joint_edits_and_their_gradients_match_plain_hooks(model, weights, inputs):
    gpt2, each = as_gpt2(*weights), interventions()
    found, gradients = model.run(inputs, each), model.grad(inputs, each)
    for number, intervention in enumerate(each):
        scores, slopes = by_plain_hooks(gpt2, inputs, intervention)
        alone = model.run(inputs, [intervention]).log_probability[0]
        np.testing.assert_allclose([found.log_probability[number], alone], [scores] * 2, atol=1e-3)
        assert len(gradients[number]) == len(slopes)
        for ours, theirs in zip(gradients[number], slopes, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3)
    assert len(np.unique(found.log_probability.sum(axis=1).round(2))) == len(each)
    assert (found.correct == (found.likeliest == inputs.expected)).all()


def read_by_plain_hooks(gpt2, intervention, site):
    streams = {site.layer: []}
    by_plain_hooks(gpt2, INPUTS, intervention, streams)
    return torch.stack(streams[site.layer]).detach().numpy()


def test_activations_under_joint_edits_match_plain_hooks(model, weights):
    gpt2, sites = as_gpt2(*weights), [Site(layer) for layer in range(EMBEDDING, model.depth)]
    for intervention in interventions():
        for site, x in model.read(INPUTS, sites, under=intervention).items():
            np.testing.assert_allclose(x, read_by_plain_hooks(gpt2, intervention, site), atol=1e-3)


def test_each_eraser_of_a_scrub_is_fitted_on_what_the_lower_ones_leave(model, weights):
    gpt2, sites = as_gpt2(*weights), [Site(layer) for layer in range(EMBEDDING, model.depth)]
    first = np.array([True, False, True, True, False])
    marked = {"first": first, "second": ~first}

    def fit(_, x):
        difference = x[:1] - x[1:].mean(axis=0)
        return Eraser.along(difference / np.linalg.norm(difference), x.mean(axis=0))

    by_hand = ()
    for site in sites:
        x = read_by_plain_hooks(gpt2, by_hand, site)
        by_hand += tuple(Edit.erase(site, fit("", x[at])).only_at(at) for at in marked.values())
    edits = erasing(scrub(model, INPUTS, marked, sites, fit), marked)
    scrubbed, clean = model.run(INPUTS, [edits, CLEAN]).log_probability
    np.testing.assert_allclose(scrubbed, by_plain_hooks(gpt2, INPUTS, by_hand)[0], atol=1e-3)
    assert np.abs(scrubbed - clean).max() > 0.05


class CountingWaits(TorchFunctionMode):
    """Any way of getting a tensor's values would wait for a GPU."""

    def __init__(self, trips):
        super().__init__()
        self._trips = trips

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in ("item", "tolist", "numpy", "__bool__"):
            self._trips["waits"] += 1
        return function(*args, **(kwargs or {}))


@contextmanager
def counting_trips():
    """A CPU reports none, so each framework's two functions for them are counted. JAX refuses any
    other transfer inside."""
    trips = Counter()

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_name in ("to_device", "to_host"):
            trips[frame.f_code.co_name] += 1

    sys.setprofile(count)
    jax.config.update("jax_transfer_guard", "disallow")
    try:
        with CountingWaits(trips):
            yield trips
    finally:
        sys.setprofile(None)
        jax.config.update("jax_transfer_guard", "allow")


def erase(model, bases):
    score_erasures(model, INPUTS, 0, {"random": list(map(Eraser.along, bases))})


def swap(model, bases):
    flags = np.ones(4, bool)
    pairs = Counterfactuals(
        base=INPUTS,
        source=INPUTS,
        wrong_source=INPUTS,
        outcomes=np.arange(4),
        changed=flags,
        kept=~flags,
        units=np.arange(4),
    )
    swaps._score(model, Site(0), {"test": pairs}, {Swap(0, 2, "learned"): bases}, {})


@pytest.mark.parametrize("stage", [swap, erase])
def test_the_trips_to_the_device_do_not_grow_with_the_edits(model, stage):
    bases, trips = [random_basis(2, WIDTH, seed=seed) for seed in range(400)], {}
    stage(model, bases)  # a fast path is checked once
    for count in (4, 40, 400):
        with counting_trips() as trips[count]:
            stage(model, bases[:count])
    assert trips[4] == trips[40]
    assert trips[4]["to_device"] > 0
    # So many edits take several passes of a language model. Each is sent its tokens and its edits,
    # but the host waits for none of them.
    assert trips[400]["to_host"] == trips[4]["to_host"] == (2 if stage is swap else 1)
    assert trips[400]["waits"] == trips[4]["waits"]
