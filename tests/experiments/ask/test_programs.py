"""A program as the hypothesis: its verdicts on a planted model, and its swaps by plain hooks."""

import json
import re
import subprocess
import sys
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import subspan
from experiments.ask.program.examples import example_tables
from experiments.ask.program.hypothesis import Hypothesis
from experiments.ask.program.running import load_programs
from experiments.run_folder.files import where
from experiments.tables.columns import read_columns
from experiments.tools.calibrate import hypotheses
from stats.errors import InputError
from subspan import named
from tests import command_line
from tests.manual import DOCS
from tests.own_modules import Flax, wrapped
from tests.tiny_models import tiny_encoder, tiny_model

FOLLOWS, NOT = "follows the program", "does not follow"
NOUNS, KINDS, WIDTH = 96, 4, 24
QUESTIONS = ["capital", "language", "pronoun"]
ANSWERS = [
    *(f"{question}{kind}" for question in QUESTIONS[:2] for kind in range(KINDS)),
    "he",
    "she",
]
WORDS = [*ANSWERS, *QUESTIONS, "so", *(f"w{number}" for number in range(NOUNS))]
HELD, ASKED, COPIED = slice(0, 6), slice(6, 9), slice(9, 15)  # coordinates


class Noisy(nn.Module):
    def __init__(self, copies):
        super().__init__()
        self.copies, self.noise = copies, nn.Linear(9, 9)

    def forward(self, x):
        copied = x[..., HELD].cumsum(dim=1) * self.copies
        return x + torch.cat([0 * x[..., :9], copied, self.noise(x[..., 15:]).tanh() / 20], dim=2)


