"""What a step will need, worked out from shapes alone: its memory, and what cannot fit."""
