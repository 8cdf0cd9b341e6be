# A tiny UltraBERT that learns in minutes on a laptop's CPU, with no download.
model:
  model_type: ultrabert
  vocab_size: 2048
  hidden_size: 96
  intermediate_size: 192
  num_hidden_layers: 3
  num_attention_heads: 3
  prediction_head_size: 96
  sliding_window: 8
  initializer_range: 0.08
  tie_word_embeddings: true
steps: 1400
batch_size: 16
dtype: float32
objective:
  mask_ratios: [0.2]
data: {train: python-docs, length: 128, holdout: 0.04}
optimizer: {name: muon, learning_rate: 6e-3, warmup_steps: 30, decay_share: 0.4}
checkpoint: {every: 500}
eval: {every: 200}
log: {every: 25}
