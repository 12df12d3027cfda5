# The neutral refit and the local loss, separately and combined, on the same shots.
title: Shields on Waterbirds
datasets: [waterbird_complete95_forest2water2]
methods: [coop, clip_adapter]
seeds: [1, 2, 3, 4, 5]
variants:
  refit: {}
  loss: {shield.weight: 1, shield.refit: false}
  both: {shield.weight: 1}
