"""Downloads, from a hub on this machine that serves a tiny model."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from tiny_checkpoints import refusal
from tiny_pretrained import pretrained

from nanobst.interop.opening import open_model
from nanobst.tokenizer.kinds import load_tokenizer

COMMIT, NEWER = "1" * 40, "2" * 40


class Hub(BaseHTTPRequestHandler):
    """It has the files of COMMIT alone, and main moves on to NEWER after the first look."""

    def do_HEAD(self):
        server, path = self.server, self.path.partition("?")[0]
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if server.is_down or name in server.failing:
            return self.send_error(403)
        if path.endswith(f"/tree/{COMMIT}"):
            tree = [dict(type="file", path=n, size=len(b), oid=oid(b)) for n, b in server.files.items()]
            body = json.dumps(tree).encode()
        elif path.endswith("/revision/main"):
            body, server.main = json.dumps({"id": "some/model", "sha": server.main}).encode(), NEWER
        elif name in server.files:
            body = server.files[name]
            server.asked.add(name)
        else:
            return self.send_error(404)
        self.send_response(200)
        for header in ("X-Repo-Commit", COMMIT), ("ETag", oid(body)), ("Content-Length", len(body)):
            self.send_header(*header)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *arguments):
        pass


def oid(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def hub(tmp_path_factory, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = pretrained(tmp_path_factory, "qwen3")
        server.files = {path.name: path.read_bytes() for path in server.folder.iterdir()}
        server.main, server.is_down, server.failing, server.asked = COMMIT, False, [], set()
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("NANOBST_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_a_models_files_are_of_one_commit_and_open_again_without_the_hub(hub):
    expected = open_model(str(hub.folder))
    hub.files["pytorch_model.bin"] = b"the same weights again"
    for hub.is_down in False, True:
        checkpoint = open_model("hf:some/model")
        assert (checkpoint.config, checkpoint.tokenizer.state()) == (
            expected.config,
            expected.tokenizer.state(),
        )
        torch.testing.assert_close(checkpoint.model, expected.model)
    assert "pytorch_model.bin" not in hub.asked


def test_a_model_that_is_not_supported_is_refused_before_its_weights_come(hub):
    hub.files["config.json"] = b'{"model_type": "gemma"}'
    assert "gemma" in refusal(open_model, "hf:some/model") and "model.safetensors" not in hub.asked


def test_a_chat_template_that_is_out_of_reach_does_not_pass_for_none(hub):
    hub.failing = ["chat_template.jinja"]
    for hub.is_down in False, True:
        assert "cannot be downloaded" in refusal(load_tokenizer, "some/model")
        assert "cannot be downloaded" in refusal(open_model, "hf:some/model")
    hub.main, hub.is_down, hub.failing = COMMIT, False, []
    assert load_tokenizer("some/model").conventions == load_tokenizer(str(hub.folder)).conventions


@pytest.mark.parametrize("name", ["gpt2", "o200k_base"])
def test_with_neither_download_one_line_says_what_to_supply(hub, name):
    hub.is_down = True
    assert "--tokenizer=PATH/tokenizer.json" in refusal(load_tokenizer, name)
