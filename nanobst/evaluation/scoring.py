"""These names have moved to referee.py."""

from nanobst.evaluation.referee import Stopped, evaluate, spread_rows

__all__ = ["Stopped", "evaluate", "spread_rows"]
