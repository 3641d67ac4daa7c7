"""Downloads that get their real name only once they are checked.

All that comes from the Hugging Face hub is left to huggingface_hub. Any other address is one plain request.
"""

import hashlib
import os
import shutil
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath

from nanobst.atomic import publish
from nanobst.errors import UserError, first_line, require, say

TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def fetch(self, folder: Path) -> Path:
        with (
            urllib.request.urlopen(self.url, timeout=TIMEOUT_SECONDS) as response,
            open(folder / self.name, "wb") as file,
        ):
            shutil.copyfileobj(response, file)
        return folder / self.name


@dataclass(frozen=True)
class HubFile(Remote):
    repository: str
    commit: str
    path: str

    def fetch(self, folder: Path) -> Path:
        get = require("huggingface_hub", "hub").hf_hub_download
        return Path(
            get(self.repository, self.path, repo_type="dataset", revision=self.commit, local_dir=folder)
        )


def hub_files(repository: str, folder: str, pattern: str) -> list[Remote]:
    """The large files of a Hugging Face data set's newest commit, with the sizes and checksums that the hub lists."""
    hub, files = require("huggingface_hub", "hub"), list[Remote]()
    with _naming_failure(repository):
        info = hub.HfApi().dataset_info(repository, files_metadata=True, timeout=TIMEOUT_SECONDS)
    for file in info.siblings or []:
        path = PurePosixPath(file.rfilename)
        if file.lfs and path.parent == PurePosixPath(folder) and fnmatch(path.name, pattern):
            url = hub.hf_hub_url(repository, file.rfilename, repo_type="dataset", revision=info.sha)
            files.append(HubFile(url, file.lfs.size, file.lfs.sha256, repository, info.sha, file.rfilename))
    if not files:
        raise UserError(f"{repository} no longer has files like {pattern}; pass a local copy as --input=PATH")
    return sorted(files, key=lambda remote: remote.name)


def download(remote: Remote, folder: Path) -> Path:
    path = folder / remote.name
    if path.is_file() and path.stat().st_size == remote.size:
        return path
    staging = path.with_name(f".{path.name}.download")
    staging.mkdir(parents=True, exist_ok=True)
    say(f"downloading {remote.url}")
    with _naming_failure(remote.url):
        with open(fetched := remote.fetch(staging), "r+b") as file:
            found = hashlib.file_digest(file, "sha256").hexdigest()
            os.fsync(file.fileno())
        if found != remote.sha256:
            shutil.rmtree(staging)
            raise ValueError("it was cut off, or its SHA-256 is not the expected one")
    publish(fetched, path)
    shutil.rmtree(staging)
    return path


@contextmanager
def _naming_failure(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub's HTTP client differs between its versions, and so do the errors
        first = error.__cause__ or error  # the hub's library words most failures alike
        status = getattr(getattr(first, "response", None), "status_code", None)
        cause = f"HTTP Error {status}" if status else first_line(first)
        fix = "log in with `hf auth login` or set HF_TOKEN" if status in (401, 403) else "try again"
        raise UserError(
            f"cannot download {source} ({cause}); {fix}, or give prepare.py a local copy as --input=PATH"
        ) from None