class Lookup(nn.Module):
    """A noun holds its country and gender. The third block copies both to the question."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        table, nouns = torch.randn(len(WORDS), WIDTH) / 20, torch.arange(NOUNS)
        table[nouns - NOUNS, nouns % KINDS] += 1
        table[nouns - NOUNS, KINDS + nouns // KINDS % 2] += 1
        table[len(ANSWERS) : len(ANSWERS) + 3, ASKED] += torch.eye(3)
        self.table = nn.Parameter(table)
        self.blocks = nn.ModuleList(Noisy(copies) for copies in (0, 0, 1, 0))

    def forward(self, ids):
        x = self.table[ids]
        for block in self.blocks:
            x = block(x)
        country, gender = x[..., COPIED].split([KINDS, 2], dim=2)
        logits = self.logits(country, gender, x[..., ASKED].split(1, dim=2))
        return nn.functional.pad(4 * logits, (0, len(WORDS) - logits.shape[2]))

    def logits(self, country, gender, asked):
        parts = zip(asked, (country, country, gender), strict=True)
        return torch.cat([2 * at + own for at, own in parts], 2)


def table_of(questions=QUESTIONS):
    """`guess` is the country, but for every seventh noun."""
    rows = [
        {
            "text": f"so w{noun} {question}",
            "Noun": f"w{noun}",
            "question": question,
            "country": noun % KINDS,
            "gender": noun // KINDS % 2,
            "guess": (noun + (noun % 7 == 0)) % KINDS,
        }
        for noun in range(NOUNS)
        for question in questions
    ]
    return pd.DataFrame(rows)


def answer(row, country, gender=None):
    if row["question"] == "pronoun":
        return ("he", "she")[int(row["gender"] if gender is None else gender)]
    return f"{row['question']}{country}"


def two_attributes(row):
    return answer(row, named("country", row["country"]), named("gender", row["gender"]))


def by_country(row):
    return answer(row, named("country", row["country"]))


def false_step(row):
    offset = int(row["Noun"][1:]) // 8
    return answer(row, (named("code", (int(row["country"]) + offset) % KINDS) - offset) % KINDS)


def correlate(row):
    return answer(row, named("guess", row["guess"]))


def correlate_with_exceptions(row):
    error = int(row["country"]) - int(row["guess"])
    return answer(row, (named("guess", int(row["guess"])) + error) % KINDS)


def own_copy(row):
    copy = named("copy", row["country"])
    return answer(row, copy if row["question"] == "capital" else row["country"])


@pytest.fixture
def asked(tmp_path, without_figures):
    def ask(program, table=None, net=None, **options):
        net = net or Lookup()
        options = {"at": "noun", "out": tmp_path / "run", "program": program} | options
        table = table_of() if table is None else table
        return subspan.ask(table, subspan.wrap(net, blocks=net.blocks), WORDS, **options)

    return ask


@pytest.fixture(scope="module")
def attributes(tmp_path_factory):
    net, out = Lookup(), tmp_path_factory.mktemp("attributes")
    model = subspan.wrap(net, blocks=net.blocks)
    return subspan.ask(table_of(), model, WORDS, program=two_attributes, at="noun,last", out=out)


def test_each_true_variable_follows_where_the_model_holds_it_and_leaves_the_other_alone(attributes):
    verdicts = attributes.verdicts.set_index(["variable", "position"])
    assert set(verdicts["interchange"]) == {FOLLOWS}
    assert set(verdicts["verdict"]) == {"decodable and used"}
    assert (verdicts[["accuracy", "kept"]] >= 0.95).all(axis=None)
    assert set(verdicts.xs("noun", level=1)["layer"]) <= {0, 1}
    assert set(verdicts.xs("last", level=1)["layer"]) == {2}
    whole = where(attributes.tables["interchange"], condition="whole", position="noun", layer=0)
    assert whole["accuracy"].min() >= 0.95
    assert whole["kept"].max() <= 0.05  # so the pairs that should stay are a real test


def test_an_expected_answer_is_neither_the_texts_own_nor_the_sources(attributes):
    pairs, own = attributes.tables["program_pairs"], attributes.tables["examples"]["answer"]
    changed, kept = pairs[pairs["changed"]], pairs[~pairs["changed"]]
    for side in ("row", "source_row"):
        assert (changed["answer"].to_numpy() != own[changed[side]].to_numpy()).all()
    assert kept["answer"].tolist() == own[kept["row"]].tolist() != []
    nouns = attributes.tables["examples"]["table.noun"]
    for _, of_variable in pairs.groupby("variable"):
        used = of_variable.melt("set", ["row", "source_row"], value_name="at")
        assert used["set"].groupby(nouns[used["at"]].to_numpy()).nunique().max() == 1


def test_the_report_opens_with_the_graph_and_opens_without_a_framework(attributes):
    graph = attributes.tables["program_graph"]
    edges = {(at.source_kind, at.source, at.target_kind, at.target) for at in graph.itertuples()}
    assert edges == {
        *(("column", name, "variable", name) for name in ("country", "gender")),
        *(("variable", name, "answer", "answer") for name in ("country", "gender")),
        ("column", "question", "answer", "answer"),
    }
    assert attributes.figure.name == "program.png"
    assert attributes.figure.is_file()
    assert "swaps of country and gender" in attributes.answer[0]
    code = f"import subspan, sys; print(subspan.load({str(attributes.path)!r}).answer)"
    code += "; assert not {'jax', 'torch'} & set(sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    assert printed.stdout.decode().strip() == str(attributes.answer)


def test_a_variables_subspace_is_the_planted_one(attributes):
    gender = attributes.subspace(at="noun", layer=0, variable="gender")
    assert list(gender.means) == ["0", "1"]
    assert gender.basis[0, KINDS + 1] - gender.basis[0, KINDS] == pytest.approx(2**0.5, abs=0.02)
    with pytest.raises(InputError, match="country, gender"):
        attributes.subspace(at="noun", layer=0)


@pytest.mark.parametrize(
    ("program", "words", "cause"),
    [
        (false_step, [NOT], "below_half"),
        (own_copy, [NOT], "entangled"),
        (correlate_with_exceptions, [NOT], None),
        (correlate, [NOT, "inconclusive"], None),
    ],
)
def test_an_impostor_does_not_follow(program, words, cause, asked):
    (verdict,) = asked(program).verdicts.itertuples()
    assert verdict.interchange in words
    assert cause in (None, verdict.interchange_cause)
    assert verdict.verdict != "decodable and used"


def test_only_the_exceptions_expose_a_close_correlate(asked):
    table = table_of(QUESTIONS[:2])
    is_exception = table["Noun"].str[1:].astype(int) % 9 == 0
    result = asked(
        correlate_with_exceptions, table.assign(guess=(table["country"] + is_exception) % KINDS)
    )
    checks = where(result.tables["interchange_checks"], read_out=False).set_index("measure")
    assert checks["passed"][["best", "means"]].all()
    assert result.verdicts["interchange_cause"].item() == "correlate"


def test_a_mixture_of_a_true_variable_and_noise_does_not_follow(asked):
    table = table_of().assign(noise=np.random.default_rng(0).integers(3, size=3 * NOUNS))
    result = asked(lambda row: answer(row, named("both", (row["country"], row["noise"]))[0]), table)
    assert result.verdicts["interchange"].item() in (NOT, "inconclusive")


def test_a_true_variable_beside_a_false_one_is_not_the_whole_program(asked):
    def program(row):
        return false_step({**row, "Noun": row["noun"], "country": named("country", row["country"])})

    verdicts = asked(program, layers=[1]).verdicts
    assert verdicts["interchange"].tolist() == ["acts as the variable", NOT]


class Either(Lookup):
    """It gives the second answer of a question if the country is odd or the gender is."""

    def logits(self, country, gender, asked):
        either = country[..., 1::2].sum(dim=2, keepdim=True) + gender[..., 1:] - 0.5
        return torch.cat(
            [9 * at + side for at in asked[:2] for side in (-either, either, -9 * at, -9 * at)], 2
        )


def test_the_terms_of_a_true_disjunction_pass_on_their_exceptions(asked):
    def program(row):
        return answer(row, named("odd", int(row["country"]) % 2) | named("she", int(row["gender"])))

    result = asked(program, table_of(QUESTIONS[:2]), Either(), layers=[1])
    assert set(result.verdicts["interchange"]) == {FOLLOWS}
    assert "exceptional_sources" in set(result.tables["interchange_checks"]["measure"])


def test_programs_about_unrelated_variables_are_no_rivals(asked):
    def by_question(row):
        return answer({**row, "question": named("question", row["question"])}, row["country"])

    result = asked({"true": by_country, "false": by_question}, layers=[1])
    assert "both may be right" in result.answer[0]


def test_with_one_question_a_variable_is_only_the_output(asked):
    result = asked(by_country, table_of(["capital"]))
    assert result.verdicts["interchange"].item() == "only the output"
    assert "another question" in result.answer[1]


def test_the_token_itself_is_trivial(asked):
    table = table_of()[: 3 * KINDS]
    copies = [
        table.assign(text=table["text"].str.replace("so", f"so {a} {b}"))
        for a in QUESTIONS
        for b in ["so", *ANSWERS[:7]]
    ]
    result = asked(by_country, pd.concat(copies))
    assert result.verdicts["interchange"].item() == "trivial"


def test_a_model_that_always_gives_the_commonest_answer_is_not_swapped(asked):
    table = table_of(QUESTIONS[:2]).query("country == 0")
    table["rare"] = (table["Noun"].str[1:].astype(int) % 16 == 0).astype(int)
    result = asked(lambda row: answer(row, named("rare", row["rare"])), table)
    assert result.tables["behaviour"]["agreement"].item() == 0.75
    assert "interchange" not in result.tables
    assert "cannot do the task" in result.answer[0]


def test_a_variable_is_not_denied_where_the_model_fails_its_question(asked):
    def program(row):
        return answer(row, named("country", row["country"]), 1 - named("other", int(row["gender"])))

    verdicts = asked(program, layers=[1]).verdicts.set_index("variable")
    assert verdicts["interchange"].tolist() == ["follows in part", "not tested"]
    assert verdicts["interchange_cause"]["other"] == "unable"


@pytest.mark.parametrize("rival", [false_step, correlate, correlate_with_exceptions])
def test_the_right_one_of_two_rivals_is_named(rival, asked):
    result = asked({"01": rival, "1": by_country}, layers=[1, 3])
    assert re.search('(favour|sides with) "1"', result.answer[0])


def test_for_rivals_that_never_disagree_the_report_says_which_rows_to_add(asked):
    def by_flag(row):
        return answer(row, named("flag", row["flag"]))

    table = table_of().assign(flag=lambda table: table["country"])
    result = asked({"country": by_country, "flag": by_flag}, table, layers=[1])
    assert re.search(r"add rows like row \d+ but with (country|flag) = '\d'", result.answer[0])


def test_a_variable_that_cannot_be_studied_leaves_the_others(asked):
    def program(row):
        named("text", row["text"]), named("unused", row["gender"]), named("constant", 1)
        return by_country(row)

    verdicts = asked(program, layers=[1]).verdicts.set_index("variable")
    assert verdicts["interchange"].tolist() == ["not tested"] * 3 + [FOLLOWS]
    assert verdicts["interchange_reason"]["unused"] == "no pair can change the output"
    assert "in every row" in verdicts["interchange_reason"]["constant"]


def test_work_is_reused_until_the_program_does_something_else(asked, tmp_path):
    def keys():
        stages = json.loads((tmp_path / "run/manifest.json").read_text())["stages"]
        return stages["steps-block-noun"]["key"]

    def reworded(row):
        return by_country(row)

    asked({"mine": by_country}, layers=[1])
    first, again = keys(), asked({"mine": reworded}, layers=[1], at="noun,last")
    assert keys() == first
    assert "reworded" in again.tables["programs"]["text"].item()
    assert again.verdicts["position"].tolist() == ["noun", "last"]
    assert asked({"mine": false_step}, layers=[1]).verdicts["variable"].tolist() == ["code"]


class Ruler(nn.Module):
    """It holds a noun's number along one direction, and says which quarter that lies in."""

    def __init__(self):
        super().__init__()
        self.inner = Lookup()
        self.inner.table.data[:, 0] = torch.arange(len(WORDS)).sub(len(WORDS) - NOUNS).clamp(0) / 30
        self.blocks = self.inner.blocks

    def forward(self, ids):
        x = self.inner.table[ids]
        for block in self.blocks:
            x = block(x)
        near = -(((x[..., COPIED][..., :1] * 30 - torch.tensor([12.0, 36, 60, 84])) / 24) ** 2)
        logits = torch.cat([20 * at + near for at in x[..., ASKED].split(1, dim=2)[:2]], 2)
        return nn.functional.pad(logits, (0, len(WORDS) - 2 * KINDS), value=-99)


