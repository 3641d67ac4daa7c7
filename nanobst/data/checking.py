"""Moved. This file goes once nothing imports it."""

import sys

from nanobst.data import answers
from nanobst.data.answers import *  # noqa: F403

sys.modules[__name__] = answers
