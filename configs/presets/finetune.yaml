# What the fine-tuning presets share: the settings of UltraBERT's own fine-tuning.
init: ???
epochs: 3
batch_size: 32
data: {train: '???', length: 512, holdout: 0.05}
optimizer:
  learning_rate: 5e-5
  schedule: linear
  warmup_share: 0.05
  beta2: 0.98
  epsilon: 1e-6
checkpoint: {every: 500, keep: 1}
eval: {every: epoch, batches: null}
