"""metrics.csv: one row for each logged step, also across kills and resumes."""

import codecs
import csv
import itertools
import os
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from nanobst.atomic import atomic_file
from nanobst.errors import UserError, warn

FIRST_COLUMNS = ["step", "epoch", "lr", "train_loss", "grad_norm", "tokens_per_sec", "val_loss"]


def stand_in(path: Path) -> Path:
    """Where the log goes on while `path` cannot be changed, as when Excel has it open on Windows."""
    return path.with_name(f"{path.stem}.newer.csv")


def read_rows(path: Path) -> list[dict[str, str]]:
    """The filled cells of each row. A missing file has no rows."""
    return list(_rows(path))


def last_row(path: Path) -> dict[str, str]:
    """Empty if there is none, or the file cannot be read."""
    with suppress(UserError, IndexError):
        return deque(_rows(path), maxlen=1)[0]
    return {}


def _rows(path: Path) -> Iterator[dict[str, str]]:
    path = stand_in(path) if stand_in(path).exists() else path
    if not path.exists():
        return
    with open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        reader = csv.DictReader(file)
        try:
            for row in reader:
                if None in row.values() and "step" in row and not file.read(1):
                    return  # a kill has cut the last row short
                if None in row or None in row.values() or not row.get("step", "").isdecimal():
                    raise csv.Error
                yield {name: cell for name, cell in row.items() if cell}
        except csv.Error:
            raise UserError(
                f"{path}, line {reader.line_num}, is not a row of a run's log; restore the file, or save it as a "
                "plain CSV with commas and a `step` column"
            ) from None


def _columns(path: Path) -> list[str]:
    with suppress(OSError, csv.Error), open(path, encoding="utf-8-sig", errors="replace", newline="") as file:
        return next(csv.reader([file.readline(1 << 20)]))
    return []


def is_our_metrics_file(path: Path) -> bool:
    return _columns(path)[: len(FIRST_COLUMNS)] == FIRST_COLUMNS


def _is_readable(path: Path) -> bool:
    with suppress(UserError):
        return all(_rows(path)) and "step" in _columns(path)
    return False


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Rows after `step` came from work that a kill undid, so they go."""
        self.home, self.last_step, self.size = path, step, 0
        self._open()
        self._rewrite(step)

    def write(self, row: Mapping[str, Any]) -> None:
        """A step that is logged again loses its first row."""
        self._open()
        was_touched = self.path.stat().st_size != self.size  # deleted, or saved by another program
        if was_touched or row["step"] <= self.last_step or not row.keys() <= set(self.columns):
            self._rewrite(row["step"] - 1, row)
        with open(self.path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
        self.last_step, self.size = row["step"], self.path.stat().st_size

    def sync(self) -> None:
        """Before a checkpoint, so that the rows up to it survive a power cut if it does."""
        with suppress(FileNotFoundError, PermissionError), open(self.path, "r+b") as file:
            os.fsync(file.fileno())

    def _open(self) -> None:
        """Choose the file to write: metrics.csv itself, or a copy for as long as another program holds that."""
        self.path, copy = self.home, stand_in(self.home)
        try:
            if copy.exists():
                copy.replace(self.home)
            open(self.home, "ab").close()
        except PermissionError:
            self.path = copy
            if not copy.exists():
                with atomic_file(copy) as file:
                    file.write(self.home.read_bytes())
                warn(f"{self.home} is held by another program; until that lets go, the log is {copy.name}")

    def _rewrite(self, up_to_step: int, more_columns: Iterable[str] = ()) -> None:
        if self.path.stat().st_size and not _is_readable(self.path):
            names = (self.path.with_name(f"metrics.unreadable.{number}.csv") for number in itertools.count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            warn(f"{self.path} has no header or rows that we can read, so it is kept as {aside.name}")
        self.columns = list(dict.fromkeys([*FIRST_COLUMNS, *_columns(self.path), *more_columns]))
        with atomic_file(self.path) as file:
            writer = csv.DictWriter(codecs.getwriter("utf-8")(file), self.columns, lineterminator="\n")
            writer.writeheader()
            writer.writerows(row for row in _rows(self.path) if int(row["step"]) <= up_to_step)
        self.size = self.path.stat().st_size
