"""The checkpoints and texts that all contestants share."""
