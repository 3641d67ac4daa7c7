"""The rows of a Parquet or Arrow file, as they were before Arrow gave them all one shape."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, first_line, require

SUFFIXES = (".parquet", ".arrow", ".feather")
ROWS_AT_ONCE = 1024
Decode = Callable[[str], Any]  # of JSON


def rows(path: Path, columns: Sequence[str], decode: Decode) -> Iterator[dict[str, Any]]:
    """Lists such as turns and tools are restored, and so are columns of JSON."""
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    is_parquet = ".parquet" in path.name.lower()
    try:
        if is_parquet:
            batches = parquet.ParquetFile(path).iter_batches(ROWS_AT_ONCE, columns=list(columns) or None)
        else:
            batches = _arrow_batches(path, columns, arrow)
        for batch in batches:
            restorers = {
                field.name: _restorer(field.type, arrow.types, decode)
                for field in batch.schema
                if not arrow.types.is_struct(field.type)
            }
            for row in batch.to_pylist():
                yield row | {name: restore(row[name]) for name, restore in restorers.items()}
    except (ValueError, OSError, OverflowError, RecursionError, arrow.ArrowException) as error:
        kind = "Parquet" if is_parquet else "Arrow"
        raise UserError(f"{path} is not a whole {kind} file ({first_line(error)}); get it again") from None


def _arrow_batches(path: Path, columns: Sequence[str], arrow: Any) -> Iterator[Any]:
    """`datasets` saves Arrow's stream format, and pandas its file format."""
    data = arrow.memory_map(str(path)).read_buffer()
    if data[:6].to_pybytes() == b"ARROW1":
        file = arrow.ipc.open_file(data)
        batches = map(file.get_batch, range(file.num_record_batches))
    elif data[-8:].to_pybytes() == b"\xff\xff\xff\xff\0\0\0\0":
        batches = arrow.ipc.open_stream(data)
    else:  # the library takes a stream that stops between two batches for a shorter one
        raise ValueError("it lacks the mark at its end")
    for batch in batches:
        batch = batch.select([name for name in batch.schema.names if name in columns or not columns])
        batch.validate(full=True)  # or a damaged offset would crash the process
        yield from (batch.slice(start, ROWS_AT_ONCE) for start in range(0, len(batch), ROWS_AT_ONCE))


def _restorer(kind: Any, types: Any, decode: Decode) -> Callable[[Any], Any]:
    """A struct has every key that any row has, as a null. `datasets` stores what varies more as JSON."""
    inner = functools.partial(_restorer, types=types, decode=decode)
    if getattr(kind, "extension_name", "") == "arrow.json":
        return lambda text: text and decode(text)
    if types.is_struct(kind):
        fields = {field.name: inner(field.type) for field in kind}
        return lambda struct: struct and {k: fields[k](v) for k, v in struct.items() if v is not None}
    if types.is_map(kind):
        item = inner(kind.item_type)
        return lambda pairs: None if pairs is None else {key: item(value) for key, value in pairs}
    if types.is_list(kind) or types.is_large_list(kind):
        item = inner(kind.value_type)
        return lambda items: items and list(map(item, items))
    return lambda value: value
