"""Faster ways to compute what a model defines, and the check that they give the same result."""
