"""Train and sample GPTs and Belief State Transformers."""
