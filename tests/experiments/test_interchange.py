"""Interchange on a model whose program is known, and against plain loops."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from experiments.method.controls import Effort
from experiments.method.examples import all_correct
from experiments.method.verdicts import interchange_verdicts
from experiments.rasp.as_text import AsText, render
from experiments.rasp.counterfactuals import encode_pairs
from experiments.rasp.encoding import AsIds
from experiments.rasp.plan import make_plan
from experiments.rasp.report import views
from experiments.resources.language_model import Loaded, ModelSource
from experiments.resources.loading import Loading
from experiments.run_folder.files import where
from jax_rasp import rasp
from jax_rasp.decoder.frozen import FrozenDecoder
from jax_rasp.decoder.train import decoder_builder, initial_snapshot
from jax_rasp.tasks.data import fitting_rows, token_ids
from jax_rasp.tasks.pairs import draw_pairs, is_only_the_output
from jax_rasp.tasks.task import EOS, lengths_of
from jax_rasp.tasks.tracing import trace_rows
from stats import random_basis
from stats.edits import Edit, Site
from tests.jax_rasp.test_training import hooked_logits
from tests.planted import Planted, subject
from tests.tiny_models import tiny_model

# With many values, a swap that only scrambles the output is seldom right by chance.
planted = Planted(values=15, width=116)


def rival_programs(x):
    """The model computes a + b. This also gets there through a + c, which the model never forms."""
    a, b, c = (rasp.index_select(x, rasp.full(x, at)) for at in (1, 2, 3))
    rasp.named("unread", c)
    mixed = rasp.named("a_plus_c", (rasp.named("a", a) + c) % planted.values)
    return rasp.where(x == rasp.BOS, (mixed - c + b) % planted.values, rasp.full(x, EOS))


@pytest.fixture(scope="module", params=["jax", "hugging face"])
def found(request):
    sizes = {"interchange_pairs": 1024, "interchange_steps": 100}
    plan = planted.plan(rival_programs, train_length=10, test_length=11, **sizes)
    probes = {f"{name}/{at}": planted.basis("a") for name in ("a", "a_plus_c") for at in (0, 1)}
    studied = subject(request.param, plan, planted.params())
    if request.param != "jax":  # whose steps are not compiled, so it tries fewer subspaces
        studied = replace(studied, layers=[0], effort=Effort(rank_step=16))
    return studied.interchange(probes)


def test_the_true_variable_is_followed_and_a_rival_stays_near_the_random_baseline(found):
    table = views.interchange(found.tables["interchange"].assign(task="planted")).set_index(
        "variable"
    )
    assert table.loc["a", ["learned", "kept", "longer", "probe"]].min() >= 0.99
    assert table.loc["a", ["layer", "rank"]].tolist() == [0, 16]
    assert table.loc["a", ["random", "whole layer", "untrained", "wrong source"]].max() < 0.15
    best = (
        where(found.tables["interchange"], variable="a_plus_c")
        .groupby("condition")["accuracy"]
        .max()
    )
    assert best["learned"] < best["random"] + 0.1
    overlap = np.linalg.svd(planted.basis("a") @ found.arrays["a/0/16"].T, compute_uv=False)
    assert overlap.mean() > 0.9


def test_verdicts(found):
    def verdicts(exact_match):
        table = interchange_verdicts(
            found.tables["interchange_pairs"], found.tables["interchange_checks"], exact_match
        )
        return {
            row.variable: (row.interchange, row.interchange_reason) for row in table.itertuples()
        }

    assert verdicts(1)["a"] == ("follows the program", "")
    assert verdicts(1)["a_plus_c"][0] == "does not follow"
    assert verdicts(1)["unread"] == ("not tested", "no pair can change the output")
    assert verdicts(0.2)["a"] == ("not tested", "the model cannot do the task")


def pairs_of(task, name, **options):
    plan = make_plan(task, "smoke")
    rows, rng = fitting_rows(plan.task, plan.settings.data, 200), np.random.default_rng(0)
    return (
        plan,
        rows,
        draw_pairs(plan.task.program, name, rows, plan.settings.data.items, 150, rng, **options),
    )


def test_the_expected_output_of_count_is_that_with_the_sources_end():
    _, rows, pairs = pairs_of("count", "count_end_num")
    lengths, early_ends = lengths_of(rows), 0
    for base, source, wrong, _, expected, changed, _ in zip(*pairs, strict=True):
        reach = min(lengths[[base, source]]) - 1
        assert lengths[wrong] > reach
        tokens = rows[base, 5:reach]
        written = [EOS if token == rows[source, 2] else token + 1 for token in tokens]
        assert expected[5:reach].tolist() == written
        moved = [
            at for at, token in enumerate(written, 5) if token not in (rows[base, at + 1], 218)
        ]
        assert np.flatnonzero(changed).tolist() == moved != []
        early_ends += EOS in expected[changed]
    assert early_ends > 0.1 * len(pairs.base) > 10


def test_an_intermediate_that_is_only_the_output_is_told_from_one_that_is_not():
    for task, name, only in (("sort", "sort", True), ("count", "count_is_end", False)):
        plan = make_plan(task, "smoke")
        rows = fitting_rows(plan.task, plan.settings.data, 200)
        assert is_only_the_output(trace_rows(plan.task.program, rows), name, rows) == only


def test_a_swap_equals_an_edit_of_one_whole_forward_pass():
    assert len(pairs_of("dedup", "dedup_target_rank")[2].base) == 0
    plan, rows, pairs = pairs_of("dedup", "dedup_target_rank", aligned=False)
    settings, basis = plan.settings, random_basis(5, plan.settings.decoder.width)
    params = initial_snapshot(settings).params
    ids = jnp.asarray(token_ids(rows, settings.data.vocab_size))
    model = decoder_builder(settings.decoder)(params)
    source = model(ids[pairs.source]).layers[0]

    def edit(layer, x):
        return x + pairs.swapped[..., None] * ((source - x) @ basis.T @ basis) * (layer == 0)

    written = np.asarray(hooked_logits(model, ids[pairs.base], edit).argmax(axis=-1))
    pairs = pairs._replace(expected=written)
    encoded = encode_pairs(AsIds(100), rows, pairs, items=100)
    frozen = FrozenDecoder(settings.decoder, params)
    vectors = frozen.read(encoded.source, [Site(0)])[Site(0)]
    scores = frozen.run(encoded.base, [Edit.swap(Site(0), vectors, basis), Edit(Site(0))])
    correct = all_correct(scores, encoded.outcomes, len(encoded.units))
    same, unswapped = correct[:, encoded.changed | encoded.kept].mean(axis=1)
    assert same > 0.999
    assert unswapped < 0.9


def test_an_item_of_several_tokens_is_fed_and_scored_whole_after_the_bases_own_text(tokenizer):
    _, rows, pairs = pairs_of("count", "count_start_num")
    pairs = type(pairs)(*(column[:6] for column in pairs))
    source = ModelSource(Loaded(tiny_model(), tokenizer, "tiny"), Loading(), seed=0)
    encoded = encode_pairs(AsText(source, "Example.\n"), rows, pairs, items=218)
    places = np.argwhere(pairs.changed | pairs.kept)
    assert len(encoded.base) == len(places) and max(map(len, encoded.base.answers)) > 1
    assert encoded.outcomes.tolist() == encoded.base.text_of_answer.tolist()
    for text, (pair, position) in enumerate(places):
        item = pairs.expected[pair, position]
        written = " ." if item == EOS else f" {item}"
        assert tokenizer.decode(encoded.base.answers[text]) == written
        for inputs, row, rest in (
            (encoded.base, pairs.base[pair], encoded.base.answers[text][:-1]),
            (encoded.source, pairs.source[pair], []),
        ):
            whole, ends = render(rows[row])
            up_to_marks = [inputs.ids[text][: mark + 1] for mark in inputs.marks[text]]
            assert tokenizer.batch_decode(up_to_marks) == [whole[:e] for e in ends[: position + 1]]
            assert list(inputs.ids[text]) == [*up_to_marks[-1], *rest]
