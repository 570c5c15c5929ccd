"""Use, scored on the answer."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

from experiments.fars.built_in import MATCHED
from experiments.fars.causal.answer_patch import patch_answers
from experiments.fars.causal.answer_summary import answer_evidence, default_pairs
from experiments.fars.causal.answers import Questions, score_answers
from experiments.fars.design import Design, DesignError
from experiments.fars.geometry.spelling import COLUMNS
from experiments.fars.verdicts import judge_claims
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from experiments.run_folder.files import read_table, where
from llm_bridge.last_token import read_last_tokens
from llm_bridge.loading.prompts import PLAIN
from stats.edits import CLEAN
from stats.inputs import Scores
from tests.command_line import succeed
from tests.experiments.fars.simulation import SETTINGS, World
from tests.experiments.fars.test_interventions import projector
from tests.tiny_models import tiny_model

FULL = MATCHED.build(3, 0)
D = Design.of(
    [row for row in FULL.only(range(6))[0].stimuli if row.form in ("en", "zh", "code")],
    FULL.answers,
)


def questions_of(design, model, tokenizer):
    source = ModelSource(Loaded(model, tokenizer, "tiny"), Loading(), 0)
    return Questions.of(
        design, source, PLAIN, source.tokenize([r.text for r in design.stimuli], PLAIN)
    )


def plain_probability(model, prompt, answer, layer=None, vector=None):
    def replace_last(module, arguments, output):
        output[0, len(prompt) - 1] = torch.tensor(vector)

    hook = layer is not None and model.model.layers[layer].register_forward_hook(replace_last)
    with torch.no_grad():
        logits = model(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
    if hook:
        hook.remove()
    return logits.softmax(dim=1)[range(len(answer)), answer].prod().item()


def test_a_row_is_what_one_hooked_forward_gives(tokenizer):
    model = tiny_model("llama")
    questions = questions_of(D, model, tokenizer)
    hooked = questions.source.trained()
    activations = read_last_tokens(hooked, questions.prompts)
    table = patch_answers(hooked, questions, activations, "zh-en", [0, 1], replace(SETTINGS, k=3))
    row_of, x = {row.cell: at for at, row in enumerate(D.stimuli)}, activations[:, 1].astype(float)
    rows = table[(table["layer"] == 1) & table["method"].isin(["fars", "donors_answer"])]
    assert rows["answer"].str.len().max() > 1
    for row in rows.itertuples():
        target = row_of[row.concept, row.instance, "en"]
        donor = row_of[row.donor_concept, row.donor_instance, "zh"]
        asked = donor if row.method != "fars" else row_of[row.donor_concept, row.instance, "en"]
        assert row.answer == D.answers[D.stimuli[asked]] != D.answers[D.stimuli[target]]
        fitted = ~np.isin(D.part, D.part[[target, donor]]) & (D.form != D.form[target])
        vector = x[target] + (x[donor] - x[target]) @ projector(x, fitted, D.concept, 3)
        whole = tokenizer(f"{D.stimuli[target].text} {row.answer}")["input_ids"]
        prompt = questions.prompts[target]
        assert whole[: len(prompt)] == prompt
        answer = whole[len(prompt) :]
        expected = [plain_probability(model, prompt, answer, *edit) for edit in ((), (1, vector))]
        assert [row.unpatched, row.probability] == pytest.approx(expected, rel=1e-2)


class Digits:
    """Writes a space and each digit as tokens of their own."""

    def __call__(self, text, **_):
        if not isinstance(text, str):
            return {"input_ids": [self(each)["input_ids"] for each in text]}
        return {"input_ids": [ord(character) for character in text]}

    def decode(self, ids):
        return "".join(map(chr, ids))


class Parrot:
    """Writes a fixed continuation of each text."""

    depth, tokenizer = 1, Digits()
    text_config = type("Config", (), {"vocab_size": 2**16})

    def __init__(self, write):
        self.write = write

    def run(self, inputs, interventions):
        written = [
            self.write(D.answers[D.stimuli[text]]).ljust(9, ".")[: len(answer)]
            for text, answer in enumerate(inputs.answers)
        ]
        return Scores(None, None, np.array([list(map(ord, "".join(written)))]))


@pytest.mark.parametrize(
    ("write", "correct"),
    [(str, True), ("{} cm".format, True), ("{}0".format, False), ("0{}".format, False)],
)
def test_an_answer_is_right_only_if_it_is_written_whole_and_then_ends(write, correct):
    parrot = Parrot(write)
    prompts = [parrot.tokenizer(row.text)["input_ids"] for row in D.stimuli]
    questions = Questions.of(D, parrot, PLAIN, prompts)
    # English gets the space before its answer as part of the prompt. Chinese has none.
    assert [questions.prompts[row][-1] == ord(" ") for row in range(2)] == [True, False]
    assert set(score_answers(parrot, questions)["correct"]) == {correct}


def verdict_on_use(world):
    table = patch_answers(world, world, world.activations, "en-fr", [1], SETTINGS)
    at_chance = pd.DataFrame([{"metric": "probe", "beats_chance": False}], columns=COLUMNS)
    (row,) = (
        judge_claims(answer_evidence(table), "m", SETTINGS, spelling=at_chance)
        .tables["claims"]
        .itertuples()
    )
    return row.verdict, row.not_shown_to_beat


def test_a_patch_that_only_upsets_the_answer_is_not_use():
    class Fragile(World):
        def run(self, inputs, edits):
            """Any patch spreads the probability over all the concepts' answers."""
            scores = np.full((len(edits), len(inputs)), np.log(1 / 16))
            scores[[each == CLEAN for each in edits]] = -9
            return Scores(scores > 0, scores, None)

    verdict, unbeaten = verdict_on_use(Fragile("planted", 0, design=FULL))
    assert (verdict, "no patch" in unbeaten) == ("not supported", False)


