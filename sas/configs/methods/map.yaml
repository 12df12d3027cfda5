# MAP has no official code, and `published` could not be checked against the paper's text: it is our reading.
short:
  train: {optimiser: adam, learning_rate: 0.005, batch_size: 8, max_steps: 50}
published:
  train: {learning_rate: 0.002, batch_size: 16, epochs: 20, warmup_epochs: 1}
  options: {block: 8}
