"""Each answer is computed from what the text says, by other means than the set's own."""

import math
import re
from collections import Counter

import pytest

from llm_bridge.matched import MAX_INSTANCES, build_matched
from llm_bridge.triform.problem import FORMS
from stats.errors import InputError

STIMULI = build_matched(9, seed=3)


def by_counting(concept, a, b):
    first, second = [1] * a, [1] * b
    return {
        "sum": len(first + second),
        "difference": len(first[b:]),
        "product": len(first * b),
        "remainder": len(first[a // b * b :]),
        "larger": sorted([a, b])[1],
        "smaller": sorted([a, b])[0],
        "concatenation": int(f"{a}{b}"),
        "successor": len([*first, 1]),
        "predecessor": len(first[1:]),
        "ten_more": len(first + [1] * 10),
        "double": len(first + first),
        "triple": len(first * 3),
        "tenfold": int(f"{a}0"),
        "half": len(first[::2]),
        "square": len(second * b),
        "cube": len(second * b * b),
    }[concept]


def numbers(row):
    """The two that the text states. A formula may have small constants of its own."""
    found = re.findall(r"[0-9]+", row.text)
    return map(int, found[-2:] if row.text.startswith("g(") else found[:2])


def test_every_answer_follows_from_the_numbers_in_its_text():
    for row, answer in STIMULI.items():
        assert answer == str(by_counting(row.concept, *numbers(row))), row


def test_every_program_prints_its_answer(capsys):
    programs = {row.text: answer for row, answer in STIMULI.items() if row.form == "code"}
    for program in programs:
        exec(program, {})
    assert capsys.readouterr().out.split() == list(programs.values())


_NOTATION = {
    r"(\w) ∨ (\w)": r"max(\1, \2)",
    r"(\w) ∧ (\w)": r"min(\1, \2)",
    r"x ?[∥⌢] ?y": "int(str(x) + str(y))",
    r"∑[{(](.*)[})]": r"sum([\1])",
    r"∏{(.*)}": r"prod([\1])",
    r"sup{(.*)}": r"max(\1)",
    r"inf{(.*)}": r"min(\1)",
    r"\|(.*)\|": r"abs(\1)",
    r"⌊(.*)⌋": "floor(\\1)",
    r"⌈(.*)⌉": "ceil(\\1)",
    r"([\dy½])(x|floor)": r"\1*\2",
    r"S⁻¹\(": "(-1 + ",
    r"S¹⁰\(": "(10 + ",
    r"S⁵\(": "(5 + ",
    r"S\(": "(1 + ",
    "mod": "%",
}
_SIGNS = {"−": "-", "×": "*", "·": "*", "÷": "/", "½": ".5", "²": "**2", "³": "**3"}


def test_every_formula_has_the_value_of_its_answer():
    for row, answer in STIMULI.items():
        if row.form == "math":
            formula = re.search(r"(?:⇒|z =|:=) (.*?)(?: =$| ∴|, g\()", row.text)[1]
            for pattern, python in _NOTATION.items():
                formula = re.sub(pattern, python, formula)
            formula = formula.translate(str.maketrans(_SIGNS | {"⁺": "+1", "⁻": "-1"}))
            names = vars(math) | dict(zip("xy", numbers(row), strict=True))
            assert eval(formula, names) == int(answer), row.text


def test_the_design_is_full_and_an_instance_differs_only_in_one_phrase():
    stimuli = build_matched()
    assert len({row.text for row in stimuli}) == len(stimuli) == 16 * 6 * 6
    assert list(Counter(row.form for row in stimuli).items()) == [(form, 96) for form in FORMS]
    for form in FORMS:
        frames = set()
        for instance in "012345":
            rows = [row for row in stimuli if (row.instance, row.form) == (instance, form)]
            assert len({stimuli[row] for row in rows}) == 16
            assert len({(row.text[:8], row.text[-1], *numbers(row)) for row in rows}) == 1
            frames.add(re.sub(r"\d+", "", rows[0].text))
        assert len(frames) == 3


def test_seeds_change_the_numbers_and_more_instances_extend_fewer():
    assert build_matched(3).items() < build_matched(MAX_INSTANCES).items()
    assert build_matched(3, seed=1) != build_matched(3)
    with pytest.raises(InputError, match="1 to 30 instances"):
        build_matched(MAX_INSTANCES + 1)
