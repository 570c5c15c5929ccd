from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist
from scipy.special import expit, log_softmax

from experiments.rasp.presets import make_settings
from jax_rasp.decoder import checkpoint
from jax_rasp.decoder.evaluate import exact_match_by_length, matches
from jax_rasp.decoder.frozen import Erasure, FrozenDecoder
from jax_rasp.decoder.model import EMBEDDING, stick_breaking_weights
from jax_rasp.decoder.optimizer import make_optimizer, orthogonalise
from jax_rasp.decoder.train import (
    decoder_builder,
    initial_snapshot,
    learning_rate_schedule,
    output_loss,
    train,
)
from jax_rasp.tasks import TASKS, data
from stats.erasure import Eraser

TASK = TASKS["sort"]
# Trained only part of the way, so that it gets some sequences right and some wrong.
_CHANGES = {"vocab_size": 14, "train_length": 12, "test_length": 18, "positions": 20, "width": 32}
_CHANGES |= {"steps": 200, "checkpoint_every": 70, "test_samples": 21}
SETTINGS = make_settings("sort", "smoke", {name: str(value) for name, value in _CHANGES.items()})


@pytest.fixture(scope="module")
def snapshots():
    taken = []
    train(TASK, SETTINGS, on_checkpoint=taken.append)
    return taken


@pytest.fixture(scope="module")
def model(snapshots):
    return decoder_builder(SETTINGS)(jax.device_put(snapshots[-1].params))


def test_training_lowers_the_loss(snapshots):
    assert [snapshot.step for snapshot in snapshots] == [70, 140, 200]
    losses = snapshots[-1].losses
    assert losses[0] == pytest.approx(np.log(14), abs=0.1)
    assert losses[-10:].mean() < 0.5


def test_training_resumed_from_disk_ends_with_the_same_weights(snapshots, tmp_path):
    assert checkpoint.restore(tmp_path / "none", SETTINGS) is None
    checkpoint.save(tmp_path, snapshots[0])
    resumed = train(TASK, SETTINGS, checkpoint.restore(tmp_path, SETTINGS))
    jax.tree.map(np.testing.assert_array_equal, vars(resumed), vars(snapshots[-1]))


def test_a_checkpoint_is_never_skipped_or_half_read(snapshots, tmp_path):
    checkpoint.save(tmp_path, snapshots[0])
    with pytest.raises(FileExistsError):
        checkpoint.save(tmp_path, snapshots[0])
    for file in tmp_path.glob("**/d/*"):
        file.write_bytes(b"cut short")
    with pytest.raises(ValueError, match="damaged"):
        checkpoint.restore(tmp_path, SETTINGS)


def greedy_matches(forward, rows):
    """Decode for real, feeding each chosen token back in, with the true output blanked out."""
    ids, start = data.token_ids(rows, SETTINGS.vocab_size), rows.shape[1] // 2 + 1
    written = np.zeros((SETTINGS.test_samples, SETTINGS.test_length), dtype=np.int32)
    written[: len(ids), :start] = ids[:, :start]
    for position in range(start, ids.shape[1]):
        written[:, position] = np.asarray(forward(written))[:, position - 1].argmax(axis=-1)
    return (written[: len(ids), : ids.shape[1]] == ids).all(axis=1)


def test_teacher_forced_exact_match_equals_greedy_decoding(snapshots, model):
    forward = jax.jit(lambda ids: model(ids).logits)
    scores = [s for s in exact_match_by_length(TASK, SETTINGS, snapshots[-1].params) if s.n]
    for score in scores:
        decoded = greedy_matches(forward, data.unseen_rows(TASK, SETTINGS, score.length))
        assert (score.correct, score.n) == (decoded.sum(), len(decoded))
    assert sum(0 < score.correct < score.n for score in scores) >= 2


def test_they_agree_under_an_edit_too(model):
    def edit(layer, residual):
        return residual.at[..., :6].set(0) if layer == 0 else residual

    rows = data.unseen_rows(TASK, SETTINGS, 12)
    decoded = greedy_matches(jax.jit(lambda ids: model(ids, edit=edit).logits), rows)
    forced = jax.jit(lambda batch: matches(model, batch, edit))(data.as_batch(rows, 14))
    assert forced.tolist() == decoded.tolist()
    assert 0 < decoded.sum() < len(decoded)


