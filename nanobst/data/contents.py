"""Moved. This file goes once nothing imports it."""

from nanobst.data.holdout import document_hash, text_hash

document_key, key_of = document_hash, text_hash
