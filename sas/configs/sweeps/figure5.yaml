# The saliency maps of the baseline and the shielded model are in each run's report.html.
title: "Figure 5: saliency"
config: paper
datasets: [imagenet]
methods: [promptsrc]
settings: {shield.share: 1.0, evaluation.saliency_classes: 40}
seeds: [1]
