"""Arithmetic. Draws are repeated until the answer, too, lies in the shared pool of numbers."""

from random import Random

from llm_bridge.triform.problem import Problem
from llm_bridge.triform.vocabulary import NUMBERS, draw_things


def multi_step_evaluation(rng: Random) -> Problem:
    (box,) = draw_things(rng, 1)
    left = 0
    while left not in NUMBERS:
        start, added, factor, taken = rng.sample(NUMBERS, 4)
        left = (start + added) * factor - taken
    return Problem(
        given={"start": start, "added": added, "factor": factor, "taken": taken},
        answer=left,
        en=[
            f"{box.en} holds {start} coins",
            f"we add {added}, multiply the total by {factor} and take out {taken}",
            f"{box.en} now holds {left} coins",
        ],
        zh=[
            f"{box.zh}里有{start}枚硬币",
            f"先放入{added}枚，再把总数乘以{factor}，然后取出{taken}枚",
            f"{box.zh}里现在有{left}枚硬币",
        ],
        fr=[
            f"{box.fr} contient {start} pièces",
            f"on en ajoute {added}, on multiplie le total par {factor}, puis on en retire {taken}",
            f"{box.fr} contient désormais {left} pièces",
        ],
        code=[
            f"{box.code} = {start}",
            f"{box.code} += {added}",
            f"{box.code} *= {factor}",
            f"result = {box.code} - {taken}",
        ],
        math=[f"{box.math} = {start}", f"({box.math} + {added}) × {factor} − {taken} = {left}"],
        structured=[
            f"{box.label} | coins | {start}",
            f"add {added} | times {factor} | remove {taken}",
            f"{box.label} | coins | {left}",
        ],
    )


def modular_arithmetic(rng: Random) -> Problem:
    (box,) = draw_things(rng, 1)
    total = handful = left = 0
    while left not in NUMBERS or total < 2 * handful:
        total, handful = rng.sample(NUMBERS, 2)
        left = total % handful
    return Problem(
        given={"total": total, "handful": handful},
        answer=left,
        en=[
            f"{box.en} holds {total} coins",
            f"we take them out {handful} at a time for as long as we can",
            f"{left} coins stay in {box.en}",
        ],
        zh=[
            f"{box.zh}里有{total}枚硬币",
            f"每次取出{handful}枚，直到不够再取为止",
            f"{box.zh}里还剩{left}枚硬币",
        ],
        fr=[
            f"{box.fr} contient {total} pièces",
            f"on les retire {handful} par {handful} tant que c'est possible",
            f"il reste {left} pièces dans {box.fr}",
        ],
        code=[
            f"{box.code} = {total}",
            f"while {box.code} >= {handful}:",
            f"    {box.code} -= {handful}",
            f"result = {box.code}",
        ],
        math=[
            f"{box.math} = {total}",
            f"{box.math} = {handful}n + x",
            "n ∈ ℕ",
            f"0 ≤ x < {handful}",
            f"x = {left}",
        ],
        structured=[
            f"{box.label} | coins | {total}",
            f"remove {handful} | repeat while possible",
            f"{box.label} | coins | {left}",
        ],
    )


def proportional_reasoning(rng: Random) -> Problem:
    (box,) = draw_things(rng, 1)
    cost = new_cost = 0
    while cost not in NUMBERS or new_cost not in NUMBERS:
        count, new_count, price = rng.sample(NUMBERS, 3)
        cost, new_cost = count * price, new_count * price
    english = f"{box.colour.en} {box.noun.en_plural}"
    french = f"{box.noun.fr}s {box.colour.fr(box.noun, plural=True)}"
    return Problem(
        given={"count": count, "cost": cost, "new_count": new_count},
        answer=new_cost,
        en=[
            f"all {english} have the same price",
            f"we pay {cost} coins for {count} of them",
            f"{new_count} {english} cost {new_cost} coins",
        ],
        zh=[
            f"每个{box.zh}的价格都相同",
            f"买{count}个要花{cost}枚硬币",
            f"买{new_count}个{box.zh}要花{new_cost}枚硬币",
        ],
        fr=[
            f"{'toutes' if box.noun.feminine else 'tous'} les {french} ont le même prix",
            f"on en achète {count} pour {cost} pièces",
            f"{new_count} {french} coûtent {new_cost} pièces",
        ],
        code=[
            f"{box.code}, coins = {count}, {cost}",
            f"price = coins / {box.code}",
            f"result = {new_count} * price",
        ],
        math=[f"{count}{box.math} = {cost}", f"{new_count}{box.math} = {new_cost}"],
        structured=[
            f"{box.label} | price | fixed",
            f"{count} {english} | coins | {cost}",
            f"{new_count} {english} | coins | {new_cost}",
        ],
    )


def greatest_common_divisor(rng: Random) -> Problem:
    a, b = draw_things(rng, 2)
    first = second = pile = 0
    while pile not in NUMBERS or pile in (first, second):
        first, second = rng.sample(NUMBERS, 2)
        pile = max(size for size in range(1, first + 1) if first % size == second % size == 0)
    return Problem(
        given={"first": first, "second": second},
        answer=pile,
        en=[
            f"{a.en} holds {first} coins and {b.en} holds {second}",
            "each lot is split into piles, all of the same size, with nothing left over",
            f"a pile has at most {pile} coins",
        ],
        zh=[
            f"{a.zh}里有{first}枚硬币，{b.zh}里有{second}枚",
            "把两份硬币各自分堆，所有堆都一样多，且没有剩余",
            f"每堆最多有{pile}枚硬币",
        ],
        fr=[
            f"{a.fr} contient {first} pièces et {b.fr} en contient {second}",
            "on répartit chaque lot en piles toutes de même taille, sans reste",
            f"une pile compte au plus {pile} pièces",
        ],
        code=[
            f"{a.code}, {b.code} = {first}, {second}",
            f"while {b.code}:",
            f"    {a.code}, {b.code} = {b.code}, {a.code} % {b.code}",
            f"result = {a.code}",
        ],
        math=[
            f"{a.math} = {first}",
            f"{b.math} = {second}",
            f"max{{n : n | {a.math} ∧ n | {b.math}}} = {pile}",
        ],
        structured=[
            f"{a.label} | coins | {first}",
            f"{b.label} | coins | {second}",
            f"largest pile that splits both evenly | coins | {pile}",
        ],
    )


CONCEPTS = (
    multi_step_evaluation,
    modular_arithmetic,
    proportional_reasoning,
    greatest_common_divisor,
)
