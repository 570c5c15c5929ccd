"""Hub models against a stand-in for the hub on this machine, which may be down."""

import hashlib
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

import llm_bridge
from llm_bridge.loading import hub
from stats import InputError
from tests.tiny_models import save_adapter

COMMIT = "a" * 40


@pytest.fixture
def server(model_folders, tmp_path, monkeypatch):
    """It has one model, `owner/model`, and lists the requests that it gets."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            if server.is_down:
                return  # hangs up without an answer
            file = server.folder / self.path.rpartition("/")[2]
            exists = "/resolve/" in self.path and file.is_file()
            content = file.read_bytes() if exists else b""
            self.send_response(200 if exists else 404)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
            self.send_header("Content-Length", len(content))
            if not exists:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.is_down = [], False
        server.folder = shutil.copytree(model_folders[1], tmp_path / "served")
        address = f"http://127.0.0.1:{server.server_port}"
        files = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        # transformers keeps its client, and so the address of an earlier test's server.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)
        monkeypatch.setattr(hub, "_unreachable", set())
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_revision_is_resolved_once_and_every_file_is_of_its_commit(server):
    llm_bridge.load_model("owner/model@step1000", device="cpu")
    assert hub.model_version("owner/model@step1000") == COMMIT
    assert f"/owner/model/resolve/{COMMIT}/model.safetensors" in server.requests
    others = {path for path in server.requests if "/resolve/" in path and COMMIT not in path}
    assert others == {"/owner/model/resolve/step1000/config.json"}


def test_after_one_failed_contact_the_cache_is_used(server, caplog):
    first, _ = llm_bridge.load_model("owner/model", device="cpu")
    server.requests, server.is_down = [], True
    model, tokenizer = llm_bridge.load_model("owner/model", device="cpu")
    assert hub.model_version("owner/model") == COMMIT
    assert len(server.requests) == 1
    assert caplog.text.count("the copy in the local cache is used") == 1
    assert model.lm_head.weight.equal(first.lm_head.weight)
    assert (model.config.name_or_path, len(tokenizer)) == ("owner/model", 600)


def test_pickled_weights_get_advice_and_no_conversion_is_asked_for(server, monkeypatch):
    asked = []
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(
        "transformers.modeling_utils.auto_conversion", lambda name, **options: asked.append(name)
    )
    (server.folder / "model.safetensors").rename(server.folder / "pytorch_model.bin")
    with pytest.raises(
        InputError, match=r"pickled ones \(.bin\) are never opened.*save_pretrained"
    ):
        llm_bridge.load_model("owner/model", device="cpu")
    assert asked == []
    assert not any(path.endswith(".bin") for path in server.requests)


def test_an_adapter_on_the_hub_loads_its_base_also_when_the_hub_is_down(
    server, model_folders, tmp_path
):
    server.folder = tmp_path / "lora"
    weight = save_adapter(server.folder, model_folders[1]).state_dict()
    for is_down in (False, True):
        server.is_down = is_down
        model, tokenizer = llm_bridge.load_model("owner/lora", device="cpu")
        assert all(value.equal(weight[name]) for name, value in model.state_dict().items())
        assert len(tokenizer) == 600
