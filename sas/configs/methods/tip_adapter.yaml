# `published` is the recipe of github.com/gaopengcuhk/Tip-Adapter. Unlike there, the search never sees test images.
short: {}
published:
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
    EuroSAT: {options: {strength: 2, most_sharpness: 12, most_strength: 10}}
    UCF101: {options: {strength: 3, most_sharpness: 7, most_strength: 3}}
transfer:
  options: *imagenet
