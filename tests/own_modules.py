"""Modules as users write them, with GPT-2's architecture so that they can take its weights."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import torch
from flax import nnx
from torch import nn

import subspan


class TorchAttention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.heads = config.n_embd, config.n_head
        self.c_attn, self.c_proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("visible", torch.ones(config.n_positions, config.n_positions).tril())

    def forward(self, x):
        seq = x.shape[1]
        q, k, v = self.c_attn(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mask = self.visible[:seq, :seq] > 0
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, mask)
        return self.c_proj(mixed.transpose(1, 2).flatten(2))


class TorchBlock(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, hidden = config.n_embd, config.n_inner
        self.ln_1, self.ln_2 = (nn.LayerNorm(width, config.layer_norm_epsilon) for _ in range(2))
        self.attn, self.mlp = TorchAttention(config), nn.Sequential()
        self.mlp.c_fc, self.mlp.act = nn.Linear(width, hidden), nn.GELU("tanh")
        self.mlp.c_proj, self.mlp.drop = nn.Linear(hidden, width), nn.Dropout(0.3)

    def forward(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Nano(nn.Module):
    """As nanoGPT does, it has a `config`, a longest input, and logits at the last position only.
    Its positions are a bare parameter, and it is left in training mode."""

    def __init__(self, gpt2):
        super().__init__()
        config = gpt2.config
        self.config = SimpleNamespace(block_size=config.n_positions)
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.h = nn.ModuleList(TorchBlock(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd, config.layer_norm_epsilon)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size)
        weights = gpt2.transformer.state_dict() | gpt2.lm_head.state_dict(prefix="lm_head.")
        self.load_state_dict({at: w.t() if ".c_" in at else w for at, w in weights.items()}, False)
        self.places = nn.Parameter(weights["wpe.weight"].clone())

    def embed(self, ids):
        assert ids.shape[1] <= self.config.block_size, "the text is too long"
        return self.wte(ids) + self.places[: ids.shape[1]]

    def stream(self, x):
        for block in self.h:
            x = block(x)
        return x

    def forward(self, ids):
        return self.lm_head(self.ln_f(self.stream(self.embed(ids)))[:, -1:]), None


def _linear(layer):
    kernel = layer.weight.T if isinstance(layer, nn.Linear) else layer.weight
    linear = nnx.Linear(*kernel.shape, kernel_init=_copy(kernel), rngs=nnx.Rngs(0))
    linear.bias[...] = layer.bias.detach().numpy()
    return linear


def _copy(weights):
    return lambda *_: jnp.asarray(weights.detach().numpy())


def _norm(layer):
    copies = {"scale_init": _copy(layer.weight), "bias_init": _copy(layer.bias)}
    return nnx.LayerNorm(len(layer.weight), epsilon=layer.eps, rngs=nnx.Rngs(0), **copies)


class FlaxAttention(nnx.Module):
    def __init__(self, attn):
        self.qkv, self.out = _linear(attn.c_attn), _linear(attn.c_proj)
        self.heads, self.is_causal = attn.num_heads, True

    def __call__(self, x):
        q, k, v = jnp.moveaxis(self.qkv(x).reshape(*x.shape[:2], 3, self.heads, -1), 2, 0)
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=self.is_causal)
        return self.out(mixed.reshape(x.shape))


class FlaxBlock(nnx.Module):
    def __init__(self, block):
        self.ln_1, self.ln_2 = _norm(block.ln_1), _norm(block.ln_2)
        self.attn, drop = FlaxAttention(block.attn), nnx.Dropout(0.3, rngs=nnx.Rngs(0))
        layers = _linear(block.mlp.c_fc), nnx.gelu, _linear(block.mlp.c_proj), drop
        self.mlp = nnx.Sequential(*layers)

    def __call__(self, x):
        x = x + self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class Flax(nnx.Module):
    """Its tables are bare parameters, which JAX indexes past their end without an error."""

    def __init__(self, gpt2):
        trunk = gpt2.transformer
        self.wte, self.places = (nnx.Param(_copy(at.weight)()) for at in (trunk.wte, trunk.wpe))
        self.h = nnx.List([FlaxBlock(block) for block in trunk.h])
        self.ln_f, self.lm_head = _norm(trunk.ln_f), _linear(gpt2.lm_head)

    def embed(self, ids):
        return self.wte[...][ids] + self.places[...][jnp.arange(ids.shape[1])]

    def stream(self, x):
        for block in self.h:
            x = block(x)
        return x

    def __call__(self, ids):
        return self.lm_head(self.ln_f(self.stream(self.embed(ids))))


def wrapped(net, **more):
    parts = {"attention": [block.attn for block in net.h], "mlp": [block.mlp for block in net.h]}
    return subspan.wrap(net, **{"blocks": net.h} | parts | more)
