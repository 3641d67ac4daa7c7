"""Moved. This file goes once nothing imports it."""

from nanobst.ingest.text_files import *  # noqa: F403
