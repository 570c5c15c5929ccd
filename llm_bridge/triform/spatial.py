"""Space."""

from random import Random
from typing import NamedTuple

from llm_bridge.triform.problem import Problem
from llm_bridge.triform.vocabulary import NUMBERS, draw_things


class _Bearing(NamedTuple):
    en: str
    zh: str
    fr: str


_BEARINGS = {
    (0, 1): _Bearing("north", "北", "au nord"),
    (0, -1): _Bearing("south", "南", "au sud"),
    (1, 0): _Bearing("east", "东", "à l'est"),
    (-1, 0): _Bearing("west", "西", "à l'ouest"),
    (1, 1): _Bearing("north-east", "东北", "au nord-est"),
    (-1, 1): _Bearing("north-west", "西北", "au nord-ouest"),
    (1, -1): _Bearing("south-east", "东南", "au sud-est"),
    (-1, -1): _Bearing("south-west", "西南", "au sud-ouest"),
}


def direction_composition(rng: Random) -> Problem:
    a, b, c = draw_things(rng, 3)
    total = (rng.choice((-1, 1)), rng.choice((-1, 1)))
    first, second = rng.sample([(total[0], 0), (0, total[1])], 2)
    moves = [(a, b, first), (b, c, second), (a, c, total)]
    bearings = [(here, there, _BEARINGS[step]) for here, there, step in moves]
    return Problem(
        given={"steps": [first, second]},
        answer=total,
        en=[f"{here.en} is {way.en} of {there.en}" for here, there, way in bearings],
        zh=[f"{here.zh}在{there.zh}的{way.zh}边" for here, there, way in bearings],
        fr=[f"{here.fr} est {way.fr} {there.fr_of}" for here, there, way in bearings],
        code=[
            f"{c.code} = (0, 0)",
            *(
                f"{here.code} = ({there.code}[0] + {dx}, {there.code}[1] + {dy})".replace(
                    "+ -", "- "
                )
                for here, there, (dx, dy) in (moves[1], moves[0])
            ),
            f"result = {a.code}",
        ],
        math=[
            f"{here.math} = {there.math} + {step}".replace("-", "−") for here, there, step in moves
        ],
        structured=[f"{here.label} | {way.en} of | {there.label}" for here, there, way in bearings],
    )


def containment(rng: Random) -> Problem:
    inner, middle, outer = draw_things(rng, 3)
    statements = [(inner, middle), (middle, outer), (inner, outer)]
    inside = {a.code: b.code for a, b in statements[:-1]}
    return Problem(
        given={"links": list(inside.items())},
        answer=outer.code,
        en=[f"{a.en} is inside {b.en}" for a, b in statements],
        zh=[f"{a.zh}在{b.zh}里面" for a, b in statements],
        fr=[f"{a.fr} est à l'intérieur {b.fr_of}" for a, b in statements],
        code=[f"inside = {inside}", f"result = inside[inside[{inner.code!r}]]"],
        math=[f"{a.math} ⊂ {b.math}" for a, b in statements],
        structured=[f"{a.label} | inside | {b.label}" for a, b in statements],
    )


def mental_rotation(rng: Random) -> Problem:
    (box,) = draw_things(rng, 1)
    x, y = rng.sample(NUMBERS, 2)
    quarters, clockwise = rng.randint(1, 3), rng.choice((True, False))
    power = -quarters if clockwise else quarters
    turned = complex(x, y) * 1j**power
    new_x, new_y = round(turned.real), round(turned.imag)
    degrees, sense = 90 * quarters, "clockwise" if clockwise else "anticlockwise"
    french_sense = "horaire" if clockwise else "antihoraire"
    return Problem(
        given={"point": (x, y), "degrees": degrees, "clockwise": clockwise},
        answer=(new_x, new_y),
        en=[
            f"{box.en} stands at ({x}, {y}) on a round table centred on the origin",
            f"the table turns {degrees} degrees {sense}",
            f"{box.en} now stands at ({new_x}, {new_y})",
        ],
        zh=[
            f"{box.zh}放在一张以原点为中心的圆桌上，位于({x}, {y})",
            f"圆桌{'顺' if clockwise else '逆'}时针转动{degrees}度",
            f"{box.zh}现在位于({new_x}, {new_y})",
        ],
        fr=[
            f"{box.fr} se trouve en ({x} ; {y}) sur une table ronde centrée sur l'origine",
            f"la table tourne de {degrees} degrés dans le sens {french_sense}",
            f"{box.fr} se trouve désormais en ({new_x} ; {new_y})",
        ],
        code=[
            f"{box.code} = ({x}, {y})",
            f"for _ in range({degrees} // 90):",
            f"    x, y = {box.code}",
            f"    {box.code} = {'(y, -x)' if clockwise else '(-y, x)'}",
            f"result = {box.code}",
        ],
        math=[
            f"{box.math} = {x} + {y}i",
            f"{box.math} · i^({power}) = {new_x} + {new_y}i".replace("+ -", "- ").replace("-", "−"),
        ],
        structured=[
            f"{box.label} | at | ({x}, {y})",
            f"turn about origin | {degrees} degrees | {sense}",
            f"{box.label} | at | ({new_x}, {new_y})",
        ],
    )


CONCEPTS = (direction_composition, containment, mental_rotation)
