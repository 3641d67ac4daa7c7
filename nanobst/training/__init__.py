"""What train.py calls: start-up, schedules, optimizers, hooks and logs."""