def test_erasing_from_a_cached_layer_equals_an_edited_forward_pass(snapshots, model, caplog):
    rows = data.unseen_set(TASK, SETTINGS, dict.fromkeys([10, 16, 12], slice(21)))
    batch, frozen = data.as_batch(rows, 14), FrozenDecoder(SETTINGS, snapshots[-1].params)
    forward = jax.jit(lambda ids: model(ids))(batch.inputs)
    plain = np.stack([forward.embedding, *forward.layers], axis=2)[batch.scored]
    np.testing.assert_allclose(frozen.activations(rows), plain, atol=1e-5)

    rng = np.random.default_rng(0)
    eraser = Eraser(*rng.normal(0, 0.18, size=(2, 6, 32)), rng.normal(0, 0.2, size=32))

    @jax.jit
    def slow(everywhere):
        def edit(layer, x):
            erased = x - (x - eraser.mean) @ eraser.read.T @ eraser.write
            return jnp.where((layer == 0) & (batch.scored | everywhere)[..., None], erased, x)

        return matches(model, batch, edit)

    fast = frozen.matches(rows, 0, [Erasure(eraser, False), Erasure(eraser, True)])
    assert fast.tolist() == [slow(False).tolist(), slow(True).tolist()]
    assert 0 < fast[1].sum() != fast[0].sum()

    with jax.log_compiles():
        frozen.matches(rows, 0, [Erasure(eraser.top(rank)) for rank in range(5)])
        assert "Compiling" not in caplog.text
        frozen.matches(rows, 1, [Erasure(eraser)])
        assert "Compiling" in caplog.text


def test_stick_breaking_is_a_product_going_back_from_the_query():
    scores, expected = np.random.default_rng(0).normal(0, 3, (6, 6)), np.zeros((6, 6))
    for query in range(6):
        left = 1.0
        for key in reversed(range(query)):
            expected[query, key] = left * expit(scores[query, key])
            left -= expected[query, key]
    np.testing.assert_allclose(jax.jit(stick_breaking_weights)(scores), expected, atol=1e-5)


def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_their_values():
    left, values, right = np.linalg.svd(np.random.default_rng(0).normal(size=(12, 5)), False)
    inner = left.T @ np.asarray(jax.jit(orthogonalise)(left * values**3 @ right)) @ right.T
    np.testing.assert_allclose(inner, np.eye(5), atol=0.33)
    np.testing.assert_allclose(inner - np.diag(np.diag(inner)), 0, atol=1e-4)


def test_spread_tokens_are_equally_long_and_less_alike():
    def tokens(spread):
        settings = replace(SETTINGS, vocab_size=100, spread_tokens=spread)
        return np.asarray(initial_snapshot(settings).params["tokens"]["embedding"])

    plain, spread = tokens(False), tokens(True)
    np.testing.assert_allclose(np.linalg.norm(spread, axis=1), 0.3 * 32**0.5, rtol=0.05)
    nearest = [np.abs(1 - pdist(own, "cosine")).max() for own in (plain, spread)]
    assert nearest[1] < 0.5 * nearest[0]


def test_position_decay_and_fixed_tokens_touch_only_their_tables(snapshots):
    params = snapshots[0].params

    def update(**changes):
        optimizer = make_optimizer(replace(SETTINGS, warmup=0.0, **changes))
        return jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p)[0])(params)

    plain, changed = update(), update(position_decay=2.0, fixed_tokens=True)
    extra = changed["positions"]["embedding"] - plain["positions"]["embedding"]
    np.testing.assert_allclose(extra, -3e-3 * 2 * params["positions"]["embedding"], atol=1e-7)
    assert plain["tokens"]["embedding"].any() and not changed["tokens"]["embedding"].any()
    np.testing.assert_array_equal(changed["head"]["kernel"], plain["head"]["kernel"])


