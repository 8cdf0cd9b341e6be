# The last 100B tokens of an ultrabert-380m-distil run, at 32,768 tokens a row.
base: ultrabert-380m-32k
objective:
  teacher: ???
optimizer: {learning_rate: 1e-4}
