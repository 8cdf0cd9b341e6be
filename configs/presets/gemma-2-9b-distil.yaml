# Gemma 2 9B as the paper trains it: on a larger teacher's next-token distribution.
base: gemma-2-9b
objective:
  teacher: ???
