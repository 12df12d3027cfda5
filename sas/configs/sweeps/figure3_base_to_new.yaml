# Tip-Adapter has no training loss to extend, so this sweep uses its fine-tuned variant.
title: "Figure 3: base to new"
config: paper
datasets: [imagenet, caltech-101, oxford_pets, stanford_cars, oxford_flowers,
  food-101, fgvc_aircraft, sun397, dtd, eurosat, ucf101]
methods: [cocoop, kgcoop, lasp, maple, promptsrc, tcp, cpl, argue, map, clip_adapter, tip_adapter_f]
settings: {protocol: base_to_new, shield.share: 1.0}
published: base_to_new
