# UltraBERT-150M from scratch: 2T tokens, of which ultrabert-150m-32k takes the last 100B.
model:
  model_type: ultrabert
  vocab_size: 49152
  hidden_size: 768
  intermediate_size: 1024
  num_hidden_layers: 24
  num_attention_heads: 6
  prediction_head_size: 768
  rope_parameters:
    sliding_attention: {rope_theta: 10000.0}
    full_attention: {rope_theta: 640000.0}
tokenizer: dmis-lab/UltraBERT-150M
steps: 476837
stop_at: 452995
batch_size: 2048
data:
  train: ???
  length: 2048
  holdout: 0.0001
optimizer:
  # The paper's rate without a teacher. It distils at 1e-4.
  learning_rate: 3e-4
  warmup_steps: 2384
checkpoint: {every: 1000, keep: 3, keep_every: 25000}
eval: {every: 1000, batches: 4}
