# Texts or pairs with a class, a list of classes, or a number. The labels tell which.
base: finetune
objective: {name: classify}
