"""A custom method: a low-rank correction of the class features, which also applies to unseen classes.

Run these commands in the directory that contains `examples`:

    python -m sas.testing examples.own_method:TextAdapter
    PYTHONPATH=. sas run DATA --out runs/own method=examples.own_method:TextAdapter
"""

from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import normalize

from sas.methods.method import Method
from sas.settings import Settings


class TextAdapter(Method):
    class Options(Settings):
        rank: int = 8
        pull: float = 1.0  # weight of the L2 penalty on the correction

    def __init__(self, backbone, classes, options):
        super().__init__(backbone, classes, options)
        self.down = nn.Linear(backbone.dimension, options.rank, bias=False)
        self.up = nn.Parameter(torch.zeros(options.rank, backbone.dimension))

    def forward(self, images, classes, candidates=None):
        zero_shot = normalize(self.frozen_texts(classes.prompts))
        correction = self.down(zero_shot) @ self.up
        scores = self.score(self.backbone.frozen_features(images), zero_shot + correction, candidates)
        return replace(scores, losses={"pull": self.options.pull * correction.square().sum(1).mean()})
