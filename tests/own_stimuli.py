"""A small stimulus table with other names than TriForm's, and activations with a known truth."""

import csv
import operator

import numpy as np

from llm_bridge.stimuli.stimulus import Stimulus

HEADER = ["concept", "instance", "form", "text"]
FORMS = ["plain words", "Python", "deutsch", "s-expr"]
_RELATIONS = {
    "sum": (operator.add, "{a} plus {b}", "{a} + {b}", "{a} plus {b}", "+"),
    "difference": (operator.sub, "{a} less {b}", "{a} - {b}", "{a} weniger {b}", "-"),
    "product": (operator.mul, "{a} times {b}", "{a} * {b}", "{a} mal {b}", "*"),
    "quotient": (operator.floordiv, "{a} over {b}", "{a} // {b}", "{a} durch {b}", "div"),
    "remainder": (operator.mod, "{a} modulo {b}", "{a} % {b}", "der Rest von {a} zu {b}", "mod"),
    "greatest": (
        max,
        "the larger of {a} and {b}",
        "max({a}, {b})",
        "das größere von {a}, {b}",
        "max",
    ),
    "least": (
        min,
        "the smaller of {a} and {b}",
        "min({a}, {b})",
        "das kleinere von {a}, {b}",
        "min",
    ),
    "power": (operator.pow, "{a} raised to {b}", "{a} ** {b}", "{a} hoch {b}", "expt"),
    "mean": (
        lambda a, b: (a + b) / 2,
        "midway from {a} to {b}",
        "({a} + {b}) / 2",
        "die Mitte von {a}, {b}",
        "avg",
    ),
    "joined": (
        lambda a, b: f"{a}{b}",
        "{a} followed by {b}",
        "int('{a}' + '{b}')",
        "{a} gefolgt von {b}",
        "cat",
    ),
}


def arithmetic(instances=3):
    """Ten concepts in four forms."""
    rng, rows = np.random.default_rng(0), []
    for concept, (function, words, code, german, symbol) in _RELATIONS.items():
        for instance, a in enumerate(rng.permutation(np.arange(11, 60))[:instances].tolist()):
            numbers = {"a": a, "b": int(rng.integers(2, 5))}
            value = function(*numbers.values())
            texts = [
                f"We find that {words.format(**numbers)} is {value}.",
                f"x = {code.format(**numbers)}\nassert x == {value}",
                f"Also ist {german.format(**numbers)} gleich {value}.",
                f"(= ({symbol} {a} {numbers['b']}) {value})",
            ]
            labels = concept, f"{instance + 1:02}"
            rows += [Stimulus(*labels, *own) for own in zip(FORMS, texts, strict=True)]
    return rows


def unbalanced(seed=0):
    """From 2 to 11 instances a concept, with one cell in six missing, in random order."""
    rng, most = np.random.default_rng(seed), dict(zip(_RELATIONS, range(2, 12), strict=True))
    rows = [row for row in arithmetic(11) if int(row.instance) <= most[row.concept]]
    return [rows[at] for at in rng.permutation(len(rows))[: len(rows) * 5 // 6]]


def save(path, stimuli):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([HEADER, *([*row.cell, row.text] for row in stimuli)])
    return path


def activations(stimuli, seed=0, concept=0.0, form=1.0, instance=1.0):
    """Two layers of noise, with a random vector of the given size for each label."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(len(stimuli), 2, 24))
    for size, labels in (
        (concept, [row.concept for row in stimuli]),
        (form, [row.form for row in stimuli]),
        (instance, [row.concept + row.instance for row in stimuli]),
    ):
        codes = np.unique(labels, return_inverse=True)[1]
        x += size * rng.normal(size=(codes.max() + 1, 2, 24))[codes]
    return x.astype(np.float32)
