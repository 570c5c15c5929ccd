"""Matched stimuli: 16 operations on two numbers, in six forms whose spelling shares no clue.

An instance is a pair of numbers and a frame, which all concepts share. Only the phrase for the
operation differs, and the text stops before its answer. The texts are model-written.
"""

from collections.abc import Callable
from random import Random

from llm_bridge.matched import notation, prose
from llm_bridge.matched.wording import WORDINGS
from llm_bridge.stimuli.stimulus import Stimulus
from stats.errors import InputError

MAX_INSTANCES = 30
_SMALL = 20

FORMS = {
    "en": prose.ENGLISH,
    "zh": prose.CHINESE,
    "fr": prose.FRENCH,
    "code": notation.CODE,
    "math": notation.MATHS,
    "structured": notation.STRUCTURED,
}

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "sum": lambda a, b: a + b,
    "difference": lambda a, b: a - b,
    "product": lambda a, b: a * b,
    "remainder": lambda a, b: a % b,
    "larger": max,
    "smaller": min,
    "concatenation": lambda a, b: 10 * a + b,
    "successor": lambda a, b: a + 1,
    "predecessor": lambda a, b: a - 1,
    "ten_more": lambda a, b: a + 10,
    "double": lambda a, b: 2 * a,
    "triple": lambda a, b: 3 * a,
    "tenfold": lambda a, b: 10 * a,
    "half": lambda a, b: a // 2,
    "square": lambda a, b: b**2,
    "cube": lambda a, b: b**3,
}


def _answers_differ(a: int, b: int) -> bool:
    return len({operation(a, b) for operation in OPERATIONS.values()}) == len(OPERATIONS)


def operands(seed: int) -> list[tuple[int, int]]:
    """The pairs that give each concept another answer. Those that are easiest for a small model
    come first."""
    pairs = [(a, b) for a in range(12, 50, 2) for b in range(3, 10) if _answers_differ(a, b)]
    Random(f"matched {seed}").shuffle(pairs)
    return sorted(pairs, key=lambda pair: pair[0] > _SMALL)


def build_matched(instances: int = 6, seed: int = 0) -> dict[Stimulus, str]:
    """Each stimulus and its answer, by concept, instance and form. More instances extend the set
    of fewer. Instances take the wordings in turn, as they take the folds."""
    if not 1 <= instances <= MAX_INSTANCES:
        raise InputError(
            f"The matched set has 1 to {MAX_INSTANCES} instances a concept, not {instances}."
        )
    pairs = operands(seed)[:instances]
    answers = {}
    for concept, operation in OPERATIONS.items():
        for instance, (a, b) in enumerate(pairs):
            for name, form in FORMS.items():
                text = form.text(concept, instance % WORDINGS, a, b)
                answers[Stimulus(concept, str(instance), name, text)] = str(operation(a, b))
    return answers
