"""Moved. This file goes once nothing imports it."""

from nanobst.data.dataset_keys import *  # noqa: F403
