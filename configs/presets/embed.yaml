# An embedding model from pairs, with or without hard negatives. For a large batch, raise
# accumulation with it: every query still meets the documents of the whole batch.
base: finetune
objective: {name: embed}
epochs: 1
optimizer: {beta2: 0.999, epsilon: 1e-8, weight_decay: 0}
