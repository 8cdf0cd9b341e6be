# UltraBERT-150M as the paper trains it: pruned from the distilled 380M, and taught by the 1.3B.
base: ultrabert-150m
init: ???
# Stated beside init, so that weights of another shape are refused.
model: {hidden_size: 768, intermediate_size: 1024, num_attention_heads: 6, head_dim: 128}
objective:
  teacher: ???
optimizer: {learning_rate: 1e-4}
