"""An exported control vector in a real llama.cpp. It needs `llama-debug` on the PATH, as
conda-forge's llama.cpp has it, and downloads SmolLM2-135M."""

import json
import shutil
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

import subspan
from llm_bridge import load_model
from stats.edits import Site
from tests.command_line import succeed
from tests.manual import DOCS

pytestmark = [
    pytest.mark.skipif(
        not shutil.which("llama-debug"), reason="llama.cpp's llama-debug is not on the PATH"
    ),
    pytest.mark.usefixtures("without_figures"),
    pytest.mark.pretrained,
]

MODEL, LAYER = "HuggingFaceTB/SmolLM2-135M", 12
PROMPTS = ["The food was", "We stayed two nights, and the room", "I think that this film is"]


def interleaved(weights, heads):
    """llama.cpp rotates neighbouring coordinates, and transformers the two halves of a head."""
    by_half = weights.reshape(heads, 2, -1, weights.shape[1])
    return by_half.swapaxes(1, 2).reshape(weights.shape)


def write_model(path, model, tokenizer):
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
    for name, parameter in model.named_parameters():
        weights, kind = parameter.detach().numpy(), name.split(".")[-2]
        weights = interleaved(weights, heads[kind]) if kind in heads else weights
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_logits(folder, prompt, *options):
    command = ["llama-debug", "-m", folder / "model.gguf", "-p", prompt, "-c", "64", *options]
    in_float32 = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    saving = ["--save-logits", "--logits-output-dir", folder / "logits"]
    subprocess.run([*command, *in_float32, *saving], check=True, capture_output=True)
    return np.fromfile(folder / "logits" / "llamacpp-model.bin", np.float32)


def test_its_logits_move_as_ours_do_and_less_so_at_the_neighbouring_layers(tmp_path):
    table, run, vector = DOCS / "examples" / "sentiment.csv", tmp_path / "run", tmp_path / "v.gguf"
    succeed("ask", table, f"--model={MODEL}", "--at=mean", f"--layers={LAYER}", f"--out={run}")
    briefly = ["--strength=1", "--max-new-tokens=1"]
    succeed("steer", run, "--toward=positive", *briefly, f"--export={vector}")
    subspace = subspan.load(run).subspace(at="mean", layer=LAYER)
    model, tokenizer = load_model(MODEL, device="cpu", dtype="float32")
    write_model(tmp_path / "model.gguf", model, tokenizer)

    @torch.no_grad()
    def our_logits(prompt):
        return model(**tokenizer(prompt, return_tensors="pt")).logits[0, -1].numpy()

    for prompt in PROMPTS:
        plain, changes = our_logits(prompt), {}
        their_plain = their_logits(tmp_path, prompt)
        assert np.abs(their_plain - plain).max() < 0.01
        theirs = their_logits(tmp_path, prompt, "--control-vector", vector) - their_plain
        for layer in (LAYER - 1, LAYER, LAYER + 1):
            with replace(subspace, site=Site(layer)).steer(model, "positive"):
                changes[layer] = our_logits(prompt) - plain
        agreement = {at: np.corrcoef(ours, theirs)[0, 1] for at, ours in changes.items()}
        errors = {at: np.abs(ours - theirs).max() for at, ours in changes.items()}
        assert agreement[LAYER] >= 0.99
        assert agreement.pop(LAYER) > max(agreement.values())
        assert 20 * errors.pop(LAYER) < min(errors.values())
