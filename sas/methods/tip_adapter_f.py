"""Tip-Adapter-F (Zhang et al., ECCV 2022): Tip-Adapter with trained keys."""

from collections.abc import Sequence

from torch import nn

from sas.backbones.backbone import Backbone
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.methods.tip_adapter import TipAdapter


class TipAdapterF(TipAdapter):
    def __init__(self, backbone: Backbone, classes: LabelSpace, options: TipAdapter.Options) -> None:
        super().__init__(backbone, classes, options)
        self.keys = nn.Parameter(self.keys)

    def finish(self, validation: Sequence[Sample], classes: LabelSpace) -> None:
        """Tune on validation images only. Leave-one-out is invalid, because every key was trained on every shot."""
        if validation:
            self.search_hyperparameters(validation, classes)
