# Gemma 2 27B, on the paper's 13T tokens.
base: gemma-2-2b
model:
  hidden_size: 4608
  intermediate_size: 36864
  num_hidden_layers: 46
  num_attention_heads: 32
  num_key_value_heads: 16
  head_dim: 128
  query_pre_attn_scalar: 144
steps: 1549721
batch_size: 1024
optimizer: {learning_rate: 1.5e-4}
