"""Downloads of weights, from a server of our own that can refuse, cut or serve them."""

import hashlib
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import huggingface_hub
import pytest
import torch
from safetensors.torch import save

from pmam_plugin.errors import InputError
from pmam_plugin.models.backbones.hub import REVISIONS, load_timm_weights, load_transformers_model
from pmam_plugin.models.convert.checkpoints import download_checkpoint

TIMM, WHISPER = "timm/efficientnet_b0.ra_in1k", "openai/whisper-tiny"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files` under any model's name, and as a proxy asks for a password."""

    def do_CONNECT(self):
        self.send_error(407)

    def do_HEAD(self):
        content = self.server.files.get(self.path.rpartition("/")[2])
        self.send_response(200 if content else 404)
        self.send_header("X-Repo-Commit", self.path.split("/")[-2])
        if content:
            self.server.revisions_asked.add(self.path.split("/")[-2])
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
        else:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.send_header("Content-Length", len(content or b""))
        self.end_headers()
        return content or b""

    def do_GET(self):
        content = self.do_HEAD()
        cut = self.server.cutting and not self.path.endswith(".json")
        self.wfile.write(content[: len(content) // 2] if cut else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.revisions_asked, server.cutting = {}, set(), False

    def reach(scheme):
        server.address = f"{scheme}://127.0.0.1:{server.server_port}"
        template = server.address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", server.address)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        huggingface_hub.close_session()  # a client reads the proxy's address when it is made

    def stand_in_as_proxy():
        monkeypatch.setenv("https_proxy", server.address)
        monkeypatch.setenv("no_proxy", "")
        reach("https")

    server.stand_in_as_proxy = stand_in_as_proxy
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("urllib.request._opener", None)
    monkeypatch.setattr(time, "sleep", lambda _: None)  # between the client's attempts
    reach("http")
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.close_session()


def load_timm():
    module = torch.nn.Linear(100, 100, bias=False)
    load_timm_weights(module, TIMM, setting="model.backbone.weights")
    return module


def test_a_cut_download_of_timms_weights_is_one_error_and_the_next_gets_the_pinned_commit(hub):
    hub.files, hub.cutting = {"model.safetensors": save({"weight": torch.ones(100, 100)})}, True
    with pytest.raises(InputError, match=r"cannot load this timm model .*complete message.*weights=FOLDER\.$"):
        load_timm()
    hub.cutting = False
    assert (load_timm().weight == 1).all()
    assert hub.revisions_asked == {REVISIONS[TIMM]}

    hub.revisions_asked.clear()
    assert (load_timm().weight == 1).all()
    assert not hub.revisions_asked


def test_a_cut_download_of_whisper_is_one_error_and_the_next_gets_the_pinned_commit(hub, whisper_folder):
    hub.files, hub.cutting = {path.name: path.read_bytes() for path in whisper_folder.iterdir()}, True
    with pytest.raises(InputError, match=r"cannot load this WhisperModel .*weights=FOLDER\.$"):
        load_transformers_model("WhisperModel", WHISPER)
    hub.cutting = False
    assert load_transformers_model("WhisperModel", WHISPER).config.d_model == 32
    assert hub.revisions_asked == {REVISIONS[WHISPER]}


def test_a_proxys_refusal_is_one_error_that_names_it(hub):
    hub.stand_in_as_proxy()
    with pytest.raises(InputError, match=r"407 Proxy Authentication Required.*weights=FOLDER\.$"):
        load_timm()
    with pytest.raises(InputError, match=r"407 Proxy Authentication Required.*weights=FOLDER\.$"):
        load_transformers_model("WhisperModel", WHISPER)
    with pytest.raises(InputError, match=r"407 Proxy Authentication Required.*save it as .*weights\.pt\.$"):
        download_checkpoint(f"{hub.address}/release/weights.pt")


def test_a_cut_checkpoint_does_not_stay_in_the_cache_and_a_log_gets_no_bar(hub, tmp_path, capsys):
    url, cache = f"{hub.address}/release/weights.pt", tmp_path / "torch/hub/checkpoints"
    torch.save({"weight": torch.ones(1000)}, tmp_path / "weights.pt")
    whole = (tmp_path / "weights.pt").read_bytes()
    hub.files, hub.cutting = {"weights.pt": whole}, True
    with pytest.raises(InputError, match=r"Cannot download weights\.pt \(it arrived cut off"):
        download_checkpoint(url)
    assert not list(cache.iterdir())

    hub.cutting = False
    (cache / "weights.pt").write_bytes(whole[:2000])  # as another program could leave it
    assert download_checkpoint(url)["weight"].all()
    hub.files.clear()
    assert download_checkpoint(url)["weight"].all()
    assert "%" not in capsys.readouterr().err
