# Sentences with a tag for each word.
base: finetune
objective: {name: ner}
epochs: 5
batch_size: 16
