# What every method's own file starts from. `published` holds Dassl's defaults, which the CoOp family inherits.
short:
  min_epochs: 10  # `train.max_steps` is raised to this many epochs, unless the user sets the training length
published:
  train:
    optimiser: sgd
    momentum: 0.9
    weight_decay: 0.0005
    decay_every: epoch
    epochs: 50
    max_steps: null
    views: null
    crop_area: [0.08, 1.0]
