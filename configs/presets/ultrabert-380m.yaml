base: ultrabert-150m
model:
  hidden_size: 1024
  intermediate_size: 3072
  num_attention_heads: 8
  prediction_head_size: 1024
