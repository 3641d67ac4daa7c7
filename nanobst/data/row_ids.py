"""Moved. This file goes once nothing imports it."""

from nanobst.data.answers import *  # noqa: F403