def test_a_position_gap_falls_between_input_and_output():
    batch = next(data.training_batches(TASK, replace(SETTINGS, position_gaps=0.5)))
    jumps = np.diff(batch.positions) % SETTINGS.positions != 1
    assert 5 < jumps.sum() < 27
    assert (batch.inputs[:, 1:][jumps] == SETTINGS.vocab_size - 1).all()


@pytest.mark.parametrize(
    "changes", [{}, {"stick_breaking": True, "length_scaling": True, "matching_head": True}]
)
def test_no_position_has_a_gradient_from_a_later_one(snapshots, changes):
    model = decoder_builder(replace(SETTINGS, **changes))(jax.device_put(snapshots[-1].params))
    ids = jnp.arange(8)[None]

    def logits(nudge):
        edited = model(ids, edit=lambda layer, x: x + nudge if layer == EMBEDDING else x)
        return edited.logits[0, :, 0]

    influence = np.abs(jax.jit(jax.jacobian(logits))(jnp.zeros((8, 32)))).sum(axis=-1)
    np.testing.assert_array_equal(influence > 0, np.tri(8, dtype=bool))


def test_an_edit_changes_its_layer_and_those_above(model):
    @jax.jit
    def run(ids, other):
        source = model(other)
        swapped = model(ids, edit=lambda layer, x: source.layers[0] if layer == 0 else x)
        return model(ids), source, swapped

    clean, source, swapped = run(jnp.arange(8)[None], jnp.arange(3, 11)[None])
    assert clean.layers.shape == (2, 1, 8, 32)
    np.testing.assert_allclose(swapped.embedding, clean.embedding)
    np.testing.assert_allclose(swapped.logits, source.logits, atol=1e-5)
    assert not np.allclose(swapped.logits, clean.logits, atol=0.1)


def test_the_loss_is_the_mean_over_output_tokens(model):
    batch = next(data.training_batches(TASK, SETTINGS))
    loss, logits = jax.jit(lambda b: (output_loss(model, b), model(b.inputs, b.positions).logits))(
        batch
    )
    chosen = log_softmax(np.asarray(logits), axis=-1)[
        *batch.scored.nonzero(), batch.targets[batch.scored]
    ]
    assert float(loss) == pytest.approx(-chosen.mean(), rel=1e-4)


def test_the_rate_warms_up_for_five_percent_and_decays_by_a_cosine():
    rate, (peak, final) = learning_rate_schedule(SETTINGS), (3e-3, 1e-5)
    expected = {0: 0, 5: peak / 2, 10: peak, 105: (peak + final) / 2, 200: final}
    assert {step: float(rate(step)) for step in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("task", "row"),
    [
        ("copy", (6, 8, 256, 128, 100, 10_000_000, 1024, 1e-4, 1e-6, 0.1, 120)),
        ("sort", (6, 8, 768, 128, 100, 10_000_000, 1024, 1e-3, 1e-6, 0.1, 120)),
        ("count", (6, 8, 768, 256, 220, 1_000_000, 256, 1e-3, 1e-5, 0.1, 210)),
        ("dedup", (6, 8, 768, 128, 100, 5_000_000, 1024, 1e-3, 1e-6, 0.1, 120)),
    ],
)
def test_the_paper_preset_is_table_2(task, row):
    s = make_settings(task, "paper", {})
    assert (s.depth, s.heads, s.width, s.positions, s.vocab_size, s.dataset_size) == row[:6]
    assert (
        s.batch_size,
        s.learning_rate,
        s.final_learning_rate,
        s.weight_decay,
        s.test_length,
    ) == row[6:]
    assert (s.train_length, s.warmup, s.holdout) == (30, 0.05, 0.1)


@pytest.mark.parametrize("task", ["copy", "count"])  # the two widths; sort and dedup are as count
def test_the_papers_model_takes_a_few_steps(task):
    settings = make_settings(task, "paper", {"steps": "3", "batch_size": "2"})
    losses = train(TASKS[task], settings).losses
    assert losses == pytest.approx([np.log(settings.vocab_size)] * 3, rel=0.5)
