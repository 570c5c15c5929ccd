"""Small random language models, and a tokenizer that needs no download."""

import pytest
import torch
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
)

from experiments.tools.bench.subjects import triform_tokenizer as tiny_tokenizer
from llm_bridge import load_model
from stats.errors import InputError

VOCAB = 600
_SHAPE = {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
_LLAMA_LIKE = _SHAPE | {"intermediate_size": 48, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": _SHAPE,
    "llama": _LLAMA_LIKE,
    "qwen2": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE,
    "gemma2": _LLAMA_LIKE | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "qwen3": _LLAMA_LIKE | {"head_dim": 8},
    "gemma3_text": _LLAMA_LIKE | {"head_dim": 8},
    "phi3": _LLAMA_LIKE | {"pad_token_id": 0},
    "mixtral": _LLAMA_LIKE | {"num_local_experts": 3},
    "opt": _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2},
    "falcon": _SHAPE,
    "gpt_neox": _SHAPE | {"intermediate_size": 48},
    "bloom": _SHAPE,
    "gpt_neo": _SHAPE | {"attention_types": [[["local"], 3]], "window_size": 24},
    "mamba": {"vocab_size": VOCAB, "hidden_size": 32, "num_hidden_layers": 3, "state_size": 4},
    "gemma4_text": _LLAMA_LIKE
    | {"head_dim": 8, "global_head_dim": 16, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 16},
    "olmo2": _LLAMA_LIKE | {"pad_token_id": 0},
    "glm4": _LLAMA_LIKE | {"head_dim": 8, "pad_token_id": 0},
    "granite": _LLAMA_LIKE | {"residual_multiplier": 0.3},
    "deepseek_v3": _LLAMA_LIKE
    | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "first_k_dense_replace": 1}
    | {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6, "moe_intermediate_size": 16}
    | {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "lfm2": _LLAMA_LIKE
    | {"layer_types": ["full_attention"] * 3 + ["conv"], "num_hidden_layers": 4},
    "mpt": _SHAPE,
    "mistral3": _LLAMA_LIKE | {"head_dim": 8},
}
NOT_PACKED = ("bloom", "gpt_neo", "mamba", "lfm2", "mpt")
_VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
}


def tiny_model(family="gpt2", seed=0, **changes):
    # Large weights, so that attending to the wrong tokens moves the logits far past any tolerance.
    special = {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}
    attention = changes.pop("attn_implementation", None)
    settings, kind = FAMILIES.get(family, _LLAMA_LIKE) | special | changes, AutoModelForCausalLM
    if family == "mistral3":
        vision = _VISION | {"model_type": "pixtral", "head_dim": 8, "image_size": 28}
        settings = {"text_config": settings | {"model_type": "mistral"}, "vision_config": vision}
        kind = AutoModelForImageTextToText
    config = AutoConfig.for_model(family, **settings)
    torch.manual_seed(seed)
    return kind.from_config(config, attn_implementation=attention).eval()


def tiny_multimodal():
    """Gemma 3 with its vision tower, which has as many layers as the decoder."""
    text = FAMILIES["gemma3_text"] | {"initializer_range": 0.2}
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=_VISION, initializer_range=0.2
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config).eval()


def save_tiny(folder, family="gpt2", **changes):
    tiny_model(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


ENCODERS = {
    "bert": _SHAPE | {"intermediate_size": 48},
    "distilbert": {"vocab_size": VOCAB, "dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48},
    "roberta": _SHAPE | {"intermediate_size": 48},
}


def tiny_encoder(family):
    """With a tokenizer that wraps each text in two special tokens, and has a mask."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"cls_token": "<s>", "sep_token": "</s>"})
    tokenizer.add_special_tokens({"mask_token": AddedToken("<mask>", lstrip=True)})
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", VOCAB), ("</s>", VOCAB + 1)]
    )
    changes = {"vocab_size": VOCAB + 4, "pad_token_id": 1, "initializer_range": 0.2}
    config = AutoConfig.for_model(family, **ENCODERS[family] | changes)
    torch.manual_seed(0)
    return AutoModelForMaskedLM.from_config(config).eval(), tokenizer


def save_adapter(folder, base):
    """A LoRA adapter that changes the Llama in the folder `base`. Returns the adapted model."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    tuned.save_pretrained(folder)
    return tuned


def downloaded(name):
    try:
        return load_model(name, device="cpu")
    except InputError as error:
        pytest.skip(str(error))
