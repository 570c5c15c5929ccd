import json
import shutil
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForMaskedLM, T5Config

from llm_bridge import load_model
from llm_bridge.loading import hub
from llm_bridge.loading.models import build_untrained, load_config
from tests.tiny_models import ENCODERS, FAMILIES, tiny_encoder, tiny_model


@pytest.fixture
def folder(model_folders, tmp_path):
    return shutil.copytree(model_folders[1], tmp_path / "model")


def test_half_precision_weights_load_as_float32_on_the_cpu(folder):
    tiny_model("llama").bfloat16().save_pretrained(folder)
    model, _ = load_model(folder, device="cpu")
    assert (model.dtype, model.training) == (torch.float32, False)


def test_the_untrained_model_is_seeded_and_of_the_same_shape(folder):
    trained = load_model(folder, device="cpu")[0].lm_head.weight
    first, again, other = (
        build_untrained(
            load_config(str(folder)), seed=seed, device="cpu", dtype="auto"
        ).lm_head.weight
        for seed in (5, 5, 6)
    )
    assert first.shape == trained.shape
    assert [torch.equal(first, own) for own in (again, other, trained)] == [True, False, False]


@pytest.mark.parametrize("family", [*FAMILIES, *ENCODERS, "openai-gpt"])
def test_the_untrained_model_is_drawn_as_a_new_one_is(family):
    """A weight that a family's own rule left out would hold whatever lay in memory."""
    new = tiny_encoder(family)[0] if family in ENCODERS else tiny_model(family)
    ours = build_untrained(new.config, seed=1, device="cpu", dtype="float32")
    wanted, found = (dict([*at.named_parameters(), *at.named_buffers()]) for at in (new, ours))
    assert found.keys() == wanted.keys() and not ours.training
    for name, values in wanted.items():
        sizes = [at.detach().float().square().mean().sqrt().item() for at in (found[name], values)]
        assert sizes[0] == pytest.approx(sizes[1], rel=min(0.5, 5 / values.numel() ** 0.5)), name


def test_changed_weights_change_a_folders_version(folder):
    before = hub.model_version(str(folder))
    assert hub.model_version(str(folder)) == before
    tiny_model("llama", seed=1).save_pretrained(folder)
    assert hub.model_version(str(folder)) != before


def test_pickled_weights_are_not_opened(folder):
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="safetensors"):
        load_model(folder)


def test_a_models_own_code_is_not_run(folder):
    marker = folder / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "custom", "auto_map": classes}))
    with pytest.raises(ValueError, match="custom code"):
        load_model(folder)
    assert not marker.exists()


def test_missing_weights_are_not_left_random(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"no weights for model\.norm"):
        load_model(folder)


def test_an_encoder_is_refused(folder):
    config = BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    BertForMaskedLM(config).save_pretrained(folder)
    with pytest.raises(ValueError, match="encoder"):
        load_model(folder)


def test_a_model_of_another_kind_is_refused_before_its_weights_are_read(tmp_path):
    T5Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="of the type t5"):
        load_model(tmp_path)


def refusal(kind, status):
    return kind("refused", response=Mock(status_code=status, headers={}))


def wrapped(cause):
    error = errors.LocalEntryNotFoundError("not cached")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (refusal(errors.GatedRepoError, 403), "gated. Accept"),
        (refusal(errors.RepositoryNotFoundError, 404), "Check the spelling"),
        (wrapped(refusal(errors.HfHubHTTPError, 403)), "refused the name"),
        (wrapped(refusal(errors.HfHubHTTPError, 503)), "Try again later"),
        (wrapped(ConnectionError()), "offline"),
    ],
)
def test_the_message_says_why_a_model_was_not_found(error, message, monkeypatch):
    monkeypatch.setattr(hub, "hf_hub_download", Mock(side_effect=error))
    with pytest.raises(ValueError, match=message):
        load_model("someone/model")
