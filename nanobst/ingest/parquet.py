"""The rows of a Parquet file, as they were before Arrow gave them all one shape."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nanobst.errors import UserError, first_line, require

Decode = Callable[[str], Any]  # of JSON


def rows(path: Path, columns: Sequence[str], decode: Decode) -> Iterator[dict[str, Any]]:
    """Lists such as turns and tools are restored, and so are columns of JSON."""
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    try:
        for batch in parquet.ParquetFile(path).iter_batches(1024, columns=list(columns) or None):
            restorers = {
                field.name: _restorer(field.type, arrow.types, decode)
                for field in batch.schema
                if not arrow.types.is_struct(field.type)
            }
            for row in batch.to_pylist():
                yield row | {name: restore(row[name]) for name, restore in restorers.items()}
    except (ValueError, OSError, OverflowError, RecursionError, arrow.ArrowException) as error:
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}); get it again") from None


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
