# `published` holds the schedules of github.com/xytian1008/ArGue. It does not say which dataset takes which, so they
# follow LASP's.
# The published numbers need the names of the new classes in training, so results are labelled.
short:
  train: {optimiser: adam, learning_rate: 0.02, batch_size: 8, max_steps: 50, clip_norm: 1.0}
published:
  train: {learning_rate: 0.032, batch_size: 32, epochs: 25, warmup_epochs: 3, clip_norm: 1.0}
  options: {unseen_names: true, text_weight: 5}
  datasets:
    Caltech101: &longer {train: {epochs: 50, warmup_epochs: 5}, options: {text_weight: 10}}
    DescribableTextures: *longer
    UCF101: *longer
    EuroSAT: {train: {epochs: 300, warmup_epochs: 7}}
    Food101: {train: {learning_rate: 0.002, batch_size: 1, epochs: 10, warmup_epochs: 1}}
transfer:
  options: {unseen_names: false}
