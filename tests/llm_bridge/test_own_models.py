"""Prompt formats, wrapped and spread-out models, and running out of memory."""

import copy
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from tokenizers import processors

import llm_bridge
from experiments.fars.loaded import study_model
from experiments.fars.options import Options
from experiments.language_models.language_model import Loaded, ModelSource
from experiments.language_models.loading import Loading
from experiments.run_folder.files import read_arrays
from llm_bridge.loading import models
from llm_bridge.loading.prompts import PromptFormat
from tests.llm_bridge.forward.test_patching import assert_matches_plain_hooks, random_case
from tests.own_stimuli import arithmetic, save
from tests.tiny_models import tiny_model

TEXTS = [row.text for row in arithmetic()[:8]]


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_bos_is_never_doubled_and_follows_the_policy(tokenizer, adds, chat):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    bos = tokenizer.bos_token_id
    tokenizer.chat_template = (
        "<s>" * adds + "Q: {{ messages[0].content }}{{ ' A:' if add_generation_prompt }}"
    )
    body = tokenizer("Q: one! A:" if chat else "one!")["input_ids"]
    if adds:
        template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
        tokenizer.backend_tokenizer.post_processor = template
    for policy, count in (("tokenizer", adds), ("always", 1), ("never", 0)):
        form = PromptFormat(bos=policy, chat_template=chat, suffix="!")
        assert form.encode(tokenizer, ["one"]) == [[bos] * count + body]
    assert PromptFormat().encode(tokenizer, ["<s>one"])[0].count(bos) == 1


def test_a_tokenizer_saved_with_truncation_cuts_nothing(tokenizer):
    short = copy.deepcopy(tokenizer)
    short.backend_tokenizer.enable_truncation(3)
    short.model_max_length = 3
    assert PromptFormat().encode(short, TEXTS) == tokenizer(TEXTS)["input_ids"]


def test_an_appended_eos_is_not_the_token_that_is_read(tokenizer):
    closing = copy.deepcopy(tokenizer)
    closing.add_special_tokens({"eos_token": "</s>"})
    eos = ("</s>", closing.eos_token_id)
    closing.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "$A </s>", special_tokens=[eos]
    )
    assert PromptFormat().encode(closing, TEXTS) == tokenizer(TEXTS)["input_ids"]
    assert PromptFormat().encode(closing, ["a</s>"]) == [[*tokenizer("a")["input_ids"], eos[1]]]


def test_a_template_writes_the_same_date_on_any_day(tokenizer):
    dated = copy.deepcopy(tokenizer)
    dated.chat_template = (
        "{{ strftime_now('%d %b %Y') if strftime_now is defined }}: {{ messages[0].content }}"
    )
    assert PromptFormat(chat_template=True).write(dated, ["one"]) == ["26 Jul 2024: one"]


def test_the_option_revision_joins_the_name():
    assert Options(models=("owner/model",), revision="v2").model_names == ["owner/model@v2"]


def test_a_model_spread_over_devices_gives_the_same_results(model_folders, tokenizer, tmp_path):
    folder = shutil.copytree(model_folders[1], tmp_path / "model")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.1"], "disk")
    places |= dict.fromkeys(["model.layers.0", "model.layers.2", "model.norm", "lm_head"], "cpu")
    spread, _ = llm_bridge.load_model(
        folder, device="cpu", device_map=places | {"model.rotary_emb": "cpu"}
    )
    whole, _ = llm_bridge.load_model(folder, device="cpu")
    assert spread.get_input_embeddings().weight.is_meta
    both = [llm_bridge.extract(model, tokenizer, TEXTS) for model in (spread, whole)]
    np.testing.assert_allclose(*both, atol=1e-5)
    patch = (tokenizer, TEXTS[0], [0, 1], both[0][1, :2])
    np.testing.assert_allclose(
        *(llm_bridge.patched_logits(m, *patch) for m in (spread, whole)), atol=1e-4
    )
    untrained = models.build_untrained(
        whole.config, seed=0, device="cpu", dtype="auto", device_map="auto"
    )
    assert llm_bridge.extract(untrained, tokenizer, TEXTS).shape == both[0].shape


