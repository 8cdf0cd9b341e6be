# The teacher. The paper gives neither its head's width nor its mask ratio.
base: ultrabert-150m
model:
  hidden_size: 2048
  intermediate_size: 5632
  num_attention_heads: 8
  prediction_head_size: 2048
