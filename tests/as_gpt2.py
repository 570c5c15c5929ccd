"""One of our decoders as Hugging Face's GPT-2, which has the same architecture."""

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

from jax_rasp.compiler.weights import NORM_EPSILON, Params
from jax_rasp.decoder.settings import DecoderConfig

_BLOCK_PARTS = {
    "ln_1": "attention_norm",
    "attn.c_attn": "qkv",
    "attn.c_proj": "attention_out",
    "ln_2": "mlp_norm",
    "mlp.c_fc": "mlp_in",
    "mlp.c_proj": "mlp_out",
}


def as_gpt2(config: DecoderConfig, params: Params) -> GPT2LMHeadModel:
    """For a decoder with learned positions and no switches."""
    shape = GPT2Config(
        n_embd=config.width,
        n_layer=config.depth,
        n_head=config.heads,
        n_inner=config.mlp_ratio * config.width,
        n_positions=config.positions,
        vocab_size=config.vocab_size,
        bos_token_id=0,
        eos_token_id=0,
        layer_norm_epsilon=NORM_EPSILON,
        tie_word_embeddings=False,
    )
    model = GPT2LMHeadModel(shape)
    modules = {
        "transformer.wte": params["tokens"],
        "transformer.wpe": params["positions"],
        "transformer.ln_f": params["final_norm"],
        "lm_head": params["head"] | {"kernel": params["head"]["kernel"].T},
    }
    for layer, block in params["blocks"].items():
        for theirs, ours in _BLOCK_PARTS.items():
            modules[f"transformer.h.{layer}.{theirs}"] = block[ours]
    for path, arrays in modules.items():
        for name, array in arrays.items():
            weights = torch.nn.Parameter(torch.tensor(np.array(array)))
            setattr(model.get_submodule(path), "bias" if name == "bias" else "weight", weights)
    return model.eval()
