"""Requests to write, decoding, search and the KV cache."""
