"""Moved. This file goes once nothing imports it."""

from typing import Any

from nanobst.ingest import fields

fields_in = fields.fields_in


def fill(template: str, values: list[Any], _as_text: Any) -> str:
    return fields.fill(template, values)
