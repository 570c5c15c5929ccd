"""Few-shot prompts: alignment by offsets, and the packed path against one prompt at a time."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from experiments.rasp.as_text import render
from jax_rasp.tasks import TASKS
from llm_bridge.forward.fewshot import FewShot, PackingCheck, nothing_erased
from llm_bridge.loading.models import find_blocks
from llm_bridge.loading.offsets import align_queries
from stats import InputError, random_basis
from stats.erasure import Eraser
from tests.tiny_models import tiny_model

EXAMPLES = "Input: 1 2\nOutput: 1 2 .\n"


@pytest.fixture(scope="module")
def aligned(tokenizer):
    rng = np.random.default_rng(0)
    rows = [TASKS["copy"].sample(rng, 1, length, 900)[0] for length in (8, 6, 12, 6, 10)]
    return rows, *align_queries(tokenizer, EXAMPLES, [*map(render, rows)])


def test_each_mark_is_the_last_token_of_its_item(aligned, tokenizer):
    rows, prefix, queries = aligned
    assert tokenizer.decode(prefix) == EXAMPLES
    for row, query in zip(rows, queries, strict=True):
        items = [f" {item}" for item in row[len(row) // 2 + 1 : -1]]
        parts = np.split(query.ids, np.array(query.marks) + 1)
        assert [tokenizer.decode(part) for part in parts[1:]] == [*items, " ."]
        assert tokenizer.decode(parts[0]).endswith("\nOutput:")
    assert np.diff(queries[2].marks).max() > 1


def test_a_token_that_spans_two_items_is_refused(tokenizer):
    with pytest.raises(InputError, match="cannot be told apart"):
        align_queries(tokenizer, "", [("a the", [3])])


@torch.no_grad()
def forward(model, ids, edit=lambda hidden: None):
    def hook(block, inputs, output):
        edit((output[0] if isinstance(output, tuple) else output)[0])

    with find_blocks(model)[1].register_forward_hook(hook):
        return model(torch.tensor([ids]), output_hidden_states=True, use_cache=False)


@pytest.mark.parametrize(
    ("family", "packed"), [("gpt2", True), ("llama", True), ("gpt_neo", False), ("bloom", False)]
)
def test_activations_and_erasures_match_one_prompt_at_a_time(aligned, family, packed):
    (_, prefix, queries), model, check = aligned, tiny_model(family), PackingCheck()
    found = FewShot(model, check).activations(prefix, queries, [0, 1])
    assert check.passed == packed
    truth = [
        torch.stack(forward(model, prefix + own.ids).hidden_states[:3], dim=2)[0, len(prefix) :][
            own.marks
        ]
        for own in queries
    ]
    np.testing.assert_allclose(found, torch.cat(truth), atol=1e-4)

    eraser = Eraser(random_basis(12, 32), random_basis(12, 32, seed=1), np.ones(32))
    edits = [nothing_erased(32), (eraser, False), (eraser, True)]

    def greedy(query, eraser, everywhere):
        def erase(hidden):
            places = range(len(query.ids)) if everywhere else query.marks
            rows = [len(prefix) + at for at in places if len(prefix) + at < len(hidden)]
            hidden[rows] = torch.tensor(eraser.erase(hidden[rows].numpy())).float()

        ids = query.ids[: query.marks[0] + 1]
        while len(ids) < len(query.ids):
            ids.append(forward(model, prefix + ids, erase).logits[0, -1].argmax().item())
        return replace(query, ids=ids)

    # Each edit's own greedy answer is the only one that it gets right.
    answered = [greedy(query, *edit) for query in queries[:2] for edit in edits]
    expected = [[greedy(query, *edit) == query for query in answered] for edit in edits]
    assert FewShot(model, check).matches(prefix, answered, 1, edits).tolist() == expected
    assert 6 <= np.sum(expected) < 18
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_prompt_past_the_context_is_refused(aligned):
    runner = FewShot(tiny_model(n_positions=30), PackingCheck())
    with pytest.raises(InputError, match="Lower the shots"):
        runner.activations(*aligned[1:], [0])


def test_queries_are_packed_without_any_examples_too(aligned):
    queries, model, checks = aligned[2], tiny_model("llama"), (PackingCheck(), PackingCheck(False))
    packed, whole = (FewShot(model, check).activations([], queries, [1]) for check in checks)
    assert checks[0].passed
    np.testing.assert_allclose(packed, whole, atol=1e-4)
