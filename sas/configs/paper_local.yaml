# The published loss and threshold, without an endpoint or a diffusion model. This is not the paper's setup:
# a small local MLLM extracts the attributes, and the pseudo images are backgrounds of the training images.
backbone: open_clip:ViT-B-16/openai
schedule: published
probe:
  threshold: adaptive
  minimum_weight: null
  steady: false
shield:
  weight: 1.0
  share: 0.1
  refit: false
  stand_down: false
