"""Interchange on a model whose program is known, and against plain loops."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from experiments.method.interchange.verdicts import FOLLOWING
from experiments.method.intervene import all_correct
from experiments.rasp.examples.as_text import AsText, render
from experiments.rasp.examples.counterfactuals import encode_pairs, swap_pairs
from experiments.rasp.examples.encoding import AsIds
from experiments.rasp.examples.sequences import draw_sequences, regions_studied
from experiments.rasp.method.budget import Budget
from experiments.rasp.method.swap_verdicts import interchange_verdicts
from experiments.rasp.plans.plan import make_plan
from experiments.rasp.report import views
from experiments.run_folder.files import where
from jax_rasp import rasp
from jax_rasp.decoder.train import decoder_builder, initial_snapshot
from jax_rasp.model import FrozenDecoder
from jax_rasp.tasks.data import fitting_rows, token_ids
from jax_rasp.tasks.pairs import Pairing, draw_pairs
from jax_rasp.tasks.regions import REGIONS
from jax_rasp.tasks.task import EOS, lengths_of
from jax_rasp.tasks.tracing import trace_rows
from stats import random_basis
from stats.edits import Edit, Site
from tests.jax_rasp.test_training import hooked_logits
from tests.planted import Planted, subject
from tests.tiny_models import tiny_model

# With many values, a swap that only scrambles the output is seldom right by chance.
planted = Planted(values=15, width=116)


def rival_programs(values, *, with_unread=False):
    """The model computes a + b. This also gets there through a + c, which the model never forms."""

    def program(x):
        a, b, c = (rasp.index_select(x, rasp.full(x, at)) for at in (1, 2, 3))
        if with_unread:
            rasp.named("unread", c)
        mixed = rasp.named("a_plus_c", (rasp.named("a", a) + c) % values)
        return rasp.where(x == rasp.BOS, (mixed - c + b) % values, rasp.full(x, EOS))

    return program


def swapped(model, program, framework="jax", layer=0, pairs=256):
    sizes = {"interchange_pairs": pairs, "interchange_steps": 50, "probe_tokens": 400}
    length = {2: 15, 4: 12, 15: 10}[model.values]  # so that there are enough distinct sequences
    plan = model.plan(program, train_length=length, test_length=length + 1, **sizes)
    budget = Budget(rank_step=16 if model.values > 4 else 4)
    studied = replace(subject(framework, plan, model.params()), layers=[layer], budget=budget)
    probes = {f"{name}/{at}/read": model.basis("a") for name in studied.regions for at in (0, 1)}
    return studied.interchange(probes)


def verdicts(found, exact_match=1):
    table = interchange_verdicts(found.tables, exact_match)
    return {row.variable: (row.interchange, row.interchange_reason) for row in table.itertuples()}


@pytest.fixture(scope="module", params=["jax", "hugging face"])
def found(request):
    program = rival_programs(15, with_unread=True)
    return swapped(planted, program, framework=request.param, pairs=1024)


def test_the_true_variable_is_followed_and_a_rival_stays_near_the_random_baseline(found):
    table = views.interchange(found.tables["interchange"].assign(task="planted")).set_index(
        "variable"
    )
    assert table.loc["a", ["learned", "kept", "longer", "probe", "means"]].min() >= 0.99
    assert table.loc["a", ["best", "layer", "rank"]].tolist() == ["means", 0, 14]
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
    assert verdicts(found)["a"] == ("follows the program", "")
    assert verdicts(found)["a_plus_c"][0] == "does not follow"
    assert verdicts(found)["unread"] == ("not tested", "no pair can change the output")
    assert verdicts(found, 0.2)["a"] == ("not tested", "the model cannot do the task")


@pytest.mark.parametrize("values", [2, 4])
def test_with_few_values_the_true_variable_still_passes_and_its_rival_fails(values):
    said = verdicts(swapped(Planted(values, width=48), rival_programs(values), pairs=512))
    assert said["a"] == ("follows the program", "")
    assert said["a_plus_c"][0] == "does not follow"


def test_the_labels_own_subspace_is_followed_where_the_search_falls_short(monkeypatch):
    monkeypatch.setattr("experiments.rasp.method.swaps._search", lambda *_: [random_basis(1, 48)])
    found = swapped(Planted(4, width=48), rival_programs(4))
    assert where(found.tables["interchange"], variable="a", best=True)["rank"].item() >= 3
    assert verdicts(found)["a"] == ("follows the program", "")
    assert verdicts(found)["a_plus_c"][0] == "does not follow"


def test_a_program_that_differs_only_after_a_wrong_output_token_is_not_followed():
    def program(x):
        a, b = (rasp.index_select(x, rasp.full(x, at)) for at in (1, 2))
        total = (rasp.named("a", a) + b) % 4
        return rasp.where(x == rasp.BOS, total, rasp.where(x == (a + b) % 4, rasp.full(x, EOS), x))

    found = swapped(Planted(4, width=48), program)
    assert found.tables["corruptions"].set_index("corrupted")["agreement"]["output"] == 0
    assert verdicts(found)["a"][0] == "acts as the variable"


def test_a_swap_after_the_last_block_is_only_a_read_out():
    def program(x):
        a, b, c = (rasp.index_select(x, rasp.full(x, at)) for at in (1, 2, 3))
        shifted = rasp.named("sum_plus_c", (a + b + c) % 2)
        return rasp.where(x == rasp.BOS, (shifted - c) % 2, rasp.full(x, EOS))

    found = swapped(Planted(2, width=48), program, layer=1)
    assert verdicts(found)["sum_plus_c"][0] == "read-out only"


def test_a_copy_that_no_weight_reads_earns_nothing(monkeypatch):
    """With a = b = 0 the model writes 0, and would write another value if anything wrote to a's
    subspace. The program claims that it goes by way of c, of which the model has a dead copy."""
    model = Planted(2, width=48, loudness=4)

    def program(x):
        c = rasp.index_select(x, rasp.full(x, 3))
        return rasp.where(x == rasp.BOS, (rasp.named("c", c) != c) * 1, rasp.full(x, EOS))

    def zeros_first(rng, size):
        return [0, 0, *rng.integers(2, size=size + 1)]

    monkeypatch.setattr(model, "sample", zeros_first)
    guarded = swapped(model, program)
    monkeypatch.setattr("experiments.method.interchange.search.varying_axes", lambda x: np.eye(48))
    unguarded = swapped(model, program)
    scores = [
        where(each.tables["interchange"], condition="learned")["accuracy"].max()
        for each in (guarded, unguarded)
    ]
    assert scores[0] < 0.05 < 0.4 < scores[1]
    assert verdicts(guarded)["c"][0] not in FOLLOWING


def pairs_of(task, name, aligned=True):
    pairing = Pairing(REGIONS, aligned, beyond_source=False)
    plan = make_plan(task, "smoke")
    rows, rng = fitting_rows(plan.task, plan.settings.data, 200), np.random.default_rng(0)
    program, items = plan.task.program, plan.settings.data.items
    pairs = draw_pairs(program, name, rows, trace_rows(program, rows), items, 150, rng, pairing)
    return plan, rows, pairs


def test_the_expected_output_of_count_is_that_with_the_sources_end():
    _, rows, pairs = pairs_of("count", "count_end_num")
    lengths, early_ends = lengths_of(rows), 0
    for base, source, wrong, _, _, expected, changed, _ in zip(*pairs, strict=True):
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


def test_only_tokens_that_neither_input_would_write_are_scored_where_the_program_reads():
    plan = make_plan("count", "smoke")
    rows, rng = fitting_rows(plan.task, plan.settings.data, 200), np.random.default_rng(0)
    pairing = Pairing(("later output",), single=True)
    intact = trace_rows(plan.task.program, rows)
    pairs = draw_pairs(plan.task.program, "count_is_end", rows, intact, 218, 100, rng, pairing)
    assert pairs.swapped.sum(axis=1).tolist() == [1] * len(pairs.base) != []
    assert not pairs.swapped[:, :5].any()
    for side in (pairs.base, pairs.source):
        assert (np.roll(rows[side], -1, axis=1) != pairs.expected)[pairs.changed].all()
    _, summary = swap_pairs(plan, AsIds(220), draw_sequences(plan), regions_studied(plan))
    assert summary["note"].tolist() == ["only the output", "", ""]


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
    edits = [Edit.swap(Site(0), vectors, basis), ()]
    correct = all_correct(encoded.base, encoded.outcomes)(frozen, edits)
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


def test_a_weak_search_refutes_nothing_beside_the_labels_subspace_or_a_perfect_control(found):
    def verdict(checks, probe=0.0):
        swaps = found.tables["interchange"].assign(accuracy=probe)
        tables = found.tables | {"interchange_checks": checks, "interchange": swaps}
        return where(interchange_verdicts(tables, 1), variable="a")["interchange"].item()

    checks = found.tables["interchange_checks"]
    failed = checks.assign(passed=False, high=-0.1)
    assert verdict(failed) == "does not follow"
    assert verdict(failed.assign(passed=checks["measure"] == "means")) == "inconclusive"
    assert verdict(failed.assign(baseline=0.95)) == "inconclusive"
    assert verdict(failed, probe=1.0) == "inconclusive"
