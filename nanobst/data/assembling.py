"""Moved. This file goes once nothing imports it."""

from nanobst.data.datasets import *  # noqa: F403
