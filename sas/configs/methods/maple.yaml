# `published` and `transfer` are the recipes of github.com/muzairkhattak/multimodal-prompt-learning.
short:
  train: {optimiser: adam, learning_rate: 0.0005, batch_size: 8, max_steps: 50}
published:
  train: {learning_rate: 0.0035, batch_size: 4, epochs: 5, warmup_epochs: 1}
  options: {depth: 9}
transfer:
  train: {learning_rate: 0.0026, epochs: 2}
  options: {depth: 3}
