"""Moved. This file goes once nothing imports it."""

from nanobst.data.holdout import *  # noqa: F403
