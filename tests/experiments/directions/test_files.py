"""Directions in files. In the fixtures, repeng 0.4.0 saved layer × its unit vector for the layers
1 and 3, and SAELens 6.61.5 saved random weights, beside what it makes of x.npy."""

import json
import pickle
import shutil
import tracemalloc
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest
import torch
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from safetensors.torch import save_file as save_tensors

from experiments.ask.supplied.opening import open_direction
from experiments.directions.autoencoder import CONFIG, WEIGHTS, Autoencoder
from experiments.directions.reading import read_vectors
from experiments.language_models.steering import FoundSubspace
from stats.edits import Site
from stats.errors import InputError

FIXTURES = Path(__file__).parents[2] / "fixtures" / "directions"
SAES = FIXTURES / "saelens"
ONES = np.ones(8, np.float32)
MEANS = {"a": np.arange(8.0), "b": np.zeros(8)}


def opened(given, features=None, parts=()):
    return open_direction(given, features, [], parts, None)


def found_at(site):
    return FoundSubspace(site, np.eye(8)[1:3], MEANS, model_type="llama")


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "controlvector")
    writer.add_array("some.list", [1, 2])
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_repengs_vector_is_read_at_its_layers():
    rows, part = read_vectors(FIXTURES / "repeng.gguf")
    assert part == "block" and list(rows) == [1, 3]
    assert all(np.array_equal(rows[at], at * np.eye(8)[[at]]) for at in rows)


