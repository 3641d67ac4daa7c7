"""metrics.csv: one row for each logged step, also across kills and resumes."""

import csv
import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nanobst.atomic import write_text

FIRST_COLUMNS = ["step", "epoch", "lr", "train_loss", "grad_norm", "tokens_per_sec", "val_loss"]


def read_rows(path: Path) -> list[dict[str, str]]:
    """The whole rows of a metrics file, without their empty cells."""
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    whole_lines = text[: text.rfind("\n") + 1].replace("\0", "")  # a kill can tear the last line
    delimiter = next((d for d in ";\t" if text.startswith(f"step{d}")), ",")  # as a spreadsheet saves it
    rows = csv.DictReader(io.StringIO(whole_lines), delimiter=delimiter)
    return [{k: v for k, v in row.items() if k and v} for row in rows if (row.get("step") or "").isdecimal()]


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Rows after `step` came from work that a kill undid, so they go."""
        self.path, self.columns, self.last_step = path, FIRST_COLUMNS, -1
        self._rewrite([row for row in read_rows(path) if int(row["step"]) <= step])

    def write(self, row: Mapping[str, Any]) -> None:
        if row["step"] == self.last_step or not row.keys() <= set(self.columns):
            self._rewrite([*(old for old in read_rows(self.path) if int(old["step"]) < row["step"]), row])
            return
        with open(self.path, "a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, self.columns, lineterminator="\n").writerow(row)
        self.last_step = row["step"]

    def sync(self) -> None:
        """Before a checkpoint, so that the rows up to it survive a power cut if it does."""
        with open(self.path, "ab") as file:
            os.fsync(file.fileno())

    def _rewrite(self, rows: list[Mapping[str, Any]]) -> None:
        self.columns = list(dict.fromkeys([*self.columns, *(name for row in rows for name in row)]))
        self.last_step = int(rows[-1]["step"]) if rows else -1
        text = io.StringIO()
        writer = csv.DictWriter(text, self.columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.path, text.getvalue())
