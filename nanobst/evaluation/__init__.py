"""Scoring one model: on a split, on fill-ins, with probes and on benchmarks."""
