# `published` is the base-to-new recipe of github.com/htyao89/KgCoOp, which gives no other for transfer.
short:
  train: {optimiser: adam, learning_rate: 0.02, batch_size: 64, max_steps: 50}
published:
  train: {learning_rate: 0.002, batch_size: 128, epochs: 100, warmup_epochs: 1}
  datasets:
    DescribableTextures: {options: {anchor_template: "a photo of a {}, a type of texture."}}
