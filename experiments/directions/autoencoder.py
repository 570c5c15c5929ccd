"""A sparse autoencoder that SAELens saved. Its weights are read only as far as they are needed."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from jaxtyping import Float
from safetensors import safe_open

from experiments.directions.reading import using_file
from experiments.directions.vectors import MOST_ROWS, Rows, as_rows, hooked_site
from stats.checks import Matrix, as_numpy, require_finite
from stats.errors import InputError, require_choice

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_ARCHITECTURES = ("standard", "jumprelu", "topk", "gated")
# SAELens folds an expected average into the weights before it saves them.
_PLAIN = (None, False, True, "none", "expected_average_only_in")
_NORMALISATIONS = (*_PLAIN, "constant_norm_rescale", "layer_norm")

Encoder = Callable[[Matrix], Float[np.ndarray, "row feature"]]


class Autoencoder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        with using_file(folder / CONFIG):
            config = json.loads((folder / CONFIG).read_bytes())
            self._config = config = config | (config.get("metadata") or {})
            hook = config.get("hook_name") or config.get("hook_point")
            if not (site := hooked_site(str(hook))) or config.get("hook_name_out"):
                raise InputError(
                    f"its hook is {hook}. Give an autoencoder, and no transcoder, of a block's "
                    "hook_resid_pre, hook_resid_post, hook_attn_out or hook_mlp_out."
                )
            # Before SAELens recorded this, it left TransformerLens to centre by default.
            loading = config.get("model_from_pretrained_kwargs") or {}
            self._is_centred = loading.get("center_writing_weights", "hook_point" in config)
        self.site, self.model = site, str(config.get("model_name") or "")
        with using_file(folder / WEIGHTS), safe_open(folder / WEIGHTS, "pt") as file:
            self.features, self.width = file.get_slice("W_dec").get_shape()

    def _as_trained(self, x: Matrix) -> Matrix:
        """TransformerLens may take each vector's mean out of the stream. A layer norm would too, so
        that changes no output, but the autoencoder has only ever seen such vectors."""
        return x - x.mean(axis=1, keepdims=True) if self._is_centred else x

    def rows(self, features: Sequence[int]) -> Rows:
        """Of the decoder."""
        if len(features) > MOST_ROWS or max(features) >= self.features:
            raise InputError(
                f"--features takes up to {MOST_ROWS} numbers from 0 to {self.features - 1}, which "
                f"are the features of {self.folder}."
            )
        with using_file(self.folder / WEIGHTS), safe_open(self.folder / WEIGHTS, "pt") as file:
            decoder = file.get_slice("W_dec")
            rows = [as_rows(as_numpy(decoder[at]), f"feature {at}") for at in features]
            for feature, row in zip(features, rows, strict=True):
                if not self._as_trained(row).any():
                    raise InputError(f"feature {feature} is all zeros.")
        return self._as_trained(np.vstack(rows))

    def _normalised(self, x: Matrix) -> Matrix:
        match self._config.get("normalize_activations"):
            case "constant_norm_rescale":
                return x * self.width**0.5 / np.linalg.norm(x, axis=1, keepdims=True)
            case "layer_norm":
                x = x - x.mean(axis=1, keepdims=True)
                return x / (x.std(axis=1, ddof=1, keepdims=True) + 1e-5)
        return x

    def encoder(self) -> Encoder:
        """From our activations to the length of what each feature writes. It holds the weights."""
        config = self._config
        with using_file(self.folder / CONFIG):
            older = config.get("activation_fn_kwargs") or {}
            topk = older.get("k") or config.get("k")
            architecture = (
                "abstopk" if older.get("signed") else config.get("architecture", "standard")
            )
            require_choice("architecture", architecture, _ARCHITECTURES)
            require_choice("normalisation", config.get("normalize_activations"), _NORMALISATIONS)
        with using_file(self.folder / WEIGHTS), safe_open(self.folder / WEIGHTS, "pt") as file:
            weights = {key: as_numpy(file.get_tensor(key)) for key in file.offset_keys()}
            for key, array in weights.items():
                require_finite(array, key)
        decoder = weights.pop("W_dec")
        lengths = np.sqrt(np.einsum("fw,fw->f", decoder, decoder))

        def encode(x: Matrix) -> Float[np.ndarray, "row feature"]:
            x = self._normalised(self._as_trained(x.astype(np.float32)))
            origin = weights["b_dec"] * config.get("apply_b_dec_to_input", True)
            found = (x - origin) @ weights["W_enc"]
            if architecture == "gated":
                size = found * np.exp(weights["r_mag"]) + weights["b_mag"]
                return size.clip(0) * (found + weights["b_gate"] > 0) * lengths
            found += weights["b_enc"]
            written = found * lengths
            if topk:
                ranked = written if config.get("rescale_acts_by_decoder_norm") else found
                written = written * (ranked >= np.partition(ranked, -topk)[:, -topk, None])
            return written.clip(0) * (found > weights.get("threshold", 0))

        with using_file(self.folder / WEIGHTS):  # a tensor may be missing, or of another shape
            encode(np.arange(self.width)[None])
        return encode
