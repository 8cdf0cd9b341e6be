# A tiny Gemma 2 that learns in minutes on a laptop's CPU, with no download.
model:
  model_type: gemma2
  vocab_size: 2048
  hidden_size: 96
  intermediate_size: 192
  num_hidden_layers: 2
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 24
  query_pre_attn_scalar: 24
  sliding_window: 32
  initializer_range: 0.04
steps: 600
batch_size: 16
dtype: float32
objective: {name: clm}
data: {train: python-docs, length: 128, holdout: 0.04}
optimizer: {name: muon, learning_rate: 6e-3, warmup_steps: 30, decay_share: 0.4}
checkpoint: {every: 200}
eval: {every: 100}
log: {every: 25}
