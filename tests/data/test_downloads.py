"""The named datasets, against a server on loopback."""

import hashlib
import importlib
import json
import runpy
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from data_helpers import documents, documents_of, ids_of, load, marked, own_cache, refusal, text_of, write  # noqa: F401

from nanobst import errors
from nanobst.errors import UserError
from nanobst.ingest import recipes
from nanobst.paths import checkout_root

TEXT = b"To be, or not to be: that is the question.\n" * 99
COMMIT = "1" * 40


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path, asked = self.path.partition("?")[0], self.headers.get("Range")
        self.server.tokens[path] = self.headers.get("Authorization")
        if self.server.status or path not in self.server.files:
            return self.send_error(self.server.status or 404)
        start = int(asked[6:].partition("-")[0]) if asked else 0
        body = self.server.files[path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(self.server.files[path]).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        self.server.requests.append(self.path)
        if body := self.do_HEAD():
            self.wfile.write(body[: self.server.drops.pop(0) if self.server.drops else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.drops = {"/input.txt": TEXT}, [], []
        server.tokens, server.status = {}, 0
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
        server.url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        hub = pytest.importorskip("huggingface_hub.constants", reason="needs the hub extra")
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for module in importlib.import_module("huggingface_hub.file_download"), hub:  # 0.36 has it in both
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(hub, "ENDPOINT", server.url)  # HF_ENDPOINT is read on import
        monkeypatch.setattr(hub, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "HF_HUB_ETAG_TIMEOUT", 10)
        monkeypatch.setattr(recipes, "SHAKESPEARE_URL", f"{server.url}/input.txt")
        monkeypatch.setattr(recipes, "SHAKESPEARE_SHA256", hashlib.sha256(TEXT).hexdigest())
        monkeypatch.setattr(recipes, "checkout_root", lambda: tmp_path / "checkout")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def host(server, repository, files):
    """Its files are served by their commit, and not as those of the main branch."""
    listing = [{"rfilename": "README.md", "size": 1}]
    for name, content in files.items():
        server.files[f"/datasets/{repository}/resolve/{COMMIT}/{name}"] = content
        lfs = {"sha256": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 130}
        listing.append({"rfilename": name, "size": len(content), "lfs": lfs})
    info = {"id": repository, "sha": COMMIT, "siblings": listing}
    server.files[f"/api/datasets/{repository}"] = json.dumps(info).encode()


def script(name):
    return lambda argv: recipes.run_recipe(name, argv)


def test_a_download_that_is_cut_off_gets_no_name_and_succeeds_later(server, tmp_path):
    server.drops = [100]
    assert "--input=PATH" in refusal("shakespeare_char")
    assert not list(tmp_path.rglob("input.txt*"))
    data = load("shakespeare_char")
    assert (text_of(data, "train") + text_of(data, "val")).encode() == TEXT


def test_wrong_content_a_missing_file_and_no_server_fail_in_one_line(server):
    server.files["/input.txt"] = TEXT.upper()
    assert "invalid hash" in refusal("shakespeare_char")
    server.files.clear()
    assert "404" in refusal("shakespeare_char")
    server.shutdown()
    server.server_close()
    assert "--input=PATH" in refusal("shakespeare_char")
    with pytest.raises(UserError, match="cannot download"):
        script("fineweb")([])


def test_a_small_dataset_prepares_itself_once_and_a_large_one_gives_its_command(server):
    assert load("shakespeare_char").fingerprint == load("shakespeare_char").fingerprint
    assert len(server.requests) == 1
    assert "data/tinystories/prepare.py" in refusal("tinystories")


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_a_local_copy_needs_no_download(name, server, tmp_path, monkeypatch):
    (tmp_path / "checkout/data" / name).mkdir(parents=True)
    flags = ["--tokenizer=byte", "--val_fraction=0.1", "--test_fraction=0"]
    monkeypatch.setattr(sys, "argv", ["prepare.py", "--input", write(tmp_path / "a.txt", TEXT), *flags])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(
        errors, "run_script", lambda main: main()
    )  # which would freeze this process's objects
    runpy.run_path(str(checkout_root() / "data" / name / "prepare.py"), run_name="__main__")
    assert (tmp_path / "checkout/data" / name / "train.bin").exists() and not server.requests
    assert bytes(ids_of(load(name).train) + ids_of(load(name).val)) == TEXT


def test_an_installed_package_writes_to_the_cache(monkeypatch, tmp_path):
    (tmp_path / "_scripts/data/shakespeare").mkdir(parents=True)
    monkeypatch.setattr(recipes, "checkout_root", lambda: tmp_path / "_scripts")
    assert recipes.default_folder("shakespeare") == tmp_path / "cache/data/shakespeare"


def test_tinystories_keeps_its_own_validation_file(server):
    train, val = documents(50), documents(5, seed=1)
    files = {
        "TinyStories-train.txt": train,
        "TinyStories-valid.txt": val,
        "TinyStoriesV2-GPT4-train.txt": ["no"],
    }
    host(server, "roneneldan/TinyStories", {name: marked(texts).encode() for name, texts in files.items()})
    script("tinystories")([])
    data = load("tinystories", tokenizer="bpe:1000")
    assert (documents_of(data, "train"), documents_of(data, "val")) == (train, val)


def test_openwebtext_reads_parquet(server, tmp_path):
    pyarrow = pytest.importorskip("pyarrow", reason="needs the parquet extra")
    pytest.importorskip("pyarrow.parquet").write_table(pyarrow.table({"text": documents(50)}), "a")
    files = {"plain_text/train-00000-of-00001.parquet": (tmp_path / "a").read_bytes()}
    host(server, "Skylion007/openwebtext", files | {"other/train-1.parquet": b"no"})
    script("openwebtext")(["--tokenizer=byte"])
    data = load("openwebtext")
    assert sorted(documents_of(data, "train") + documents_of(data, "val")) == sorted(documents(50))


def test_fineweb_appears_only_when_all_its_shards_have(server):
    def shard(token):
        return np.array([20240520, 1, 20] + [0] * 253, "<i4").tobytes() + np.full(20, token, "<u2").tobytes()

    files = {f"fineweb_{'train' if n else 'val'}_{n:06}.bin": shard(n) for n in range(4)}
    host(server, "kjj0/fineweb10B-gpt2", files)
    del server.files[f"/datasets/kjj0/fineweb10B-gpt2/resolve/{COMMIT}/fineweb_train_000003.bin"]
    with pytest.raises(UserError, match="404"):
        script("fineweb")([])
    assert "not prepared yet" in refusal("fineweb")
    script("fineweb")(["--shards=2"])
    data = load("fineweb", vocab_size=4)
    assert (ids_of(data.train), ids_of(data.val)) == ([1] * 20 + [2] * 20, [0] * 20)
    assert sum("000001" in path for path in server.requests) == 1


def test_the_hub_alone_gets_the_token_and_its_files_are_checked(server, tmp_path):
    host(server, repository := "roneneldan/TinyStories", {"TinyStories-train.txt": TEXT})
    server.files[address := f"/datasets/{repository}/resolve/{COMMIT}/TinyStories-train.txt"] = TEXT.upper()
    with pytest.raises(UserError, match="SHA-256"):
        script("tinystories")([])
    server.files[address] = TEXT
    script("tinystories")(["--tokenizer=byte"])
    assert text_of(load("tinystories"), "train").startswith("To be")
    assert {server.tokens[address], server.tokens[f"/api/datasets/{repository}"]} == {"Bearer made-up"}
    load("shakespeare_char")
    assert server.tokens["/input.txt"] is None
    server.status = 401
    with pytest.raises(UserError, match="401.*HF_TOKEN"):
        script("tinystories")([])


def test_without_the_hubs_library_a_large_dataset_names_the_extra(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match=r"\[hub\]"):
        script("fineweb")([])
    assert load("shakespeare_char").tokenizer.vocab_size > 10
