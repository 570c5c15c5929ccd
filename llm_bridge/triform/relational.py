"""Orders, sets and functions."""

from collections.abc import Callable, Mapping, Sequence
from random import Random

from llm_bridge.triform.problem import Problem
from llm_bridge.triform.vocabulary import NUMBERS, STATES, Thing, draw_things


def transitive_ordering(rng: Random) -> Problem:
    top, middle, bottom = draw_things(rng, 3)
    state = rng.choice(STATES)
    premises = rng.sample([(top, middle), (middle, bottom)], 2)
    statements = [*premises, (top, bottom)]
    more, french = state.en_comparative, state.fr(top.noun)
    pairs = [(a.code, b.code) for a, b in premises]
    return Problem(
        given={"above": pairs},
        answer=[(top.code, bottom.code)],
        en=[f"{a.en} is {more} than {b.en}" for a, b in statements],
        zh=[f"{a.zh}比{b.zh}更{state.zh}" for a, b in statements],
        fr=[f"{a.fr} est plus {french} que {b.fr}" for a, b in statements],
        code=[
            f"{more} = {pairs}",
            f"result = [(a, d) for a, b in {more} for c, d in {more} if b == c]",
        ],
        math=[f"{state.symbol}({a.math}) > {state.symbol}({b.math})" for a, b in statements],
        structured=[f"{a.label} | {more} than | {b.label}" for a, b in statements],
    )


def _listed(numbers: Sequence[int], comma: str, last: str) -> str:
    return comma.join(map(str, numbers[:-1])) + f"{last}{numbers[-1]}"


def _braced(numbers: Sequence[int]) -> str:
    return f"{{{_listed(numbers, ', ', ', ')}}}"


def _from_two_sets(
    rng: Random, *, shared: bool, describe: Callable[[Thing, Thing], Mapping[str, str]]
) -> Problem:
    """Two sets of four that share two, so that both concepts have premises of the same shape."""
    a, b = draw_things(rng, 2)
    numbers = rng.sample(NUMBERS, 6)
    first, second = sorted(numbers[:4]), sorted(numbers[2:])
    kept = [number for number in first if (number in second) == shared]
    sets, wording = [(a, first), (b, second)], describe(a, b)
    return Problem(
        given={"first": first, "second": second},
        answer=kept,
        en=[
            *(
                f"{box.en} holds coins marked {_listed(marks, ', ', ' and ')}"
                for box, marks in sets
            ),
            f"the numbers found {wording['en']} are {_listed(kept, ', ', ' and ')}",
        ],
        zh=[
            *(f"{box.zh}里的硬币标有{_listed(marks, '、', '和')}" for box, marks in sets),
            f"{wording['zh']}的数字是{_listed(kept, '、', '和')}",
        ],
        fr=[
            *(
                f"les pièces {box.fr_of} portent les numéros {_listed(marks, ', ', ' et ')}"
                for box, marks in sets
            ),
            f"les numéros présents {wording['fr']} sont {_listed(kept, ', ', ' et ')}",
        ],
        code=[
            *(f"{box.code} = {marks}" for box, marks in sets),
            f"result = [n for n in {a.code} if n {'in' if shared else 'not in'} {b.code}]",
        ],
        math=[
            *(f"{box.math} = {_braced(marks)}" for box, marks in sets),
            f"{a.math} {wording['math']} {b.math} = {_braced(kept)}",
        ],
        structured=[
            *(f"{box.label} | coins | {_listed(marks, ', ', ', ')}" for box, marks in sets),
            f"{wording['structured']} | coins | {_listed(kept, ', ', ', ')}",
        ],
    )


def set_intersection(rng: Random) -> Problem:
    return _from_two_sets(
        rng,
        shared=True,
        describe=lambda a, b: {
            "en": f"in both {a.noun.en_plural}",
            "zh": f"两个{a.noun.zh}里都有",
            "fr": f"dans les deux {a.noun.fr}s",
            "math": "∩",
            "structured": f"in {a.label} and in {b.label}",
        },
    )


def set_difference(rng: Random) -> Problem:
    return _from_two_sets(
        rng,
        shared=False,
        describe=lambda a, b: {
            "en": f"only in {a.en}",
            "zh": f"只有{a.zh}里才有",
            "fr": f"uniquement dans {a.fr}",
            "math": "\\",
            "structured": f"in {a.label} and not in {b.label}",
        },
    )


def function_composition(rng: Random) -> Problem:
    f, g = draw_things(rng, 2)
    output = 0
    while output not in NUMBERS:
        start, added, factor = rng.sample(NUMBERS, 3)
        output = (start + added) * factor
    return Problem(
        given={"start": start, "added": added, "factor": factor},
        answer=output,
        en=[
            f"{f.en} adds {added} to any number, and {g.en} multiplies any number by {factor}",
            f"we pass {start} through {f.en} and then {g.en}",
            f"we get {output}",
        ],
        zh=[
            f"{f.zh}会把任何数加上{added}，{g.zh}会把任何数乘以{factor}",
            f"让{start}先经过{f.zh}，再经过{g.zh}",
            f"得到的结果是{output}",
        ],
        fr=[
            f"{f.fr} ajoute {added} à tout nombre, et {g.fr} multiplie tout nombre par {factor}",
            f"on fait passer {start} par {f.fr}, puis par {g.fr}",
            f"on obtient {output}",
        ],
        code=[
            f"def {f.code}(x):",
            f"    return x + {added}",
            f"def {g.code}(x):",
            f"    return x * {factor}",
            f"result = {g.code}({f.code}({start}))",
        ],
        math=[
            f"{f.math}(x) = x + {added}",
            f"{g.math}(x) = {factor}x",
            f"{g.math}({f.math}({start})) = {output}",
        ],
        structured=[
            f"{f.label} | add {added}",
            f"{g.label} | times {factor}",
            f"{start} | through {f.label} | through {g.label} | {output}",
        ],
    )


CONCEPTS = (transitive_ordering, set_intersection, set_difference, function_composition)
