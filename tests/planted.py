"""A decoder whose weights are set by rule, so that what it holds and reads is known.

The input is `a b c d filler...`, and the output is (a + b) mod the number of values. The first
block copies a, b and c into subspaces of their own. The second reads a and b. Nothing reads c, and
nothing copies d.
"""

from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np

from experiments.rasp.method.subject import Subject
from experiments.rasp.plans.plan import Plan
from experiments.rasp.plans.presets import make_settings
from jax_rasp.decoder.train import initial_params, initial_snapshot
from jax_rasp.rasp import BOS, EOS, full, index_select, named, where
from jax_rasp.tasks.custom import Recipe, make_task
from llm_bridge.model import HookedModel
from tests.as_gpt2 import as_gpt2


class Planted:
    def __init__(self, values, width, copied=0.0, loudness=1.0):
        """`copied` is the share of inputs in which c is made equal to a. `loudness` is the size of
        c's copy, where the others have 1."""
        self.values, self.width, self.copied, self.loudness = values, width, copied, loudness
        names = ("token", "place", "a", "b", "c", "out")
        self.slot = dict(zip(names, np.arange(6 * max(values + 2, 5)).reshape(6, -1), strict=True))
        sizes = {"vocab_size": values + 2, "train_length": 14, "test_length": 16, "positions": 16}
        sizes |= {
            "width": width,
            "heads": 4,
            "test_samples": 64,
            "erase_samples": 32,
            "probe_tokens": 800,
        }
        self._sizes = sizes
        self.settings = self.plan().settings
        # Hides the layout. It keeps the all-ones direction, so it commutes with the norms.
        one, other = (
            np.linalg.qr(
                np.c_[np.ones(width), np.random.default_rng(seed).normal(size=(width, width))]
            )[0]
            for seed in (0, 1)
        )
        self.rotation = one @ other.T

    def program(self, x):
        a, b, *_ = [named(name, index_select(x, full(x, at))) for at, name in enumerate("abcd", 1)]
        return named("output", where(x == BOS, (a + b) % self.values, full(x, EOS)))

    def sample(self, rng, size):
        items = rng.integers(self.values, size=size + 3)
        if self.copied and rng.random() < self.copied:
            items[2] = items[0]
        return items

    def plan(self, program=None, **changes):
        recipe = Recipe(
            self.sample,
            lambda inputs: [(inputs[0] + inputs[1]) % self.values],
            program or self.program,
        )
        overrides = {name: str(size) for name, size in (self._sizes | changes).items()}
        return Plan(make_task("planted", recipe, 16)[0], *make_settings("own", "smoke", overrides))

    def basis(self, name):
        """The directions along which a variable varies."""
        codes = self.rotation[self.slot[name][: self.values]]
        return np.linalg.svd(codes - codes.mean(axis=0))[2][: self.values - 1]

    def _norm(self, ones, other=0.0):
        """What layer normalisation multiplies a vector of so many ones and one other value by, and
        then subtracts."""
        mean = (ones + other) / self.width
        scale = ((ones + other**2) / self.width - mean**2) ** -0.5
        return scale, mean * scale

    def params(self):
        values, width, slots = self.values, self.width, self.values + 2
        token, place, out = self.slot["token"][:slots], self.slot["place"], self.slot["out"]
        shapes = jax.eval_shape(lambda: initial_params(self.settings))
        params = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)
        first, second = params["blocks"]["0"], params["blocks"]["1"]
        params["tokens"]["embedding"][np.arange(slots), token] = 1
        params["positions"]["embedding"][np.arange(16), place[np.minimum(np.arange(16), 4)]] = 1

        (scale, shift), size = self._norm(2), width // 4
        for head, target in enumerate(self.slot[name][:slots] for name in "abc"):
            query, key, value = (part * width + head * size for part in range(3))
            first["qkv"]["bias"][query] = 30
            first["qkv"]["kernel"][place[head + 1], key] = 1
            first["qkv"]["kernel"][token, value + np.arange(slots)] = 1 / scale
            first["qkv"]["bias"][value : value + slots] = shift / scale
            first["attention_out"]["kernel"][head * size + np.arange(slots), target] = 1
        first["attention_out"]["kernel"][:, self.slot["c"]] *= self.loudness

        scale, shift = self._norm(4, self.loudness)
        for unit, (a, b) in enumerate(np.ndindex(values, values)):
            second["mlp_in"]["kernel"][[self.slot["a"][a], self.slot["b"][b], token[BOS]], unit] = (
                10 / scale
            )
            second["mlp_in"]["bias"][unit] = 10 * (3 * shift / scale - 2)
            second["mlp_out"]["kernel"][unit, out[(a + b) % values]] = 0.1
        params["head"]["kernel"][out[:values], np.arange(values)] = 1
        params["head"]["kernel"][token[:values], EOS] = 1
        params["head"]["bias"][[BOS, EOS]] = -9, 3 * self._norm(5, self.loudness)[1]

        for table in ("tokens", "positions"):
            params[table]["embedding"] = params[table]["embedding"] @ self.rotation
        for block in (first, second):
            for reader, writer in (("qkv", "attention_out"), ("mlp_in", "mlp_out")):
                block[reader]["kernel"] = self.rotation.T @ block[reader]["kernel"]
                block[writer]["kernel"] = block[writer]["kernel"] @ self.rotation
            block["attention_norm"]["scale"] += 1
            block["mlp_norm"]["scale"] += 1
        params["head"]["kernel"] = self.rotation.T @ params["head"]["kernel"]
        params["final_norm"]["scale"] += 1
        return jax.tree.map(np.float32, params)


def subject(framework, plan, params):
    """The same weights as one of our decoders, or as a Hugging Face model."""
    decoder = Subject.decoder(plan, params)
    if framework == "jax":
        return decoder
    trained, untrained = (
        HookedModel(as_gpt2(plan.settings.decoder, weights))
        for weights in (params, initial_snapshot(plan.settings).params)
    )
    return replace(
        decoder, models=SimpleNamespace(trained=lambda: trained, untrained=lambda: untrained)
    )
