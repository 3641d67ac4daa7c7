"""metrics.csv: one row for each logged step, also across kills and resumes."""

import csv
import io
import itertools
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nanobst._text import as_resaved
from nanobst.atomic import atomic_file, write_text
from nanobst.errors import UserError, warn

FIRST_COLUMNS = ["step", "epoch", "lr", "train_loss", "grad_norm", "tokens_per_sec", "val_loss"]


def stand_in(path: Path) -> Path:
    """Where the log goes on while `path` cannot be changed, as when Excel has it open on Windows."""
    return path.with_name(f"{path.stem}.newer.csv")


def _newest(path: Path) -> Path:
    return stand_in(path) if path.name == "metrics.csv" and stand_in(path).exists() else path


def read_table(path: Path) -> dict[int, dict[str, str]]:
    """Line number -> that row's filled cells. A kill may have torn the file, or a spreadsheet saved it again."""
    text = as_resaved(_newest(path).read_bytes()).replace("\0", "")
    for delimiter in ",;\t":
        try:
            lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            rows = [[cell.strip() for cell in row] for row in lines]
        except csv.Error:
            continue
        top = next((n for n, row in enumerate(rows) if len(row) > 1 and "step" in map(str.lower, row)), None)
        if top is None:
            continue
        header = rows[top] if "step" in rows[top] else [name.lower().replace(" ", "_") for name in rows[top]]
        if not text.endswith(("\n", "\r")) and len(rows[-1]) < len(header):
            rows.pop()  # half written
        if delimiter != ",":
            rows = [[re.sub(r"(?<=\d),(?=\d)", ".", cell) for cell in row] for row in rows]
        return {
            line: {name: cell for name, cell in zip(header, row, strict=False) if name and cell}
            for line, row in enumerate(rows[top + 1 :], top + 2)
        }
    raise UserError(
        f"{path} has no `step` column, so it is not a run's metrics.csv; restore it or use another"
    )


def read_rows(path: Path) -> list[dict[str, str]]:
    """The rows that have a step; none if the file is missing or empty."""
    path = _newest(path)
    rows = read_table(path).values() if path.exists() and path.stat().st_size else []
    steps = [(row, re.fullmatch(r"(\d+)(\.0*)?", row.get("step", ""))) for row in rows]
    return [row | {"step": step[1]} for row, step in steps if step]


def is_our_metrics_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with open(path, "rb") as file:
        return ",".join(FIRST_COLUMNS).encode() in file.readline(4096)


class _Scan(NamedTuple):
    columns: list[str]
    last: dict[str, str]  # the filled cells of the last row
    ends_at: int  # where that row ends in the file


def _scan(path: Path, up_to_step: float) -> _Scan | None:
    """Find the rows up to a step without holding them. None unless the file is just as we write it."""
    if not is_our_metrics_file(path):
        return None
    with open(path, "rb") as file:
        header = file.readline()
        if not header.startswith(b"step,") or not header.endswith(b"\n") or b"\r" in header or b'"' in header:
            return None
        commas, step, last, end = header.count(b","), -1, b"", len(header)
        for line in file:
            cell = line.partition(b",")[0]
            if not line.endswith(b"\n") and line.count(b",") < commas:
                break  # half written
            if not (
                cell.isdigit() and int(cell) > step and line.count(b",") == commas and line.endswith(b"\n")
            ):
                return None
            if (step := int(cell)) <= up_to_step:
                last, end = line, end + len(line)
    columns, cells = (line.decode(errors="replace").strip().split(",") for line in (header, last))
    row = {name: cell for name, cell in zip(columns, cells, strict=False) if cell}
    return _Scan(columns, row, end)


def last_row(path: Path) -> dict[str, str]:
    """Empty if there is none, or the file cannot be read."""
    if scan := _scan(_newest(path), float("inf")):
        return scan.last
    try:
        return next(iter(read_rows(path)[-1:]), {})
    except UserError:
        return {}


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Rows after `step` came from work that a kill undid, so they go."""
        self.home, self.path = path, _newest(path)
        self.columns, self.last_step, self.size = FIRST_COLUMNS, -1, 0
        self._change(lambda: self._keep_up_to(step))

    def write(self, row: Mapping[str, Any]) -> None:
        self._change(lambda: self._append(row))

    def sync(self) -> None:
        """Before a checkpoint, so that the rows up to it survive a power cut if it does."""
        with suppress(FileNotFoundError, PermissionError), open(self.path, "r+b") as file:
            os.fsync(file.fileno())

    def _change(self, change: Callable[[], None]) -> None:
        """In a copy, for as long as another program holds the file."""
        if self.path != self.home:
            with suppress(PermissionError, FileNotFoundError):
                self.path.replace(self.home)
            self.path = _newest(self.home)
        try:
            change()
        except PermissionError:
            if self.path != self.home:
                raise
            self.path = stand_in(self.home)
            with atomic_file(self.path) as copy:
                copy.write(self.home.read_bytes())
            warn(f"{self.home} is held by another program; until that lets go, the log is {self.path.name}")
            change()

    def _append(self, row: Mapping[str, Any]) -> None:
        was_touched = not self.path.exists() or self.path.stat().st_size != self.size  # deleted or edited
        if was_touched or row["step"] <= self.last_step:
            self._keep_up_to(row["step"] - 1)
        if added := [name for name in row if name not in self.columns]:
            self._add_columns(added)
        with open(self.path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
        self.last_step, self.size = row["step"], self.path.stat().st_size

    def _keep_up_to(self, step: int) -> None:
        if scan := _scan(self.path, step):
            os.truncate(self.path, scan.ends_at)
            self.columns, self.last_step = scan.columns, int(scan.last.get("step", -1))
        else:
            self._rewrite([row for row in self._salvage() if int(row["step"]) <= step])
        self.size = self.path.stat().st_size

    def _salvage(self) -> list[dict[str, str]]:
        try:
            return read_rows(self.path)
        except UserError:
            names = (self.path.with_name(f"metrics.unreadable.{number}.csv") for number in itertools.count(1))
            aside = self.path.rename(next(name for name in names if not name.exists()))
            warn(f"{self.path} has no header, so it is kept as {aside.name} and a new one begins")
            return []

    def _add_columns(self, added: list[str]) -> None:
        with (
            atomic_file(self.path) as new,
            open(self.path, encoding="utf-8", errors="replace", newline="") as old,
        ):
            text = io.TextIOWrapper(new, "utf-8", newline="")
            rows, writer = csv.reader(old), csv.writer(text, lineterminator="\n")
            next(rows)
            writer.writerow([*self.columns, *added])
            writer.writerows(row + [""] * len(added) for row in rows)
            text.detach()
        self.columns = [*self.columns, *added]

    def _rewrite(self, rows: list[dict[str, str]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(name for row in rows for name in row)]))
        self.last_step = int(rows[-1]["step"]) if rows else -1
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
