"""The parts that every family is wired from."""
