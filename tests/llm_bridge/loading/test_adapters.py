"""A PEFT adapter's folder, given where a model's would be."""

import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from llm_bridge import load_model
from llm_bridge.loading.hub import model_version
from stats import InputError
from tests.tiny_models import save_adapter, save_tiny

IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def adapter(model_folders, tmp_path):
    base = shutil.copytree(model_folders[1], tmp_path / "base")
    return save_adapter(tmp_path / "lora", base), tmp_path / "lora"


def test_it_gives_the_logits_of_the_merged_model(adapter):
    tuned, folder = adapter
    model, tokenizer = load_model(folder, device="cpu")
    base = load_model(folder.with_name("base"), device="cpu")[0]
    assert isinstance(model, peft.PeftModel) and len(tokenizer) == 600
    torch.testing.assert_close(
        model(IDS).logits, tuned.merge_and_unload()(IDS).logits, atol=1e-4, rtol=0
    )
    assert (model(IDS).logits - base(IDS).logits).abs().max() > 0.1


def test_its_version_changes_with_its_base(adapter):
    folder = adapter[1]
    before = model_version(str(folder))
    save_tiny(folder.with_name("base"), "llama", seed=1)
    assert model_version(str(folder)) != before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/moved/away/base"}, "names a base that cannot be used"),
        ({"base_model_name_or_path": "lora"}, "is an adapter too"),
        ({"task_type": "SEQ_CLS"}, "trained for SEQ_CLS"),
        ({"target_modules": ["absent"]}, "Cannot load.*absent"),
        ({"peft_type": "FUTURE"}, "does not know the kind"),
        ({"r": 3}, "Cannot load"),
    ],
)
def test_a_configuration_that_cannot_be_followed_is_refused(changes, message, adapter, monkeypatch):
    file = adapter[1] / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    monkeypatch.chdir(adapter[1].parent)
    with pytest.raises(InputError, match=message):
        load_model(adapter[1], device="cpu")


def test_missing_or_pickled_weights_are_refused(adapter):
    file = adapter[1] / "adapter_model.safetensors"
    save_file(dict(list(load_file(file).items())[2:]), file.with_name("fewer"))
    file.with_name("fewer").replace(file)
    with pytest.raises(InputError, match="does not fit its base"):
        load_model(adapter[1], device="cpu")
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(InputError, match="never opened"):
        load_model(adapter[1], device="cpu")
