"""Downloads that resume where they stopped and get their real name only once they are checked.

Requests to the Hugging Face hub go through huggingface_hub, for its token and its retries, if it is installed.
"""

import hashlib
import http.client
import importlib.util
import json
import os
import re
import sys
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tqdm import tqdm

from nanobst.atomic import partial_path, publish
from nanobst.errors import UserError, first_line

TIMEOUT_SECONDS = 30
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ConnectionError, TimeoutError)


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str
    on_hub: bool = False  # no other host is sent the user's token

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def hub_files(repository: str, folder: str, pattern: str) -> list[Remote]:
    """The large files of a Hugging Face data set, with the sizes and checksums that the hub lists."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    url, files = f"{hub}/api/datasets/{repository}/tree/main/{folder}".rstrip("/"), []
    try:
        for entry in _listing(url):
            if "lfs" in entry and fnmatch(entry["path"].rpartition("/")[2], pattern):
                link = f"{hub}/datasets/{repository}/resolve/main/{urllib.parse.quote(entry['path'])}"
                files.append(Remote(link, entry["size"], entry["lfs"]["oid"], on_hub=True))
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
        raise _failure(url, error) from None
    if not files:
        raise UserError(f"{repository} no longer has files like {pattern}; pass a local copy as --input=PATH")
    return sorted(files, key=lambda remote: remote.name)


def download(remote: Remote, folder: Path) -> Path:
    path = folder / remote.name
    if path.is_file() and path.stat().st_size == remote.size:
        return path
    partial = partial_path(path)
    folder.mkdir(parents=True, exist_ok=True)
    partial.touch()
    most = partial.stat().st_size
    while partial.stat().st_size < remote.size:  # try again for as long as each try gets further
        failure: Exception = ConnectionError("the connection closed early")
        try:
            _fetch_rest(remote, partial)
        except _NETWORK_ERRORS as error:
            failure = error
        if partial.stat().st_size <= most:
            raise _failure(remote.url, failure)
        most = partial.stat().st_size
    with open(partial, "r+b") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
        os.fsync(file.fileno())
    if found != remote.sha256:
        partial.unlink()
        raise _failure(remote.url, ValueError("its SHA-256 is not the expected one"))
    publish(partial, path)
    return path


def _fetch_rest(remote: Remote, partial: Path) -> None:
    have = partial.stat().st_size
    get = _get_from_hub if remote.on_hub and _has_hub_library() else _get
    answer = get(remote.url, {"Range": f"bytes={have}-"} if have else {})
    status, _ = next(answer)
    have = have if status == 206 else 0  # a server may ignore the range
    if not sys.stderr.isatty():
        print(f"downloading {remote.url}", file=sys.stderr)
    bar = tqdm(desc=remote.name, total=remote.size, initial=have, unit="B", unit_scale=True, disable=None)
    with bar, open(partial, "ab" if have else "wb") as file:
        for _, data in answer:
            bar.update(file.write(data))
            if file.tell() > remote.size:
                break


def _get(url: str, headers: dict[str, str]) -> Iterator[tuple[int, bytes]]:
    """The status with no bytes, and then with each block of the body."""
    with urllib.request.urlopen(
        urllib.request.Request(url, headers=headers), timeout=TIMEOUT_SECONDS
    ) as response:
        yield response.status, b""
        while data := response.read1(1 << 20):
            yield response.status, data


def _get_from_hub(url: str, headers: dict[str, str]) -> Iterator[tuple[int, bytes]]:
    with _hub_library() as hub:
        # Ranges count plain bytes.
        headers = hub.build_hf_headers() | headers | {"Accept-Encoding": "identity"}
        with hub.http_stream_backoff("GET", url, headers=headers, timeout=TIMEOUT_SECONDS) as response:
            hub.hf_raise_for_status(response)
            yield response.status_code, b""
            for data in response.iter_bytes():
                yield response.status_code, data


def _listing(url: str) -> Iterator[Any]:
    if _has_hub_library():
        with _hub_library() as hub:
            yield from hub.paginate(url, {}, hub.build_hf_headers(), timeout=TIMEOUT_SECONDS)
        return
    while url:
        with urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            yield from json.load(response)
            next_page = re.search(r'<([^>]+)>; *rel="next"', response.headers.get("Link", ""))
        url = next_page[1] if next_page else ""


def _has_hub_library() -> bool:
    return importlib.util.find_spec("huggingface_hub") is not None


@contextmanager
def _hub_library() -> Iterator[Any]:
    try:
        yield importlib.import_module("huggingface_hub.utils")
    except Exception as error:  # those of its HTTP client, which differs between its versions
        status = getattr(getattr(error, "response", None), "status_code", None)
        hint = "; it needs `hf auth login` or HF_TOKEN" if status in (401, 403) else ""
        raise ConnectionError(f"HTTP Error {status}{hint}" if status else first_line(error)) from None


def _failure(url: str, error: Exception) -> UserError:
    cause = error if isinstance(error, urllib.error.HTTPError) else getattr(error, "reason", error)
    return UserError(
        f"cannot download {url} ({cause}); try again, or give prepare.py a local copy as --input=PATH"
    )
