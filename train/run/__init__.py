"""A run's folder, and all that reads or writes it: its start, feeds, checkpoints and logs."""
