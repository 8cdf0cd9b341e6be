# Gemma 2 2B as the paper trains it: on a larger teacher's next-token distribution.
base: gemma-2-2b
objective:
  teacher: ???
