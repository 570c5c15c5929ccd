"""TriForm: 18 reasoning concepts, each instance rendered in six forms from one specification.

The design follows Yuan and Su, "Beyond Language: Format-Agnostic Reasoning Subspaces in Large
Language Models". The texts are this project's own, and model-written.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from random import Random

from llm_bridge.stimuli.stimulus import Stimulus
from llm_bridge.triform import arithmetic, causal, logic, relational, spatial
from llm_bridge.triform.problem import Problem
from stats.errors import InputError

# The rarest concept has 360 different texts in one form.
MAX_INSTANCES = 200

DOMAINS = {
    "arithmetic": arithmetic.CONCEPTS,
    "logic": logic.CONCEPTS,
    "relational": relational.CONCEPTS,
    "causal": causal.CONCEPTS,
    "spatial": spatial.CONCEPTS,
}


def problems(concept: Callable[[Random], Problem], seed: int) -> Iterator[Problem]:
    """Instances of one concept, no two of which share a text in any form."""
    rng = Random(f"{seed} {concept.__name__}")
    seen: set[str] = set()
    while True:
        problem = concept(rng)
        texts = problem.texts().values()
        if seen.isdisjoint(texts):
            seen.update(texts)
            yield problem


def build_triform(instances: int = 3, seed: int = 0) -> list[Stimulus]:
    """The stimuli by concept, instance and form. More instances extend the set of fewer."""
    if not 1 <= instances <= MAX_INSTANCES:
        raise InputError(f"TriForm has 1 to {MAX_INSTANCES} instances a concept, not {instances}.")
    return [
        Stimulus(concept.__name__, str(instance), form, text, domain)
        for domain, concepts in DOMAINS.items()
        for concept in concepts
        for instance, problem in enumerate(islice(problems(concept, seed), instances))
        for form, text in problem.texts().items()
    ]