def test_a_patch_that_carries_the_donors_own_answer_is_not_use():
    class Copying(World):
        def tokens(self, row, answer):
            """The donor's own answer is scored as its concept's, and gains more than any."""
            lent = [FULL.answers[other] for other in FULL.stimuli[(row + 6) % 18 :: 18]]
            return [16 + lent.index(answer)] if answer in lent else super().tokens(row, answer)

        def run(self, inputs, edits):
            concepts = np.ravel(inputs.answers)
            scores = super().run(replace(inputs, answers=concepts[:, None] % 16), edits)
            return scores._replace(log_probability=scores.log_probability - (concepts < 16))

    assert verdict_on_use(World("planted", 0, design=FULL)) == ("supported", "")
    assert verdict_on_use(Copying("planted", 0, design=FULL)) == (
        "not supported",
        "the donor's own answer",
    )


def test_answers_that_do_not_vary_by_instance_cannot_show_use():
    design = replace(FULL, answers={row: row.concept for row in FULL.stimuli})
    with pytest.raises(DesignError, match="differ by concept and by instance"):
        verdict_on_use(World("planted", 0, design=design))


def test_each_form_that_the_model_can_do_is_patched_from_the_best_other():
    assert default_pairs(pd.Series({"a": 0.6, "b": 0.2, "c": 0.9})) == ["c-a", "a-c"]
    assert default_pairs(pd.Series({"a": 0.9})) == []


def test_only_a_form_that_the_model_can_do_gets_a_verdict(model_folders, tmp_path, monkeypatch):
    figures = {}
    monkeypatch.setattr(
        "experiments.report.page._save_figures",
        lambda _, named, *kinds: figures.update(named) or {},
    )
    table = pd.DataFrame(D.stimuli).assign(answer=[D.answers[row] for row in D.stimuli])
    table.to_csv(tmp_path / "own.csv", index=False)
    command = ["llm-patch", "--model", model_folders[1], "--stimuli", tmp_path / "own.csv"]
    command += ["--preset=smoke", "--out", tmp_path / "run", "--pair=en-code", "--pair=code-en"]
    assert "gets no verdict, because too few answers are right" in succeed(*command).out
    assert not (tmp_path / "run/tables/answer_patching.csv").exists()

    # Other answers are measured again from the same activations, here by a model that knows code.
    table.assign(answer=table["answer"] + "0").to_csv(tmp_path / "own.csv", index=False)
    monkeypatch.setattr(
        "experiments.fars.stages.answer_stages.score_answers",
        lambda *given: score_answers(*given).eval("correct = form == 'code'"),
    )
    result = succeed(*command, "--json")
    assert (
        "Reusing patches of en-code" in result.err,
        "Running test of the model's answers" in result.err,
    ) == (True, True)
    by_form = pd.DataFrame(json.loads(result.out)["tables"]["Form by form"]).set_index("form")
    verdicts = by_form["verdict: used"]
    assert verdicts[verdicts != "not tested"].index.tolist() == ["code"]
    assert verdicts["code"] != "supported"
    claims = read_table(tmp_path / "run/tables/claims.csv")
    assert where(claims, claim="answer_shift")["layers"].item() == "0, 2"
    assert figures["answers"]().axes[0].get_title() == "en-code"


@pytest.mark.parametrize(("gain", "expected"), [(0.03, "inconclusive"), (0, "not supported")])
def test_an_effect_in_one_layer_is_neither_denied_nor_affirmed_by_the_mean(gain, expected):
    world = World("planted", 0, design=FULL)
    one = patch_answers(world, world, world.activations, "en-fr", [1], SETTINGS)
    table = pd.concat([one.assign(layer=layer) for layer in range(8)], ignore_index=True)
    is_effect = (table["layer"] == 5) & (table["method"] == "fars")
    noise = np.random.default_rng(0).normal(0, 0.002, len(table))
    table["probability"] = table["unpatched"] + gain * is_effect + noise
    at_chance = pd.DataFrame([{"metric": "probe", "beats_chance": False}], columns=COLUMNS)
    claims = judge_claims(answer_evidence(table), "m", SETTINGS, spelling=at_chance).tables[
        "claims"
    ]
    assert claims["verdict"].item() == expected
