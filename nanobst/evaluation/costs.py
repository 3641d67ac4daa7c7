"""This name has moved to referee.py."""

from nanobst.evaluation.referee import answer_costs

__all__ = ["answer_costs"]