@pytest.mark.usefixtures("without_figures")
def test_a_peft_model_is_studied_with_its_adapter(tokenizer, tmp_path):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    wrapped = get_peft_model(tiny_model("llama"), config).eval()
    assert assert_matches_plain_hooks(wrapped, *random_case([9, 4], [0, 2])).name == "shared_prefix"

    rows = arithmetic()[:36]
    stimuli = save(tmp_path / "own.csv", rows)
    options = {"stimuli": stimuli, "preset": "smoke", "pairs": ["Python-deutsch"], "layers": "1"}
    outcome = study_model(wrapped, tokenizer, name="tuned", out=tmp_path / "run", **options)
    assert "fars_rsa" in set(outcome.tables["Claims: tuned"]["claim"])
    saved = read_arrays(Path(tmp_path, "run/arrays/activations.safetensors"))["activations"]

    def version():
        return ModelSource(Loaded(wrapped, tokenizer, "tuned"), Loading(), seed=0).version

    before = version()
    with wrapped.disable_adapter():
        assert version() != before
    texts = [row.text for row in rows]
    np.testing.assert_allclose(
        saved, llm_bridge.extract(wrapped.merge_and_unload(), tokenizer, texts), atol=1e-3
    )
    assert np.abs(saved - llm_bridge.extract(tiny_model("llama"), tokenizer, texts)).max() > 0.1


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_the_batch_is_halved_until_it_fits(tokenizer, error):
    model, tried, room = tiny_model(), [], [3]
    expected = llm_bridge.extract(model, tokenizer, TEXTS)

    def limit(module, inputs):
        tried.append(len(inputs[0]))
        if tried[-1] > room[0]:
            raise error

    model.get_input_embeddings().register_forward_pre_hook(limit)
    np.testing.assert_allclose(llm_bridge.extract(model, tokenizer, TEXTS), expected, atol=1e-4)
    assert tried[tried.index(8) :][:3] == [8, 4, 2]
    assert assert_matches_plain_hooks(model, *random_case([9] * 5, [0, 2])).name == "shared_prefix"
    room[0] = 0
    with pytest.raises(ValueError, match="even on one text"):
        llm_bridge.patched_logits(model, tokenizer, "a box", 0, np.ones(32))


@pytest.mark.usefixtures("without_figures")
def test_python_takes_the_arguments_that_python_users_write(tokenizer, tmp_path, capsys):
    rows, model = arithmetic()[:24], tiny_model()
    options = {"out": tmp_path / "run", "preset": "smoke", "protocol": "paper"}
    file = save(tmp_path / "stimuli.csv", rows)
    study_model(model, tokenizer, stimuli=file, pairs=["Python-deutsch"], layers="1", **options)
    assert "Running" in capsys.readouterr().err
    for stimuli in (rows, pd.DataFrame(rows), [vars(row) for row in rows]):
        study_model(
            model, tokenizer, stimuli=stimuli, pairs="Python-deutsch", layers=[1], **options
        )
        assert "Running" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"protocol": "papr"}, "Unknown protocol 'papr'. Choose from: controlled, paper"),
        ({"preset": "fast"}, "Unknown preset"),
        ({"bos": "yes"}, "Unknown BOS policy"),
        ({"dtype": "half"}, "Unknown dtype"),
        ({"seed": -1}, "A seed is a whole number"),
        ({"seed": 0.5}, "A seed is a whole number"),
        ({"layers": [1.5]}, "from 0 to 2"),
        ({"layers": []}, "from 0 to 2"),
        ({"pairs": [("en", "math")]}, "such as 'en-math'"),
        ({"pairs": "en-maths"}, "Unknown pair"),
        ({"instances": 2.5}, "whole number"),
        ({"stimuli": ["a text"]}, "rows with named fields"),
        ({"stimuli": pd.DataFrame({"text": ["a"]})}, "no column concept"),
    ],
)
def test_a_mistake_in_python_is_named_and_writes_nothing(options, cause, tokenizer, tmp_path):
    with pytest.raises(ValueError, match=cause):
        study_model(tiny_model(), tokenizer, out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
