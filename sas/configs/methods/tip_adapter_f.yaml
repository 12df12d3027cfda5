# `published` is the recipe of github.com/gaopengcuhk/Tip-Adapter. Unlike there, the last epoch is kept, not the one
# with the best test accuracy, and the search never sees test images.
short:
  train: {optimiser: adam, learning_rate: 0.001, batch_size: 64, max_steps: 300}
published:
  train:
    optimiser: adamw
    epsilon: 0.0001
    learning_rate: 0.001
    weight_decay: 0.01
    batch_size: 256
    drop_last: false
    epochs: 20
    decay_every: step
    crop_area: [0.5, 1.0]
  options: {crops: 10}
  datasets:
    ImageNet:
      options: &imagenet
        strength: 1.17
        most_sharpness: 7
        most_strength: 3
        templates:
          - "itap of a {}."
          - "a bad photo of the {}."
          - "a origami {}."
          - "a photo of the large {}."
          - "a {} in a video game."
          - "art of the {}."
          - "a photo of the small {}."
    Caltech101: {options: {strength: 3, most_sharpness: 12, most_strength: 5}}
    OxfordPets: {options: {strength: 1.17, most_sharpness: 7, most_strength: 3}}
    StanfordCars: {options: {strength: 3, most_sharpness: 20, most_strength: 10}}
    OxfordFlowers: {options: {strength: 10, most_sharpness: 50, most_strength: 50}}
    Food101: {options: {strength: 1.17, most_sharpness: 10, most_strength: 10}}
    FGVCAircraft: {options: {strength: 5, most_sharpness: 30, most_strength: 30}}
    SUN397: {options: {strength: 1.17, most_sharpness: 12, most_strength: 10}}
    DescribableTextures: {options: {strength: 2, most_sharpness: 13, most_strength: 13}}
    EuroSAT: {train: {epochs: 100}, options: {strength: 2, most_sharpness: 12, most_strength: 10}}
    UCF101: {options: {strength: 3, most_sharpness: 7, most_strength: 3}}
transfer:
  options: *imagenet
