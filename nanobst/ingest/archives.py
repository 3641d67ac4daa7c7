"""A .zip is read as the folder that it holds, unpacked once into the cache."""

import errno
import lzma
import shutil
import zipfile
import zlib
from pathlib import Path

from nanobst.atomic import partial_path, publish, remove
from nanobst.disk_cache import cache_root, digest, locked
from nanobst.errors import UserError, first_line

_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError, ValueError, OSError)


def unzipped(path: Path) -> Path:
    home, stat = cache_root() / "unzipped" / digest(str(path)), path.stat()
    # It has the archive's name, which may say what split it is.
    folder = home / digest(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) / path.name
    if not folder.is_dir():
        with locked(home):
            if not folder.is_dir():
                remove(home)  # what an earlier archive of this name held
                folder.parent.mkdir(parents=True)
                _extract(path, partial_path(folder))
                publish(partial_path(folder), folder)
    return folder


def _extract(path: Path, folder: Path) -> None:
    folder.mkdir()
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if not each.filename.startswith("__MACOSX/")]
            size, free = sum(member.file_size for member in members), shutil.disk_usage(folder).free
            if size > free:
                raise UserError(
                    f"{path} unpacks to {size:,} bytes and the cache has room for {free:,}; "
                    "set NANOBST_CACHE to a folder on a larger disk"
                )
            if any(member.flag_bits & 1 for member in members):
                raise UserError(f"{path} needs a password; unpack it yourself, and name the folder")
            archive.extractall(folder, members)  # which keeps every name inside the folder
    except _DAMAGE as error:
        if getattr(error, "errno", None) not in (None, errno.EINVAL):  # the disk's fault, not the archive's
            raise
        raise UserError(
            f"{path} is binary, but no zip archive that can be read ({first_line(error)}); get it again"
        ) from None
