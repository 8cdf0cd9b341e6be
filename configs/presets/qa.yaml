# Questions whose answer, if there is one, is a span of their context.
base: finetune
objective: {name: qa}
epochs: 2
batch_size: 16
data: {length: 384}
