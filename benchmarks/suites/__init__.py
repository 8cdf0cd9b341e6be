"""The jobs that are timed. Each module yields the rows of one feature from `rows()`."""
