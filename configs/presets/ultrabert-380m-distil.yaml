# UltraBERT-380M as the paper trains it: pruned from the 1.3B model, which then teaches it.
base: ultrabert-380m
init: ???
# Stated beside init, so that weights of another shape are refused.
model: {hidden_size: 1024, intermediate_size: 3072, num_attention_heads: 8, head_dim: 128}
objective:
  teacher: ???
optimizer: {learning_rate: 1e-4}
