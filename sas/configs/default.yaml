# The defaults of `sas run`. Pass `--config default` to run one of the paper's sweeps with the neutral refit.
shield:
  refit: true
