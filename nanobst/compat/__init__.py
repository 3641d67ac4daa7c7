"""Frozen: what exists only so that the programs, runs and data of earlier releases keep working."""
