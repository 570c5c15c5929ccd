"""A decoder whose weights are set by rule, so that what it holds and reads is known.

The input is `a b c d filler...`, and the output is (a + b) mod 4. The first block copies a, b and c
into subspaces of their own. The second reads a and b. Nothing reads c, and nothing copies d.
"""

import jax
import numpy as np

from experiments.rasp.presets import make_settings
from jax_rasp.rasp import BOS, EOS, full, index_select, named, where
from jax_rasp.tasks.custom import Recipe, make_task
from jax_rasp.train import initial_params

VALUES, WIDTH = 4, 48
TOKEN, PLACE, A, B, C, OUT = (np.arange(6) + 6 * part for part in range(6))


def program(x):
    a, b, *_ = [named(name, index_select(x, full(x, at))) for at, name in enumerate("abcd", 1)]
    return named("output", where(x == BOS, (a + b) % VALUES, full(x, EOS)))


RECIPE = Recipe(
    lambda rng, size: rng.integers(VALUES, size=size + 3),
    lambda inputs: [(inputs[0] + inputs[1]) % VALUES],
    program,
)
TASK, _ = make_task("planted", RECIPE, 16)
_SIZES = {"vocab_size": 6, "train_length": 14, "test_length": 16, "positions": 16, "width": WIDTH}
_SIZES |= {"heads": 4, "test_samples": 64, "erase_samples": 32, "probe_tokens": 800}
SETTINGS = make_settings("own", "smoke", {name: str(value) for name, value in _SIZES.items()})

# Hides the layout. It keeps the all-ones direction, and so commutes with layer normalisation.
_ONE, _OTHER = (
    np.linalg.qr(np.c_[np.ones(WIDTH), np.random.default_rng(seed).normal(size=(WIDTH, WIDTH))])[0]
    for seed in (0, 1)
)
ROTATION = _ONE @ _OTHER.T


def planted_basis(dimensions):
    """The directions along which a variable with these dimensions varies."""
    codes = ROTATION[dimensions[:VALUES]]
    return np.linalg.svd(codes - codes.mean(axis=0))[2][: VALUES - 1]


def _norm(ones):
    """What layer normalisation multiplies a vector of so many ones by, and then subtracts."""
    mean = ones / WIDTH
    scale = (mean - mean**2) ** -0.5
    return scale, mean * scale


def planted_params():
    shapes = jax.eval_shape(lambda: initial_params(SETTINGS))
    params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
    first, second = params["blocks"]["0"], params["blocks"]["1"]
    params["tokens"]["embedding"][np.arange(6), TOKEN] = 1
    params["positions"]["embedding"][np.arange(16), PLACE[np.minimum(np.arange(16), 4)]] = 1

    (scale, shift), size = _norm(2), WIDTH // 4
    for head, target in enumerate((A, B, C)):
        query, key, value = (part * WIDTH + head * size for part in range(3))
        first["qkv"]["bias"][query] = 30
        first["qkv"]["kernel"][PLACE[head + 1], key] = 1
        first["qkv"]["kernel"][TOKEN, value + np.arange(6)] = 1 / scale
        first["qkv"]["bias"][value : value + 6] = shift / scale
        first["attention_out"]["kernel"][head * size + np.arange(6), target] = 1

    scale, shift = _norm(5)
    for unit, (a, b) in enumerate(np.ndindex(VALUES, VALUES)):
        second["mlp_in"]["kernel"][[A[a], B[b], TOKEN[BOS]], unit] = 10 / scale
        second["mlp_in"]["bias"][unit] = 10 * (3 * shift / scale - 2)
        second["mlp_out"]["kernel"][unit, OUT[(a + b) % VALUES]] = 0.1
    params["head"]["kernel"][OUT[:VALUES], np.arange(VALUES)] = 1
    params["head"]["kernel"][TOKEN[:VALUES], EOS] = 1
    params["head"]["bias"][[BOS, EOS]] = -9, 3 * _norm(6)[1]

    for table in ("tokens", "positions"):
        params[table]["embedding"] = params[table]["embedding"] @ ROTATION
    for block in (first, second):
        for reader, writer in (("qkv", "attention_out"), ("mlp_in", "mlp_out")):
            block[reader]["kernel"] = ROTATION.T @ block[reader]["kernel"]
            block[writer]["kernel"] = block[writer]["kernel"] @ ROTATION
        block["attention_norm"]["scale"] += 1
        block["mlp_norm"]["scale"] += 1
    params["head"]["kernel"] = ROTATION.T @ params["head"]["kernel"]
    params["final_norm"]["scale"] += 1
    return jax.tree.map(np.float32, params)
