"""Checkpoints as trainers save them, and models that are spread over devices."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import peft
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

import llm_bridge
import subspan
from experiments.language_models import language_model
from experiments.language_models.loading import Loading
from jax_rasp.runtime import devices
from llm_bridge.loading.models import build_untrained
from llm_bridge.model import HookedModel
from stats import InputError
from stats.edits import EMBEDDING, Edit, Site
from tests.llm_bridge.forward.test_sites import some_inputs
from tests.manual import DOCS
from tests.tiny_models import save_adapter, save_tiny, tiny_model

TEXTS = ["The red box", "It rains"]


def assert_loads_as(folder, model, tokenizer):
    found = llm_bridge.extract(*llm_bridge.load_model(folder), TEXTS)
    np.testing.assert_allclose(found, llm_bridge.extract(model, tokenizer, TEXTS), atol=1e-4)
    return found


def test_a_decoder_inside_a_wrapper_for_images_loads(tokenizer, tmp_path):
    assert_loads_as(save_tiny(tmp_path, "mistral3"), tiny_model("mistral3"), tokenizer)


def test_an_adapter_loads_beside_its_bases_configuration(model_folders, tokenizer, tmp_path):
    tuned = save_adapter(tmp_path, model_folders[1])
    shutil.copy(model_folders[1] / "config.json", tmp_path)
    assert_loads_as(tmp_path, tuned, tokenizer)


@pytest.mark.parametrize("task", ["FEATURE_EXTRACTION", None])
def test_an_adapter_of_the_trunk_alone_acts(task, model_folders, tokenizer, tmp_path):
    config = peft.LoraConfig(target_modules=["o_proj"], init_lora_weights=False, task_type=task)
    tuned = peft.get_peft_model(AutoModel.from_pretrained(model_folders[1]), config)
    tuned.save_pretrained(tmp_path)
    found = assert_loads_as(tmp_path, tuned, tokenizer)
    assert np.abs(found - llm_bridge.extract(tiny_model("llama"), tokenizer, TEXTS)).max() > 0.1


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForSequenceClassification])
def test_a_model_without_a_head_is_probed_and_no_more(
    kind, model_folders, tokenizer, tmp_path, without_figures
):
    model = kind.from_pretrained(model_folders[1])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    assert_loads_as(tmp_path / "model", tiny_model("llama"), tokenizer)
    with pytest.raises(InputError, match="no language model's head"):
        llm_bridge.patched_logits(model, tokenizer, "a", 0, np.zeros(32))
    table = pd.read_csv(DOCS / "examples/agreement.csv")[:48]
    named = (
        [model, tokenizer] if kind is AutoModelForSequenceClassification else [tmp_path / "model"]
    )
    result = subspan.ask(table, *named, at="last", preset="smoke", out=tmp_path / "run")
    assert "no head to answer with" in " ".join(result.answer) and "behaviour" not in result.tables
    assert set(result.sites["measure"]) == {"probe", "untrained"}


def matrices_saved(model):
    """How many numbers a backward pass keeps in float32 tensors of the weights' shapes."""
    hooked, text, saved = HookedModel(model), some_inputs().take([0]), []
    shapes = {shape for at in model.parameters() for shape in (at.shape, at.shape[::-1])}
    hooked.grad(text, [Edit(Site(EMBEDDING))])  # which also proves them

    def pack(x):
        saved.append(x.numel() * (x.ndim == 2 and x.shape in shapes and x.dtype == torch.float32))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        ((gradient,),) = hooked.grad(text, [Edit(Site(EMBEDDING))])
    return sum(saved), gradient


def test_a_backward_pass_holds_no_offloaded_weights_and_no_copy_of_the_head(model_folders):
    places = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.norm"], "cpu")
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    offloaded, _ = llm_bridge.load_model(model_folders[1], device="cpu", device_map=places)
    (held, gradient), (whole, expected) = map(matrices_saved, (offloaded, tiny_model("llama")))
    assert held == 600 * 32 < whole
    np.testing.assert_allclose(gradient, expected, atol=1e-5)
    assert matrices_saved(tiny_model("llama").bfloat16())[0] == 0


def test_the_untrained_control_keeps_whole_what_its_family_does(monkeypatch):
    model, asked = tiny_model("mistral3"), {}
    monkeypatch.setattr("accelerate.infer_auto_device_map", lambda _, **given: asked.update(given))
    monkeypatch.setattr("accelerate.dispatch_model", lambda model, places: model)
    build_untrained(model.config, seed=0, device="cpu", dtype="float32", device_map="auto")
    assert {"MistralDecoderLayer", "PixtralAttentionLayer"} <= {*asked["no_split_module_classes"]}


def test_a_loaded_model_on_a_device_without_float64_is_refused_at_once(tokenizer, monkeypatch):
    monkeypatch.setattr(language_model, "input_device", lambda model: torch.device("mps"))
    with pytest.raises(InputError, match="float64 on the device 'mps'"):
        language_model.ModelSource(language_model.Loaded(tiny_model(), tokenizer, ""), Loading(), 0)


def test_jax_leaves_room_for_what_pytorch_holds(monkeypatch):
    usage = {"bytes_limit": 60, "bytes_in_use": 4, "pool_bytes": 8}
    device = SimpleNamespace(memory_stats=lambda: usage, process_index=0)
    monkeypatch.setattr(devices, "current_device", lambda: device)
    with devices.sharing_memory(lambda: 10):
        assert devices.memory_to_use() == (8 + 10 - 4) // 2
    assert devices.memory_to_use() == (60 - 4) // 2


def test_a_classifier_gets_no_head_from_its_embeddings(model_folders, tokenizer, tmp_path):
    for part in (AutoModelForSequenceClassification.from_pretrained(model_folders[0]), tokenizer):
        part.save_pretrained(tmp_path)
    assert llm_bridge.load_model(tmp_path)[0].get_output_embeddings() is None
