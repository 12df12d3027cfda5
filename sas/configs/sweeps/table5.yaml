title: "Table 5: selective optimization"
config: paper
datasets: [imagenet]
methods: [cocoop, promptsrc]
settings: {protocol: base_to_new}
method_settings:
  promptsrc: {train.epochs: 50}  # as in the paper's table; PromptSRC's recipe has 20
variants:
  all classes: {shield.share: 1.0}
  top tenth: {shield.share: 0.1}
times: true
published: selective_optimization
