"""A scrub starts each read from the one before. A new model for each read is its slow twin."""

import numpy as np
import pytest
import torch

from experiments.method.together import erasing, scrub
from llm_bridge.model import HookedModel
from stats.edits import Edit, Site
from stats.erasure import Eraser
from stats.inputs import Inputs
from tests.tiny_models import tiny_model

DEPTH = 6
INPUTS = Inputs(
    [[5, 1, 2, 3, 9, 4], [5, 3, 8, 1], [7, 0, 2, 2, 1]], [[2, 4], [1], [3, 4]], [[]] * 3
)
MARKED = {"some": np.array([True, False, True, True, True])}


def scrubbed(module, part, inputs=INPUTS):
    """Check each read against a plain one. This gives the model, and its runs of the first MLP."""
    model, sites, seen, runs = HookedModel(module), [Site(at, part) for at in range(DEPTH)], [], []

    def fit(_, x):
        seen.append(x)
        return Eraser.along(x[:1] / np.linalg.norm(x[0]), x.mean(axis=0))

    model.read(inputs, sites[:1])  # the proofs run once
    with model.sites.module(Site(0, "mlp")).register_forward_hook(
        lambda _, args, __: runs.append(args[0].shape[:-1].numel())
    ):
        erasures = scrub(model, inputs, MARKED, sites, fit)
    for layer, site in enumerate(sites):
        plain = HookedModel(module).read(inputs, [site], under=erasing(erasures[:layer], MARKED))
        np.testing.assert_allclose(seen[layer], plain[site][MARKED["some"]], atol=1e-4)
    return model, runs


@pytest.mark.parametrize(
    ("family", "part"), [("gpt2", "block"), ("llama", "mlp"), ("bloom", "attention")]
)
def test_the_low_layers_do_not_run_again_for_every_read(family, part):
    model, runs = scrubbed(tiny_model(family, num_hidden_layers=DEPTH), part)
    assert model.resuming.is_right
    assert sum(tokens > len(INPUTS.ids[0]) for tokens in runs) in (1, 2)


def test_texts_after_a_prefix_resume_too():
    inputs = Inputs(INPUTS.ids, INPUTS.marks, INPUTS.answers, prefix=[4, 4, 6])
    assert scrubbed(tiny_model(num_hidden_layers=DEPTH), "block", inputs)[0].resuming.is_right


def test_a_model_whose_blocks_hand_on_more_than_the_stream_is_read_plainly():
    module, handed = tiny_model(num_hidden_layers=DEPTH), []
    blocks = module.transformer.h
    blocks[1].register_forward_hook(lambda _, __, output: handed.append(output))
    blocks[4].register_forward_hook(lambda _, __, output: output + handed.pop())
    assert not scrubbed(module, "block")[0].resuming.is_right


def test_a_batch_that_is_halved_keeps_the_lower_edits():
    module, rng = tiny_model(num_hidden_layers=DEPTH), np.random.default_rng(0)
    edits = tuple(Edit.steer(Site(layer), 5 * rng.normal(size=32)) for layer in range(3))
    model = HookedModel(module)

    def top_of_scrub():
        for layer in (1, 2, 3):
            found = model.read(INPUTS, [Site(layer)], under=edits[:layer])
        return found[Site(3)]

    def run_out(_, arguments):
        if len(arguments[0]) == len(INPUTS):
            raise torch.OutOfMemoryError

    whole = top_of_scrub()
    module.transformer.h[3].ln_1.register_forward_pre_hook(run_out)
    np.testing.assert_allclose(top_of_scrub(), whole, atol=1e-4)
