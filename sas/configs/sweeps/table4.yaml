# Attribute weights are scaled to a maximum of 1 per class. The paper does not specify its scaling.
title: "Table 4: the threshold gamma"
config: paper
datasets: [imagenet, caltech-101, oxford_pets, stanford_cars, oxford_flowers,
  food-101, fgvc_aircraft, sun397, dtd, eurosat, ucf101]
methods: [cocoop, kgcoop, lasp, maple, promptsrc, tcp, cpl, argue, map, clip_adapter, tip_adapter_f]
settings: {protocol: base_to_new, shield.share: 1.0}
variants:
  gamma 0.0: {probe.threshold: 0.0}
  gamma 0.2: {probe.threshold: 0.2}
  gamma 0.4: {probe.threshold: 0.4}
  gamma 0.6: {probe.threshold: 0.6}
  gamma 0.8: {probe.threshold: 0.8}
  gamma 1.0: {probe.threshold: 1.0}
  gamma adaptive: {probe.threshold: adaptive}
