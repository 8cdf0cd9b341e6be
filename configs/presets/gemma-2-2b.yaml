# Gemma 2 2B from scratch, on the paper's 2T tokens. It gives no optimizer, rate or batch size.
model:
  model_type: gemma2
  vocab_size: 256000
  hidden_size: 2304
  intermediate_size: 9216
  num_hidden_layers: 26
  num_attention_heads: 8
  num_key_value_heads: 4
  head_dim: 256
  query_pre_attn_scalar: 256
tokenizer: google/gemma-2-2b
steps: 476837
batch_size: 512
objective: {name: clm}
data:
  train: ???
  length: 8192
  holdout: 0.0001
optimizer: {learning_rate: 3e-4, warmup_steps: 2000}
checkpoint: {every: 1000, keep: 3, keep_every: 25000}
eval: {every: 1000, batches: 4}
