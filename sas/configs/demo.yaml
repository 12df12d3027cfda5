# The defaults, reduced so that `sas demo` takes under three minutes on two cores.
shots: 12
train:
  views: 1
  max_steps: 30
probe:
  images: 3
