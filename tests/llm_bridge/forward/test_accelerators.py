"""What only an accelerator meets, on stand-ins: half precision on the CPU, and fake devices."""

import shutil
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from transformers import AutoConfig

import llm_bridge
import stats
from experiments.language_models import language_model
from experiments.language_models.language_model import ModelSource
from experiments.language_models.loading import Loading
from llm_bridge.forward import edits, passes, paths, state
from llm_bridge.forward.state import to_device
from llm_bridge.loading import models
from llm_bridge.model import HookedModel
from llm_bridge.triform import build_triform
from stats.edits import Edit, Site
from stats.inputs import Inputs
from tests.llm_bridge.forward.test_patching import random_case
from tests.tiny_models import tiny_model


class AsOnAGpu(TorchFunctionMode):
    """Half-precision products that add up in float32. A CPU's own may be 100 times slower."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.addmm and args[0].dtype == torch.bfloat16:
            return func(*(part.float() for part in args)).bfloat16()
        return func(*args, **(kwargs or {}))


def random_patch_kl(model, tokenizer, texts, layers):
    """The mean KL when a random subspace of rank 10 is patched from the next text."""
    x, found = llm_bridge.extract(model, tokenizer, texts), []
    basis = stats.random_basis(10, x.shape[2])
    for row, text in enumerate(texts):
        patched = stats.patch(x[row, layers], x[row - 1, layers], basis)
        vectors = np.vstack([x[row, :1], patched])
        logits = llm_bridge.patched_logits(model, tokenizer, text, [0, *layers], vectors)
        clean, *others = softmax(logits.astype(float), axis=1)
        found += [entropy(clean, other) for other in others]
    return np.mean(found)


@pytest.mark.pretrained
def test_gpt2s_kl_for_a_random_patch_survives_bfloat16():
    try:
        model, tokenizer = llm_bridge.load_model("openai-community/gpt2", device="cpu")
    except ValueError as error:
        pytest.skip(str(error))
    texts = [row.text for row in build_triform() if row.form == "math"][:40:20]
    exact = random_patch_kl(model, tokenizer, texts, [5, 8])
    with AsOnAGpu():
        half = random_patch_kl(model.bfloat16(), tokenizer, texts, [5, 8])
    assert half == pytest.approx(exact, rel=0.2)


@pytest.mark.parametrize("wrapped", [False, True])
def test_the_head_runs_in_float32(wrapped, tokenizer):
    model, seen = tiny_model("llama").bfloat16(), []
    weight = model.lm_head.weight.detach().float()
    model.model.norm.register_forward_hook(lambda _, inputs, out: seen.append(out[0, -1]))
    if wrapped:  # as an adapter or a device map would
        model.lm_head = nn.Sequential(model.lm_head)
    (logits,) = llm_bridge.patched_logits(model, tokenizer, "a red box", 0, np.ones(32))
    np.testing.assert_allclose(logits, weight @ seen[-1].float(), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("share", [1.0, 0.5])
def test_a_path_that_applies_half_of_each_patch_is_refused(dtype, share, monkeypatch):
    model = tiny_model("llama").to(dtype)
    # As in GPT-2, all the logits lie far from zero.
    model.lm_head.bias = nn.Parameter(torch.full((model.lm_head.out_features,), -100, dtype=dtype))
    right, apply_edit = paths.Paths.shared_prefix, passes.apply_edits

    def shared_prefix(self, inputs, edits):
        with monkeypatch.context() as patch:
            patch.setattr(passes, "apply_edits", lambda x, e: x + share * (apply_edit(x, e) - x))
            return right(self, inputs, edits)

    monkeypatch.setattr(paths.Paths, "shared_prefix", shared_prefix)
    hooked, inputs = HookedModel(model), Inputs([[5, 6, 7, 8]], [[3]], [[9]], foils=[[10]])
    hooked.run(inputs, [Edit.steer(Site(1), np.full(32, 1e-5)), Edit(Site(0))])
    assert hooked.path.name == ("shared_prefix" if share == 1 else "copied_cache")


def test_flash_attention_is_never_given_a_4d_mask(monkeypatch):
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    masks = []

    def flash(module, query, key, value, mask, **options):
        masks.append(mask)
        return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, None, **options)

    model = tiny_model("llama")
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_2", flash)
    model.config._attn_implementation = "flash_attention_2"
    prompts, _, vectors = random_case([9], [0])
    hooked = HookedModel(model)
    hooked.logits(Inputs.at_last_tokens(prompts), [Edit.swap(Site(0), vectors[0])] * 2)
    assert "flash_attention_2" in hooked.path.rejected["shared_prefix"]
    assert masks
    assert all(mask is None or mask.ndim == 2 for mask in masks)


def test_only_a_copy_to_cuda_does_not_block():
    values = Mock(is_cpu=True)
    to_device(values, torch.device("mps"))
    values.to.assert_called_once_with(torch.device("mps"))
    to_device(values, torch.device("cuda"))
    values.pin_memory().to.assert_called_once_with(torch.device("cuda"), non_blocking=True)


@pytest.fixture
def gpu_memory(monkeypatch):
    """Batches are sized as on a GPU with these bytes, and run on the CPU."""
    memory = {"free": 0, "reserved": 0, "allocated": 0}
    monkeypatch.setattr(state, "input_device", lambda model: torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (int(memory["free"]), 0))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda gpu: int(memory["reserved"]))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda gpu: int(memory["allocated"]))
    return memory


def test_a_gpus_batches_follow_its_free_memory_and_the_models_shape(gpu_memory):
    def rows(family, free, longest=64, gradients=False, **shape):
        gpu_memory["free"] = free
        model = models.build_empty(AutoConfig.for_model(family, **shape)).bfloat16()
        return state.rows_per_call(model, longest, gradients=gradients)

    assert rows("llama", 66e9) == rows("llama", 127e9) == 4096
    assert rows("llama", 8e9) == rows("llama", 9e9) == 1024
    assert rows("llama", 0) == 1
    assert rows("llama", 66e9, gradients=True) == 2048
    assert rows("llama", 66e9, longest=4096, gradients=True) == 1024
    assert rows("gpt2", 79e9) == 32_768
    assert rows("gpt2", 79e9, vocab_size=256_000) == 8192
    gpu_memory |= {"reserved": 70e9, "allocated": 14e9}  # earlier batches left 56 GB to use again
    assert rows("llama", 0) == 4096


def test_a_fuller_gpu_gives_the_same_results_in_more_batches(gpu_memory):
    model, calls, found = tiny_model("llama"), [], []
    model.model.register_forward_pre_hook(lambda *_: calls.append(None))
    prompts = np.random.default_rng(0).integers(5, 50, size=(200, 8)).tolist()
    hooked, inputs = HookedModel(model), Inputs.at_last_tokens(prompts)
    hooked.may_batch(inputs)  # its own passes are not counted
    for free, batches in ((80e9, range(1, 2)), (4e6, range(10, 201))):
        gpu_memory["free"] = free
        calls.clear()
        found.append(hooked.read(inputs, [Site(1)])[Site(1)])
        assert len(calls) in batches
    np.testing.assert_allclose(*found, atol=1e-5)


def test_only_the_vectors_that_edits_need_travel(monkeypatch):
    rng, sent = np.random.default_rng(0), []
    x, source = rng.normal(size=(2, 50, 8))
    each = [
        Edit.swap(Site(0), source, stats.random_basis(3, 8)).only_at(np.arange(50) % 10 == 0),
        Edit.swap(Site(0), source[0], stats.random_basis(1, 8)),
        Edit.steer(Site(0), source[1]),
    ]
    monkeypatch.setattr(edits, "to_device", lambda values, device: sent.append(values) or values)
    stack = edits.stack_edits(each, len(x), torch.device("cuda"))
    changed = edits.apply_edits(torch.tensor(np.stack([x] * 3)), stack)
    np.testing.assert_allclose(changed, [edit.apply(x) for edit in each], atol=1e-5)
    # The bases, the sources and the shift, each after a row of zeros.
    assert [len(values) for values in sent if values.is_floating_point()] == [1 + 4, 1 + 6, 1 + 1]


def test_indices_and_rows_follow_a_layer_to_its_device():
    with FakeTensorMode():  # it refuses to mix devices, as real ones do
        words, x = torch.zeros(3, 2, dtype=torch.long), torch.empty(1, 3, 8)
        assert passes._two_logits(nn.Linear(8, 11, device="meta"), words, x).is_meta
    index = Mock()
    index.to.return_value = torch.tensor([[0], [1]])
    assert passes._take(torch.arange(6).reshape(1, 3, 2), index).tolist() == [[2, 3]]
    index.to.assert_called_once_with(torch.device("cpu"))


def test_weights_go_straight_to_a_gpu_and_a_full_one_is_named(model_folders, monkeypatch):
    load = Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))
    monkeypatch.setattr(models, "choose_device", torch.device)
    monkeypatch.setattr(models, "AutoModelForCausalLM", Mock(from_pretrained=load))
    with pytest.raises(stats.InputError, match="does not fit on the device"):
        llm_bridge.load_model(model_folders[1], device="cuda:1", dtype="float16")
    assert load.call_args.kwargs["device_map"] == {"": torch.device("cuda:1")}


@pytest.mark.parametrize(
    ("quantisation", "gigabytes"),
    [
        (None, 13.5),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}, 3.8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}, 7.0),
        ({"quant_method": "gptq", "bits": 3}, 3.0),
    ],
)
def test_a_quantised_llama_7b_is_sized_by_its_bits(quantisation, gigabytes):
    config = AutoConfig.for_model("llama")
    if quantisation:
        config.quantization_config = quantisation
    assert models.weight_bytes(config, torch.float16) / 1e9 == pytest.approx(gigabytes, abs=0.06)


def test_room_for_the_control_is_checked_before_the_model_loads(
    model_folders, tmp_path, monkeypatch
):
    folder = shutil.copytree(model_folders[1], tmp_path / "model")
    source = ModelSource(str(folder), Loading(device="cpu"), seed=0)
    source.config.quantization_config = {"quant_method": "gptq", "bits": 4}
    room = 1.2 * models.weight_bytes(source.config, torch.float32)
    monkeypatch.setattr(language_model, "free_memory", lambda: room)
    source.trained()
    source.release()
    source.expect_control()
    with pytest.raises(stats.InputError, match="The untrained control of"):
        source.trained()
