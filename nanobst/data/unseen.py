"""Moved. This file goes once nothing imports it."""

from nanobst.data.contamination import *  # noqa: F403

split_of = str  # load_dataset reads the run that split_like names