def test_a_number_is_swapped_like_a_category(tmp_path, without_figures):
    def program(row):
        return answer(row, named("size", int(row["noun"][1:]), kind="number") // 24)

    net, table = Ruler(), table_of(QUESTIONS[:2])[["text", "Noun", "question"]]
    model = subspan.wrap(net, blocks=net.blocks)
    result = subspan.ask(table, model, WORDS, program=program, at="noun", out=tmp_path)
    assert result.verdicts["interchange"].item() in (FOLLOWS, "follows in part")
    assert result.subspace(at="noun", layer=0).direction(90)[0] > 1


# Any model's swaps, whether or not it can do the task

SPELLED = {"a": [{"the", "a"}, "is it", "is not"], "b": ["x", "if x then y", "of"]}


def spelled(row):
    return SPELLED[row["question"]][named("kind", int(row["kind"]))]


def single(row):
    return {"a": ["red", "hot", "is"], "b": ["of", "and", "in"]}[row["question"]][
        named("kind", int(row["kind"]))
    ]


def short_texts():
    rng = np.random.default_rng(0)
    words = ["".join(letters) for letters in rng.choice(list("bcdfg"), (60, 5))]
    rows = [(word, question, number % 3) for number, word in enumerate(words) for question in "ab"]
    table = pd.DataFrame(rows, columns=["word", "question", "kind"])
    return table.assign(text="So " + table["word"] + " and " + table["question"])


@pytest.fixture
def any_model(monkeypatch, without_figures):
    monkeypatch.setattr("experiments.ask.program.behaviour.COMPETENT", -1)


@pytest.mark.parametrize("program", [spelled, single])
def test_the_shares_of_answers_match_plain_hooks(program, tokenizer, tmp_path, any_model):
    model, table, layer = tiny_model(), short_texts(), 0
    options = {"at": "last", "layers": [layer], "join": "space", "preset": "smoke"}
    result = subspan.ask(table, model, tokenizer, program=program, out=tmp_path, **options)
    found, own = result.subspace(layer=layer), result.tables["examples"]["answer"]
    prompts = tokenizer(table["text"].tolist())["input_ids"]

    def hooked(ids, hook):
        with model.transformer.h[layer].register_forward_hook(hook), torch.no_grad():
            return model(torch.tensor([ids])).logits[0].log_softmax(-1)

    def read(row):
        seen = []
        hooked(prompts[row], lambda _, __, out: seen.append(out.reshape(-1, 32)[-1].clone()))
        return seen[0]

    def likeliest(row, change):
        def edit(_, __, out):
            out.view(-1, 32)[len(prompts[row]) - 1] += change

        def probability(member):
            ids = tokenizer(f" {member}")["input_ids"]
            scores = hooked(prompts[row] + ids, edit)[len(prompts[row]) - 1 :]
            return scores[range(len(ids)), ids].sum().exp()

        return max(set(own), key=lambda option: sum(map(probability, option.split("|"))))

    basis, means = torch.tensor(found.basis), torch.tensor(np.stack([*found.means.values()]))
    changes = {
        "whole": lambda row, source: read(source) - read(row),
        "means": lambda row, source: (read(source) - read(row)) @ basis.T @ basis,
        "shift": lambda row, source: means[table["kind"][source]] - means[table["kind"][row]],
    }
    pairs, seen = where(result.tables["program_pairs"], set="test"), set()
    for condition, change in changes.items():
        both = zip(pairs["row"], pairs["source_row"], strict=True)
        said = np.array([likeliest(row, change(row, source)) for row, source in both])
        is_own, is_sources = (said == own[pairs[side]].to_numpy() for side in ("row", "source_row"))
        is_right, changed = said == pairs["answer"].to_numpy(), pairs["changed"].to_numpy()
        shares = [is_right, is_own, is_sources & ~is_own, ~(is_right | is_own | is_sources)]
        expected = [*(at[changed].mean() for at in shares), is_right[~changed].mean()]
        row = where(result.tables["interchange"], condition=condition)
        columns = ["accuracy", "unchanged", "source", "other", "kept"]
        assert row[columns].iloc[0].tolist() == pytest.approx(expected)
        seen.add(tuple(expected))
    assert len(seen) > 1  # the edits do matter


def test_a_flax_module_gives_what_its_twin_in_pytorch_does(tokenizer, tmp_path, any_model):
    model, options = tiny_model(), {"program": single, "layers": [0], "preset": "smoke"}
    model.lm_head.bias = nn.Parameter(torch.zeros(model.config.vocab_size))
    found = [
        subspan.ask(short_texts(), each, tokenizer, out=tmp_path / name, join="space", **options)
        for name, each in {"torch": model, "flax": wrapped(Flax(model))}.items()
    ]
    first, second = (at.tables["interchange"].set_index("condition")["accuracy"] for at in found)
    shared = ["whole", "means", "shift"]
    assert first[shared].tolist() == pytest.approx(second[shared].tolist())


def test_heads_all_tokens_and_an_encoder_are_swapped_too(tmp_path, any_model):
    options = {"program": single, "parts": "mlp,head", "at": "word,all,mean", "layers": [0, 1]}
    result = subspan.ask(
        short_texts(), *tiny_encoder("bert"), out=tmp_path, preset="smoke", **options
    )
    verdicts = result.verdicts.set_index("position")
    assert set(verdicts["interchange_reason"]["mean"]) == {"this position is only read"}
    swapped = verdicts.drop("mean")
    assert len(swapped.dropna(subset="accuracy")) == 4
    assert where(swapped, part="head")["sites"].str.fullmatch(r"([01]\.\d ?)+").all()


# Mistakes

MISTAKES = {
    'return {"capital": "a"}[named("q", row["question"])]': r"line 4, in row 3: KeyError: 'lang",
    'return named("town", row["town"])': r"line 4, in row 2: the table has no column 'town'.*city",
    'return str(named("coin", random.random()))': r"line 4, in row \d+: 'coin' is .*deterministic",
    'return named("q", row["question"]) + str(next(CALLS))': r"line 3, in row \d+: the answer is",
    'return row["city"]': r"line 3: the program names no variable, in row 2",
    'named("q", row["question"]); return row["city"]': r"line 4: no swap of 'q' .* row \d+ keeps",
    'named("q", row["question"])': r"line 3, in row 2: the program returns None",
    'return named("q", row["city"][8:]) + "a"': r"line 4, in row 2: 'q' is ''. Name",
    'return named("q", [row["city"]])[0]': r"line 4, in row 2: 'q' is \[",
    'return named(row["question"], row["city"])': r"line 4: 'capital' is not named alike.* row 3",
    'return named("q", row["question"], kind="circle")': r"line 4: A circle needs period",
    'return {row["city"]: "a"}[named("c", row["city"])]': r"line 4, in row \d+ with c = .* from",
}


@pytest.mark.parametrize(("line", "message"), MISTAKES.items())
def test_a_mistake_is_named_with_its_line_and_row_before_the_model_loads(
    line, message, model_folders, tmp_path, monkeypatch
):
    monkeypatch.setattr("experiments.language_models.language_model.ModelSource.trained", None)
    start = "from subspan import named; import itertools, random\nCALLS = itertools.count()\n"
    (file := tmp_path / "mine.py").write_text(f"{start}def program(row):\n    {line}\n")
    table, model = DOCS / "examples/cities.csv", model_folders[0]
    result = command_line.subspan(
        "ask", table, "--program", file, "--model", model, "--out", tmp_path / "run"
    )
    assert result.status == 2
    assert re.search(rf"mine\.py, {message}", " ".join(result.err.split()))
    assert not (tmp_path / "run").exists()


def test_a_function_gets_the_same_messages_and_the_options_of_a_label_are_refused(asked):
    calls = count()
    with pytest.raises(InputError, match=r"test_programs\.py, line \d+, in row 287: 'n' is"):
        asked(lambda row: str(named("n", next(calls))))
    with pytest.raises(InputError, match="Leave out --match"):
        asked(by_country, kind="number")


def test_a_swap_without_an_answer_is_left_out():
    def program(row):
        country = named("country", row["country"])
        return None if country == "3" != row["country"] else answer(row, country)

    hypothesis = Hypothesis(read_columns(table_of(), None), load_programs(program), ["noun"], 0)
    changed = where(example_tables(hypothesis)["program_pairs"], changed=True)["answer"]
    assert set(changed.str[-1]) == set("012")


def test_the_calibrations_programs_have_the_answers_that_they_claim():
    rows = read_columns(hypotheses.sentences(np.random.default_rng(0), 0.8), None).rows
    right = list(map(hypotheses.by_number, rows))
    for case in hypotheses.CASES.values():
        for program in filter(None, [case.program, case.rival]):
            agreement = np.mean(np.array(list(map(program, rows))) == right)
            assert 0.7 < agreement < 0.9 if program is hypotheses.by_animacy else agreement == 1
