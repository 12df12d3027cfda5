# `published` and `transfer` are the recipes of github.com/muzairkhattak/PromptSRC.
short:
  train: {optimiser: adam, learning_rate: 0.002, batch_size: 8, max_steps: 50}
published:
  train: {learning_rate: 0.0025, batch_size: 4, epochs: 20, warmup_epochs: 1}
  options: {depth: 9, average_centre: 0.75, average_spread: 0.05}  # epoch 15, give or take 1
transfer:
  options: {depth: 3, average_centre: 0.3, average_spread: 0.5}  # epoch 6, give or take 10
