"""The checkpoint format, saving, sharded folders, and the run folder with its metrics.csv."""
