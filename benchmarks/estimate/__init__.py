"""Where an H100 would spend its time, by the real compiler and without a card."""
