# `published` is the recipe of github.com/KaiyangZhou/CoOp for CoCoOp, which is the same for transfer.
short:
  train: {optimiser: adam, learning_rate: 0.02, batch_size: 4, max_steps: 50}
published:
  train: {learning_rate: 0.002, batch_size: 1, epochs: 10, warmup_epochs: 1}