def test_our_control_vector_has_all_that_repengs_has(tmp_path):
    found_at(Site(3)).save(tmp_path / "v.gguf", toward="a")
    ours, theirs = (gguf.GGUFReader(at) for at in (tmp_path / "v.gguf", FIXTURES / "repeng.gguf"))
    assert all(ours.fields[name].types == field.types for name, field in theirs.fields.items())
    for name in ("general.architecture", "controlvector.model_hint"):
        assert ours.fields[name].contents() == theirs.fields[name].contents()
    (tensor,) = ours.tensors
    assert (tensor.name, tensor.data.dtype) == ("direction.3", np.float32)
    assert tensor.data.tolist() == [0, 1, 2, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("toward", ["a", None])
def test_an_export_to_safetensors_is_read_back_with_its_site(toward, tmp_path):
    found_at(Site(0, "mlp")).save(path := tmp_path / "v.safetensors", toward)
    rows, part = read_vectors(path)
    wanted = [[0, 1, 2, 0, 0, 0, 0, 0]] if toward else np.eye(8)[1:3]
    assert part == "mlp" and np.array_equal(rows[0], wanted)
    if toward is None:
        with safe_open(path, "np") as file:
            labels = json.loads(file.metadata()["labels"])
        assert np.array_equal(load_file(path)["0/means"], [MEANS[label] for label in labels])


@pytest.mark.parametrize(
    ("site", "name", "toward", "cause"),
    [
        (Site(0), "v.gguf", "a", "cannot express the block of layer 0"),
        (Site(2, "head", 1), "v.gguf", "a", "cannot express head 1 of layer 2"),
        (Site(2, "mlp"), "v.gguf", "a", "cannot express the mlp"),
        (Site(2), "v.gguf", None, "cannot express a subspace or its erasure"),
        (Site(2), "v.pt", "a", "must end in .gguf or .safetensors"),
        (Site(2), "v.gguf", "c", "Unknown label 'c'"),
    ],
)
def test_an_export_that_cannot_be_is_refused(site, name, toward, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        found_at(site).save(tmp_path / name, toward)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_an_export_replaces_only_an_earlier_export(name, tmp_path):
    write_gguf(tmp_path / "model.gguf", {"weights": ONES})
    save_file({"weights": ONES}, tmp_path / "model.safetensors")
    before = (path := tmp_path / name).read_bytes()
    with pytest.raises(InputError, match="subspan did not export it"):
        found_at(Site(1)).save(path, "a")
    assert path.read_bytes() == before
    for layer in (1, 2):
        found_at(Site(layer)).save(path.with_stem("ours"), "a")
    assert list(read_vectors(path.with_stem("ours")).rows) == [2]


@pytest.mark.parametrize(
    ("key", "layers", "part"),
    [
        ("6", [6], "block"),
        ("layer6", [6], "block"),
        ("model.layers.6", [6], "block"),
        ("blocks.6.hook_resid_post", [6], "block"),
        ("blocks.6.hook_resid_pre", [5], "block"),
        ("blocks.6.hook_attn_out", [6], "attention"),
        ("steering_vector", [], "block"),
    ],
)
def test_a_key_names_its_site_in_a_file_or_a_dictionary(key, layers, part, tmp_path):
    tensors = {key: torch.ones(1, 1, 8, dtype=torch.bfloat16), "bias": torch.ones(1)}
    save_tensors(tensors, path := tmp_path / "v.safetensors")
    for direction in (opened(path), opened(tensors)):
        assert (list(direction.layers), direction.part, direction.width) == (layers, part, 8)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.npy", 0 * ONES, "all zeros"),
        ("v.npy", ONES * np.nan, "not finite"),
        ("v.npy", np.ones((8, 2)), "Transpose"),
        ("v.npy", np.ones((2, 2, 8)), r"shape \(2, 2, 8\)"),
        ("v.npy", ONES.astype(complex), "real numbers"),
        ("v.npy", np.array([{}]), "pickle"),
        ("v.npy", pickle.dumps(ONES), "pickle"),
        ("v.pt", pickle.dumps(ONES), "it is a pickle"),
        ("v.txt", b"1 2 3", "ends in one of"),
        ("v.gguf", b"", "damaged"),
        ("v.safetensors", b"\x10" + bytes(30), "damaged"),
        ("v.safetensors", {"hidden_states.3": ONES}, "names no layer"),
        ("v.safetensors", {"mlp_layer_3": ONES}, "names no layer"),
        ("v.safetensors", {"3": ONES, "layer_3": ONES}, "are of layer 3"),
        ("v.safetensors", {"3": ONES, "4": ONES[:5]}, "widths 5 and 8"),
        ("v.safetensors", {"blocks.0.hook_resid_pre": ONES}, "is the embedding"),
        ("v.gguf", {"direction.0": ONES}, "with N from 1"),
        ("v.gguf", {"direction.1": ONES, "scale": ONES}, "the tensor 'scale'"),
        ("v.gguf", {"direction.1": ONES.astype(np.float16)}, "not one float32 vector"),
        ("v.npy", None, "No such file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_gets_its_cause(name, content, cause, tmp_path):
    path = tmp_path / name
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, np.ndarray):
        np.save(path, content)
    elif content:
        write_gguf(path, content) if name.endswith("gguf") else save_file(content, path)
    with pytest.raises(InputError, match=cause) as refusal:
        opened(path)
    assert name in str(refusal.value)


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_damaged_control_vector_is_read_or_refused_and_a_cut_one_is_refused(tmp_path):
    write_gguf(path := tmp_path / "v.gguf", {"direction.1": ONES})
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + b"\xff" + whole[at + 1 :])
        with suppress(InputError):
            assert list(read_vectors(path).rows) == [1]
        path.write_bytes(whole[:at])
        with pytest.raises(InputError):
            read_vectors(path)


@pytest.mark.parametrize(
    ("given", "asked", "cause"),
    [
        (ONES, None, "Give --layers"),
        ({6: ONES}, None, "reaches layer 6, and the model's last is 5"),
        ({1: ONES, 2: 0 * ONES}, "2", "no direction at layer 2"),
        (np.eye(8)[:6], "1", "could be a basis, or one vector for each layer"),
    ],
)
def test_layers_that_do_not_fit_are_refused(given, asked, cause):
    with pytest.raises(InputError, match=cause):
        opened(given).chosen_layers(asked, depth=6)


@pytest.mark.parametrize("kind", ["standard", "jumprelu", "topk", "topk_rescaled", "gated"])
def test_an_autoencoder_encodes_as_saelens_did(kind):
    autoencoder = Autoencoder(SAES / kind)
    assert (autoencoder.site, autoencoder.width) == (Site(1), 8)  # of blocks.2.hook_resid_pre
    found = autoencoder.encoder()(np.load(SAES / "x.npy"))
    assert found == pytest.approx(np.load(SAES / kind / "written.npy"), abs=1e-5)
    rows = load_file(SAES / kind / WEIGHTS)["W_dec"][[7, 2]]
    centred = rows - rows.mean(axis=1, keepdims=True) * (kind == "standard")
    assert autoencoder.rows([7, 2]) == pytest.approx(centred, abs=1e-6)


@pytest.mark.parametrize(
    ("config", "features", "cause"),
    [
        ({"hook_name": "blocks.1.attn.hook_z"}, "1", "its hook is blocks.1.attn.hook_z"),
        ({"hook_name": "blocks.1.hook_mlp_out", "hook_name_out": "x"}, "1", "no transcoder"),
        ({"hook_name": "blocks.1.hook_mlp_out", "architecture": "temporal"}, None, "temporal"),
        ({"hook_name": "blocks.1.hook_mlp_out", "architecture": "gated"}, None, "damaged"),
        ({"hook_name": "blocks.1.hook_mlp_out"}, "12", "from 0 to 11"),
        ({"hook_name": "blocks.1.hook_mlp_out"}, "-1", "comma list"),
        ([], None, "damaged"),
    ],
)
def test_an_autoencoder_that_cannot_be_used_gets_its_cause(config, features, cause, tmp_path):
    shutil.copy(SAES / "standard" / WEIGHTS, tmp_path)
    (tmp_path / CONFIG).write_text(json.dumps(config))
    with pytest.raises(InputError, match=cause):
        opened(tmp_path, features)


def test_named_features_take_only_the_memory_of_their_rows(tmp_path):
    decoder = np.ones((2**15, 512), np.float32)
    save_file({"W_dec": decoder, "W_enc": decoder.reshape(512, -1)}, tmp_path / WEIGHTS)
    (tmp_path / CONFIG).write_text('{"hook_name": "blocks.1.hook_resid_post"}')
    before = psutil.Process().memory_info().rss
    tracemalloc.start()
    direction = opened(tmp_path, "12,30000")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert direction.layers == [1]
    assert max(peak, psutil.Process().memory_info().rss - before) < decoder.nbytes / 4
