"""The named datasets, against a server on loopback."""

import hashlib
import importlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from data_helpers import documents, documents_of, ids_of, load, marked, own_cache, refusal, write  # noqa: F401

from nanobst.errors import UserError
from nanobst.ingest import downloads, recipes
from nanobst.ingest.downloads import Remote, download, hub_files

TEXT = b"To be, or not to be: that is the question.\n" * 99


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, asked = self.server, self.headers.get("Range")
        server.requests.append((self.path, asked))
        server.tokens[self.path] = self.headers.get("Authorization")
        if server.statuses and (status := server.statuses.pop(0)):
            return self.send_error(status)
        if self.path not in server.files:
            return self.send_error(404)
        start = int(asked[6:-1]) if asked and server.honours_ranges else 0
        body = server.files[self.path][start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.drops.pop(0) if server.drops else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.drops, server.honours_ranges = (
            {"/input.txt": TEXT},
            [],
            [],
            True,
        )
        server.tokens, server.statuses = {}, []
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between retries
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.remote = Remote(f"{server.url}/input.txt", len(TEXT), hashlib.sha256(TEXT).hexdigest())
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setattr(recipes, "SHAKESPEARE", server.remote)
        monkeypatch.setattr(recipes, "checkout_root", lambda: tmp_path / "checkout")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def host(server, repository, files, folder=""):
    listing = [{"path": "README.md", "size": 1}]
    for name, content in files.items():
        server.files[f"/datasets/{repository}/resolve/main/{name}"] = content
        listing.append(
            {"path": name, "size": len(content), "lfs": {"oid": hashlib.sha256(content).hexdigest()}}
        )
    server.files[f"/api/datasets/{repository}/tree/main{folder}"] = json.dumps(listing).encode()


def script(name):
    return importlib.import_module(f"data.{name}.prepare").main


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_within_a_run_and_after_it(server, honours_ranges, tmp_path):
    server.drops, server.honours_ranges = [100, 200, 0], honours_ranges
    with pytest.raises(UserError, match="closed early.*--input"):
        download(server.remote, tmp_path)
    assert not (tmp_path / "input.txt").exists()
    assert download(server.remote, tmp_path).read_bytes() == TEXT
    assert [asked for _, asked in server.requests][:2] == [None, "bytes=100-"]
    assert not honours_ranges or server.requests[-1][1] == "bytes=300-"


def test_wrong_content_a_missing_file_and_no_server_fail_in_one_line(server):
    server.files["/input.txt"] = TEXT.upper()
    assert "SHA-256" in refusal("shakespeare_char")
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


@pytest.mark.parametrize("name", ["shakespeare_char", "shakespeare", "tinystories", "openwebtext", "fineweb"])
def test_a_local_copy_needs_no_download(name, server, tmp_path):
    (tmp_path / "checkout/data" / name).mkdir(parents=True)
    script(name)(["--input", write(tmp_path / "a.txt", TEXT), "--tokenizer=byte", "--val_fraction=0.1"])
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
    host(server, "Skylion007/openwebtext", files, "/plain_text")
    script("openwebtext")(["--tokenizer=byte"])
    data = load("openwebtext")
    assert sorted(documents_of(data, "train") + documents_of(data, "val")) == sorted(documents(50))


def test_fineweb_appears_only_when_all_its_shards_have(server):
    def shard(token):
        return np.array([20240520, 1, 20] + [0] * 253, "<i4").tobytes() + np.full(20, token, "<u2").tobytes()

    files = {f"fineweb_{'train' if n else 'val'}_{n:06}.bin": shard(n) for n in range(4)}
    host(server, "kjj0/fineweb10B-gpt2", files)
    del server.files["/datasets/kjj0/fineweb10B-gpt2/resolve/main/fineweb_train_000003.bin"]
    with pytest.raises(UserError, match="404"):
        script("fineweb")([])
    assert "not prepared yet" in refusal("fineweb")
    script("fineweb")(["--shards=2"])
    data = load("fineweb", vocab_size=4)
    assert (ids_of(data.train), ids_of(data.val)) == ([1] * 20 + [2] * 20, [0] * 20)
    assert sum("000001" in path for path, _ in server.requests) == 1


def test_the_hub_alone_gets_the_token_and_a_busy_one_is_asked_again(server, tmp_path):
    pytest.importorskip("huggingface_hub", reason="needs the hub extra")
    host(server, "some/set", {"a.txt": TEXT})
    server.statuses = [503, 0, 429, 502]
    [remote] = hub_files("some/set", "", "*.txt")
    server.drops = [100]
    assert download(remote, tmp_path).read_bytes() == TEXT and server.requests[-1][1] == "bytes=100-"
    assert set(server.tokens.values()) == {"Bearer made-up"}
    download(server.remote, tmp_path)
    assert server.tokens["/input.txt"] is None
    server.statuses = [401]
    with pytest.raises(UserError, match="401.*HF_TOKEN"):
        hub_files("some/set", "", "*.txt")


def test_the_hub_serves_without_its_library_too(server, tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "_has_hub_library", lambda: False)
    host(server, "some/set", {"a.txt": TEXT})
    assert download(hub_files("some/set", "", "*.txt")[0], tmp_path).read_bytes() == TEXT
