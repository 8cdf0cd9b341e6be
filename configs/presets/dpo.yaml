# Tunes a decoder on pairs of a chosen and a rejected reply. init is also the reference model.
base: sft
objective: {name: dpo}
epochs: 1
optimizer: {learning_rate: 1e-6}
