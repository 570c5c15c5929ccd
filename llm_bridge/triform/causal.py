"""Cause and effect."""

from collections.abc import Sequence
from random import Random

from llm_bridge.triform.problem import Problem
from llm_bridge.triform.vocabulary import NUMBERS, Fact, draw_facts


def _links(links: Sequence[tuple[Fact, Fact]]) -> dict[str, list[str]]:
    """Each (cause, effect) as a statement, in every form but code."""
    return {
        "en": [
            f"by getting {a.state.en}, {a.thing.en} makes {b.thing.en} {b.state.en}"
            for a, b in links
        ],
        "zh": [f"{a.thing.zh}变{a.state.zh}会使{b.thing.zh}变{b.state.zh}" for a, b in links],
        "fr": [
            f"en devenant {a.fr_state}, {a.thing.fr} rend {b.thing.fr} {b.fr_state}"
            for a, b in links
        ],
        "math": [f"{a.math} ↝ {b.math}" for a, b in links],
        "structured": [f"{a.label} | brings about | {b.label}" for a, b in links],
    }


def causal_chain(rng: Random) -> Problem:
    a, b, c = draw_facts(rng, 3)
    effect = {a.code: b.code, b.code: c.code}
    return Problem(
        given={"links": list(effect.items())},
        answer=c.code,
        code=[
            f"effect = {effect}",
            f"result = {a.code!r}",
            "while result in effect:",
            "    result = effect[result]",
        ],
        **_links([(a, b), (b, c), (a, c)]),
    )


def confounding(rng: Random) -> Problem:
    root, a, b = draw_facts(rng, 3)
    links = _links([(root, a), (root, b)])
    return Problem(
        given={"links": [(root.code, a.code), (root.code, b.code)], "asked": (a.code, b.code)},
        answer=False,
        en=[
            *links["en"],
            "there is no other influence",
            f"making {a.thing.en} {a.state.en} does not make {b.thing.en} {b.state.en}",
        ],
        zh=[
            *links["zh"],
            "此外没有别的影响",
            f"让{a.thing.zh}变{a.state.zh}并不会使{b.thing.zh}变{b.state.zh}",
        ],
        fr=[
            *links["fr"],
            "il n'y a aucune autre influence",
            f"rendre {a.thing.fr} {a.fr_state} ne rend pas {b.thing.fr} {b.fr_state}",
        ],
        code=[
            f"effects = {{{root.code!r}: {[a.code, b.code]}}}",
            f"result = {b.code!r} in effects.get({a.code!r}, [])",
        ],
        math=[f"{a.math} := {root.math}", f"{b.math} := {root.math}", f"¬({a.math} ↝ {b.math})"],
        structured=[
            *links["structured"],
            "other influences | none",
            f"{a.label} | does not bring about | {b.label}",
        ],
    )


def interventional_reasoning(rng: Random) -> Problem:
    cause, effect = draw_facts(rng, 2)
    percent = rng.choice(NUMBERS)
    link = _links([(cause, effect)])
    return Problem(
        given={"percent": percent},
        answer=percent,
        en=[
            *link["en"],
            f"{cause.en()} {percent}% of the time",
            f"we make {effect.thing.en} {effect.state.en} ourselves",
            f"{cause.thing.en} is still {cause.state.en} {percent}% of the time",
        ],
        zh=[
            *link["zh"],
            f"{cause.thing.zh}有{percent}%的时间是{cause.state.zh}的",
            f"我们自己动手让{effect.thing.zh}变{effect.state.zh}",
            f"{cause.thing.zh}仍有{percent}%的时间是{cause.state.zh}的",
        ],
        fr=[
            *link["fr"],
            f"{cause.fr()} {percent} % du temps",
            f"nous rendons nous-mêmes {effect.thing.fr} {effect.fr_state}",
            f"{cause.thing.fr} reste {cause.fr_state} {percent} % du temps",
        ],
        code=[
            "result = 0",
            "for day in range(100):",
            f"    {effect.code} = {cause.code} = day < {percent}",
            f"    {effect.code} = True",
            f"    result += {cause.code} and {effect.code}",
        ],
        math=[
            *link["math"],
            f"P({cause.math}) = {percent}%",
            f"P({cause.math} | do({effect.math})) = {percent}%",
        ],
        structured=[
            *link["structured"],
            f"{cause.label} | {percent}%",
            f"{effect.label} | set by us",
            f"{cause.label} | {percent}%",
        ],
    )


CONCEPTS = (causal_chain, confounding, interventional_reasoning)
