"""Moved. This file goes once nothing imports it."""

import sys

from nanobst.ingest import raw_file

sys.modules[__name__] = raw_file
