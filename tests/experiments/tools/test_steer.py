"""`steer`, on a planted model and against plain hooks."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch

import subspan
from experiments.run_folder.files import where
from llm_bridge import extract, load_model
from tests.command_line import subspan as run_command
from tests.command_line import succeed
from tests.manual import DOCS

SENTIMENT = pd.read_csv(DOCS / "examples" / "sentiment.csv")[:60]
PROMPTS = ["=1+1 is", "The red box"]
STEER = ["--toward=positive", "--max-new-tokens=4", "--strength=8", "--strength=-1"]
STEER += [f"--prompt={prompt}" for prompt in PROMPTS]


@pytest.fixture(scope="module")
def steered(model_folders, tmp_path_factory):
    folder = tmp_path_factory.mktemp("steer")
    subspan.ask(SENTIMENT, model_folders[1], out=folder, suffix=" so")
    printed = succeed("steer", folder, *STEER)
    return subspan.load(folder), printed, *load_model(model_folders[1], device="cpu")


def test_the_texts_are_those_of_generate_and_strength_0_is_the_plain_model(steered):
    result, printed, model, tokenizer = steered
    table = result.tables["generations"]
    assert list(table)[:4] == ["prompt", "direction", "strength", "text"] and len(table) == 12
    subspace = result.subspace(layer=table["layer"].iloc[0])

    def generate(prompt):
        inputs = tokenizer(f"{prompt} so", return_tensors="pt")
        ids = model.generate(**inputs, max_new_tokens=4, do_sample=False, pad_token_id=0)
        return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :])

    plain = list(map(generate, PROMPTS))
    with subspace.steer(model, toward="positive", strength=8):
        pushed = list(map(generate, PROMPTS))
    assert where(table, strength=0)["text"].tolist() == 2 * plain
    assert where(table, strength=8, direction="subspace")["text"].tolist() == pushed != plain
    assert where(table, strength=8, direction="random")["text"].tolist() != pushed
    assert "did best on validation texts" in printed.out
    assert "'=1+1" in (result.path / "tables/generations.csv").read_text(encoding="utf-8")
    assert "Steered continuations" in result.report.read_text(encoding="utf-8")


@torch.no_grad()
def test_the_shift_is_in_the_likelihood_of_test_texts(steered):
    result, _, model, tokenizer = steered
    found = where(result.tables["dose"], direction="subspace", strength=-1).iloc[0]
    test = where(result.tables["examples"], split="test")

    def likelihoods():
        texts = [tokenizer(f"{text} so", return_tensors="pt").input_ids for text in test["text"]]
        return np.array([-model(ids, labels=ids).loss.item() for ids in texts])

    before = likelihoods()
    with result.subspace(layer=found["layer"]).steer(model, "positive", -1):
        change = pd.Series(likelihoods() - before)
    by_label = change.groupby(test["label"].to_numpy()).mean()
    assert found["value"] == pytest.approx(by_label["positive"] - by_label["negative"], abs=1e-5)
    assert found["text_cost"] == pytest.approx(-change.mean(), abs=1e-5)


@pytest.mark.usefixtures("without_figures")
def test_a_planted_variable_is_steered_and_an_unread_one_is_not(planted_folder, tmp_path):
    from tests.digits import table

    shifts = {}
    for world in ("used", "held but unread"):
        rows = table(world, 0)
        rows["foil"] = (rows["answer"] + np.where(rows["text"].str[2] == "0", 1, -1)) % 4
        result = subspan.ask(rows, planted_folder, at="last", out=tmp_path / world)
        toward = result.tables["examples"]["label"].iloc[0]
        succeed("steer", result.path, "--toward", toward, "--strength=1", "--max-new-tokens=1")
        dose = where(subspan.load(result.path).tables["dose"], strength=1)
        shifts[world] = dose.set_index("direction")["value"]
        assert set(dose["measure"]) == {"margin"}
    others = [shifts["used"]["random"], *shifts["held but unread"]]
    assert shifts["used"]["subspace"] > 3 * np.abs(others).max()


@pytest.mark.usefixtures("without_figures")
def test_a_concept_of_an_llm_run_is_steered_within_the_saved_subspace(model_folders, tmp_path):
    stimuli = DOCS / "examples" / "arithmetic.csv"
    succeed("llm-extract", "--model", model_folders[1], "--stimuli", stimuli, "--out", tmp_path)
    rows = pd.read_csv(stimuli)
    concept, x = (
        rows["concept"][0],
        extract(*load_model(model_folders[1]), list(rows["text"]))[:, 1],
    )
    gap = x[rows["concept"] == concept].mean(0) - x[rows["concept"] != concept].mean(0)
    subspace = subspan.load(tmp_path).subspace(layer=1)
    np.testing.assert_allclose(subspace.direction(concept), gap, atol=1e-3)
    succeed(
        "steer", tmp_path, "--toward", concept, "--layer=1", "--strength=1", "--max-new-tokens=2"
    )
    assert subspan.load(tmp_path).tables["dose"]["layer"].tolist() == [1] * 4


@pytest.mark.usefixtures("without_figures")
def test_the_same_command_is_reused_and_another_keeps_the_earlier_texts(steered, tmp_path):
    folder = shutil.copytree(steered[0].path, tmp_path / "run")
    assert "Reusing steer" in succeed("steer", folder, *STEER).err
    succeed("steer", folder, *STEER, "--toward=negative", "--layer=0")
    assert set(subspan.load(folder).tables["generations"]["toward"]) == {"negative"}
    assert set(pd.read_csv(folder / "superseded/steer-1/tables/generations.csv")["toward"]) == {
        "positive"
    }


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--toward=happy", "Unknown label 'happy'"),
        ("--layer=7", "at the layers 0, 1, 2, and none at 7"),
        ("--at=mean", "Unknown position 'mean'"),
        ("--strength=nan", "--strength must be a number"),
        ("--temperature=-1", "--temperature must be a number"),
        ("--prompt=", "--prompt is empty"),
        ("--max-new-tokens=4000", "With 4000 new tokens, the prompt"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(option, message, steered):
    refusal = run_command("steer", steered[0].path, *STEER, option)
    assert refusal.status == 2 and message in refusal.err
    assert not (steered[0].path / "superseded").exists()
