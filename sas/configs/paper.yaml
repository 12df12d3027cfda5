# The published pipeline: CLIP ViT-B/16, a hosted MLLM, Stable Diffusion, and the local loss on the top 10% of classes.
#   sas run DATA --out DIR --config paper method=promptsrc mllm.base_url=https://api.openai.com/v1 mllm.model=NAME
# The paper used GPT-4V, which is retired. Values that its main text omits, including lambda, are our choice.
backbone: open_clip:ViT-B-16/openai
schedule: published
mllm:
  model: null
probe:
  questions: published
  threshold: adaptive
  minimum_weight: null
  steady: false
pseudo:
  source: diffusion
  gate: false
  diffusion:
    steps: 30
    guidance: 7.5
shield:
  weight: 1.0
  share: 0.1
  refit: false
  stand_down: false
