title: "Figure 3: domain generalization"
config: paper
datasets: [imagenet]
methods: [cocoop, kgcoop, lasp, maple, promptsrc, tcp, cpl, argue, map, clip_adapter, tip_adapter_f]
settings: {protocol: transfer, shield.share: 1.0}
targets: [imagenetv2, imagenet-sketch, imagenet-adversarial, imagenet-rendition]
published: domain_generalisation
