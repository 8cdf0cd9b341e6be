# Gemma 2 9B from scratch, on the paper's 8T tokens.
base: gemma-2-2b
model:
  hidden_size: 3584
  intermediate_size: 14336
  num_hidden_layers: 42
  num_attention_heads: 16
  num_key_value_heads: 8
steps: 953674
batch_size: 1024
