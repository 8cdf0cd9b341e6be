# Tunes a decoder on conversations, or on prompts and completions. Only the replies count.
base: finetune
objective: {name: sft}
epochs: 2
batch_size: 16
data: {length: 1024}
optimizer: {learning_rate: 2e-5, beta2: 0.999, epsilon: 1e-8, weight_decay: 0}
