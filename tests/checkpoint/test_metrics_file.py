"""metrics.csv has each step once, whatever happened to it, and what a user made of it is never destroyed."""

import pytest

from nanobst.checkpoint.metrics_file import MetricsFile, last_row, read_rows
from nanobst.errors import UserError

ROWS = [
    {"step": "0", "val_loss": "4.0"},
    {"step": "1", "lr": "0.5", "a, b": "2"},
    {"step": "2", "lr": "0.25"},
]


@pytest.fixture
def path(tmp_path):
    log = MetricsFile(tmp_path / "metrics.csv", 0)
    for row in ROWS:
        log.write(row | {"step": int(row["step"])})
    return tmp_path / "metrics.csv"


def test_a_resumed_log_drops_what_a_kill_undid_and_a_step_logged_again_is_there_once(path):
    assert read_rows(path) == ROWS and last_row(path) == ROWS[2]
    log = MetricsFile(path, 1)
    assert read_rows(path) == ROWS[:2]
    log.write({"step": 1, "test_loss": 3})
    assert read_rows(path) == [ROWS[0], {"step": "1", "test_loss": "3"}]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + "1",
        lambda text: text + "\0" * 99,
        lambda text: "\ufeff" + text.strip().replace("\n", "\r\n"),
    ],
    ids=["cut by a kill", "cut by a power failure", "saved on Windows"],
)
def test_the_rows_survive(path, edit):
    path.write_bytes(edit(path.read_text()).encode())
    MetricsFile(path, 2).write({"step": 3})
    assert read_rows(path) == [*ROWS, {"step": "3"}] and len(list(path.parent.iterdir())) == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace(",", ";").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.partition("\n")[2].encode(),
        lambda text: text.replace("\n1,", "\nmy note\n1,").encode(),
    ],
    ids=["semicolons", "unicode text", "no header", "a note"],
)
@pytest.mark.parametrize("is_live", [False, True])
def test_a_file_in_another_form_is_kept_beside_the_new_one(path, edit, is_live):
    live = MetricsFile(path, 2)
    path.write_bytes(edited := edit(path.read_text()) + b" ")
    with pytest.raises(UserError, match="metrics.csv, line"):
        read_rows(path)
    (live if is_live else MetricsFile(path, 2)).write({"step": 3})
    assert read_rows(path) == [{"step": "3"}]
    assert (path.parent / "metrics.unreadable.1.csv").read_bytes() == edited


def test_a_file_that_is_deleted_under_a_run_begins_again(path):
    log = MetricsFile(path, 2)
    path.unlink()
    log.write({"step": 3})
    assert read_rows(path) == [{"step": "3"}]
