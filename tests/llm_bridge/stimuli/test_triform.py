import math
import re
from collections import Counter
from fractions import Fraction
from itertools import islice, product

import pytest

from llm_bridge.triform import DOMAINS, MAX_INSTANCES, build_triform, problems
from llm_bridge.triform.vocabulary import COLOURS, NOUNS, NUMBERS

CONCEPTS = [concept for concepts in DOMAINS.values() for concept in concepts]
each_concept = pytest.mark.parametrize("concept", CONCEPTS, ids=lambda concept: concept.__name__)


def instances(concept, count=40):
    return list(islice(problems(concept, 0), count))


def entailed(**given):
    """The one value of the asked fact in every world that fits the premises."""
    worlds = [
        {given["if"]: p, given["then"]: q} for p, q in product((0, 1), repeat=2) if q or not p
    ]
    (value,) = {w[given["asked"]] for w in worlds if w[given["known"][0]] == given["known"][1]}
    return bool(value)


def end_of(links):
    (end,) = {later for _, later in links} - {earlier for earlier, _ in links}
    return end


def turned(point, degrees, clockwise):
    angle = math.atan2(point[1], point[0]) + math.radians(-degrees if clockwise else degrees)
    return round(math.hypot(*point) * math.cos(angle)), round(math.hypot(*point) * math.sin(angle))


TRUTH = {
    "multi_step_evaluation": lambda start, added, factor, taken: (start + added) * factor - taken,
    "modular_arithmetic": lambda total, handful: math.fmod(total, handful),
    "proportional_reasoning": lambda count, cost, new_count: Fraction(cost, count) * new_count,
    "greatest_common_divisor": lambda first, second: math.gcd(first, second),
    "categorical_syllogism": lambda all: end_of(all),
    "modus_ponens": entailed,
    "contrapositive": entailed,
    "de_morgan": lambda denied, derived: all(
        eval(f"(not ({p} {denied} {q})) == (not {p} {derived} not {q})")
        for p, q in product((0, 1), repeat=2)
    ),
    "transitive_ordering": lambda above: [(end_of([pair[::-1] for pair in above]), end_of(above))],
    "set_intersection": lambda first, second: sorted(set(first) & set(second)),
    "set_difference": lambda first, second: sorted(set(first) - set(second)),
    "function_composition": lambda start, added, factor: factor * start + factor * added,
    "causal_chain": lambda links: end_of(links),
    "confounding": lambda links, asked: asked in links,
    "interventional_reasoning": lambda percent: percent,
    "direction_composition": lambda steps: tuple(map(sum, zip(*steps, strict=True))),
    "containment": lambda links: end_of(links),
    "mental_rotation": turned,
}


def test_the_design_is_complete_and_balanced():
    stimuli = build_triform()
    assert len(stimuli) == len({(row.concept, row.instance, row.form) for row in stimuli}) == 324
    forms = ["en", "zh", "fr", "code", "math", "structured"]
    assert Counter(row.form for row in stimuli) == dict.fromkeys(forms, 54)
    assert [count // 18 for count in Counter(row.domain for row in stimuli).values()] == [
        4,
        4,
        4,
        3,
        3,
    ]


@each_concept
def test_every_code_stimulus_runs_and_gives_the_specified_answer(concept):
    shipped = [row.text for row in build_triform() if row.concept == concept.__name__]
    assert shipped == [
        text for problem in instances(concept, 3) for text in problem.texts().values()
    ]
    for problem in instances(concept):
        names = {}
        exec(problem.texts()["code"], names)
        assert names["result"] == problem.answer == TRUTH[concept.__name__](**problem.given)


@each_concept
def test_the_three_languages_state_the_same_numbers_and_things(concept):
    for problem in instances(concept):
        texts = problem.texts()
        numbers = {form: set(re.findall(r"-?\d+", texts[form])) for form in ("en", "zh", "fr")}
        assert numbers["en"] == numbers["zh"] == numbers["fr"]
        for colour in COLOURS:
            french = rf"\b({colour.fr_masculine}|{colour.fr_feminine})s?\b"
            in_english = bool(re.search(rf"\b{colour.en}\b", texts["en"]))
            assert in_english == (colour.zh in texts["zh"]) == bool(re.search(french, texts["fr"]))
        assert not re.search("[A-Za-z]", texts["zh"])
        assert not re.search(
            r"\b(de le|à le|le [aeiou]|la [aeiou]|si il)", texts["fr"], re.IGNORECASE
        )


@each_concept
def test_every_form_ends_with_a_numeric_answer(concept):
    markers = {
        "en": "Therefore",
        "zh": "因此",
        "fr": "Par conséquent",
        "code": "assert",
        "math": "⊢",
    }
    for problem in instances(concept):
        for form, text in problem.texts().items():
            premises, conclusion = text.split(markers.get(form, "conclusion:"))
            assert len(premises) > 3
            if type(problem.answer) is int:
                assert str(problem.answer) in re.findall(r"\d+", conclusion)
                assert problem.answer in NUMBERS


def test_no_two_texts_are_equal_up_to_the_limit():
    stimuli = build_triform(MAX_INSTANCES, seed=3)
    assert len({row.text for row in stimuli}) == len(stimuli) == 18 * 6 * MAX_INSTANCES
    with pytest.raises(ValueError, match="1 to 200"):
        build_triform(MAX_INSTANCES + 1)


def test_no_text_names_a_concept_or_rule():
    names = (
        r"evaluat|\bmod|remainder|proportion|ratio|gcd|pgcd|divisor|diviseur|euclid|syllog|ponens|"
        r"tollens|contrapos|morgan|transitiv|intersect|diff[eé]renc|compos|causal|chain|chaîne|"
        r"confound|confusion|interven|direction|containment|inclusion|rotat|"
        r"余数|比例|公约数|公因数|三段论|逆否|摩根|传递|交集|差集|复合|因果|混杂|干预|方向|包含|旋转"
    )
    assert [row.text for row in build_triform(30) if re.search(names, row.text, re.I)] == []


@each_concept
def test_every_concept_draws_on_every_noun_and_colour(concept):
    english = " ".join(problem.texts()["en"] for problem in instances(concept, 150))
    assert all(f" {word.en}" in english for word in (*NOUNS, *COLOURS))


def test_a_seed_fixes_the_set_and_more_instances_extend_it():
    assert set(build_triform(3, seed=1)) < set(build_triform(5, seed=1))
    assert len(set(build_triform(seed=1)) & set(build_triform(seed=2))) < 10
