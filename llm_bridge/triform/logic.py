"""Logic."""

from random import Random

from llm_bridge.triform.problem import Problem
from llm_bridge.triform.vocabulary import STATES, Adjective, Fact, draw_facts, draw_things


def categorical_syllogism(rng: Random) -> Problem:
    (box,) = draw_things(rng, 1)
    noun, colour = box.noun, box.colour
    middle, major = rng.sample(STATES, 2)
    statements = [(colour, middle), (middle, major), (colour, major)]

    def french(subject: Adjective, predicate: Adjective) -> str:
        every = "toutes" if noun.feminine else "tous"
        subjects = f"{noun.fr}s {subject.fr(noun, plural=True)}"
        return f"{every} les {subjects} sont {predicate.fr(noun, plural=True)}"

    return Problem(
        given={"all": [(colour.en, middle.en), (middle.en, major.en)]},
        answer=major.en,
        en=[f"all {s.en} {noun.en_plural} are {p.en}" for s, p in statements],
        zh=[f"所有{s.zh}的{noun.zh}都是{p.zh}的" for s, p in statements],
        fr=[french(s, p) for s, p in statements],
        code=[
            f"all_are = {{{colour.en!r}: {middle.en!r}, {middle.en!r}: {major.en!r}}}",
            f"kind = all_are[{colour.en!r}]",
            "result = all_are[kind]",
        ],
        math=[f"∀x ({s.symbol}(x) → {p.symbol}(x))" for s, p in statements],
        structured=[f"all | {s.en} {noun.en_plural} | {p.en}" for s, p in statements],
    )


def _from_conditional(p: Fact, q: Fact, *, holds: bool, code: list[str]) -> Problem:
    """If p then q. Either p holds and so does q, or q fails and so does p."""
    known, derived = (p, q) if holds else (q, p)
    sign, truth = ("", "true") if holds else ("¬", "false")
    return Problem(
        given={"if": p.code, "then": q.code, "known": (known.code, holds), "asked": derived.code},
        answer=holds,
        en=[f"if {p.en()}, then {q.en()}", known.en(holds), derived.en(holds)],
        zh=[f"如果{p.zh()}，那么{q.zh()}", known.zh(holds), derived.zh(holds)],
        fr=[f"si {p.fr()}, alors {q.fr()}", known.fr(holds), derived.fr(holds)],
        code=[f"{known.code} = {holds}", *code, f"result = {derived.code}"],
        math=[f"{p.math} → {q.math}", sign + known.math, sign + derived.math],
        structured=[
            f"{p.label} | implies | {q.label}",
            f"{known.label} | {truth}",
            f"{derived.label} | {truth}",
        ],
    )


def modus_ponens(rng: Random) -> Problem:
    p, q = draw_facts(rng, 2)
    return _from_conditional(p, q, holds=True, code=[f"if {p.code}:", f"    {q.code} = True"])


def contrapositive(rng: Random) -> Problem:
    p, q = draw_facts(rng, 2)
    code = [f"{p.code} = any(x for x in (True, False) if {q.code} or not x)"]
    return _from_conditional(p, q, holds=False, code=code)


def de_morgan(rng: Random) -> Problem:
    p, q = draw_facts(rng, 2)
    denied, derived = rng.sample(("and", "or"), 2)
    french, symbol = {"and": "et", "or": "ou"}, {"and": "∧", "or": "∨"}
    return Problem(
        given={"denied": denied, "derived": derived},
        answer=True,
        en=[
            f"it is false that {'both' if denied == 'and' else 'either'} "
            f"{p.en()} {denied} {q.en()}",
            f"{p.en(False)} {derived} {q.en(False)}",
        ],
        zh=[
            f"“{p.zh()}{'并且' if denied == 'and' else '或者'}{q.zh()}”这句话不成立",
            f"{p.zh(False)}，{'并且' if derived == 'and' else '或者'}{q.zh(False)}",
        ],
        fr=[
            f"l'affirmation « {p.fr()} {french[denied]} {q.fr()} » est fausse",
            f"{p.fr(False)} {french[derived]} {q.fr(False)}",
        ],
        code=[
            "result = True",
            f"for {p.code}, {q.code} in (0, 0), (0, 1), (1, 0), (1, 1):",
            f"    if not ({p.code} {denied} {q.code}):",
            f"        result &= not {p.code} {derived} not {q.code}",
        ],
        math=[f"¬({p.math} {symbol[denied]} {q.math})", f"¬{p.math} {symbol[derived]} ¬{q.math}"],
        structured=[
            f"{p.label} {denied} {q.label} | false",
            f"not {p.label} | {derived} | not {q.label}",
        ],
    )


CONCEPTS = (categorical_syllogism, modus_ponens, contrapositive, de_morgan)
