"""The configuration of an audit. This module imports no model library, so an invalid key fails immediately."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from sas.config import DataConfig, ModelVariant
from sas.data.images import Box
from sas.settings import Settings

FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]


class PseudoLabelConfig(Settings):
    """SSA's attribute pseudo-labeling. The field names match those of ShortKit-ML."""

    K: int = Field(3, ge=2)  # the number of folds
    T: PositiveInt = 2000  # training steps per fold
    batch_size: PositiveInt = 128  # labeled samples per batch, and as many pseudo-labeled samples
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 1e-4
    momentum: FractionBelowOne = 0.9
    hidden_dim: PositiveInt | None = None
    dropout: FractionBelowOne = 0.0
    tau_gmin: float = Field(0.95, gt=0, le=1)  # the confidence threshold of the smallest group
    threshold_update_every: PositiveInt = 200
    threshold_update_max_items: PositiveInt | None = 20_000
    dl_val_fraction: float = Field(0.5, gt=0, lt=1)
    seed: NonNegativeInt = 0


def _split_commas(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class PixelDetectorConfig(Settings):
    """Limits on the forward passes of images, which dominate an audit's run time."""

    classes: NonNegativeInt = 2  # the number of largest classes to test; 0 skips every test on pixels
    photos: int = Field(16, ge=6)  # images per class, for region masks and frequency removal
    heatmaps: NonNegativeInt = 8  # images per class, for SpRAy
    failures: NonNegativeInt = 8  # misclassified samples in the report
    swaps: NonNegativeInt = 128  # foregrounds per split for the verdict without groups; 0 skips it
    grid: int = Field(7, ge=4, le=16)  # cells per side of a heatmap
    box: Box | None = None  # an additional region to test

    @model_validator(mode="after")
    def _check_box(self) -> Self:
        if self.box and not all(0 <= self.box[start] < self.box[start + 2] <= 1 for start in (0, 1)):
            raise ValueError("box is [left, top, right, bottom], as fractions of the width and height from 0 to 1")
        return self


class AuditConfig(Settings):
    seed: NonNegativeInt = 0
    threshold: float = Field(0.10, gt=0, lt=1)  # the minimum reliance that counts as a shortcut
    mitigations: Annotated[list[str] | None, BeforeValidator(_split_commas)] = None  # null: all
    steps: PositiveInt | None = None  # training steps per head; null: 5 per class, and at least 500
    ssa: PseudoLabelConfig = PseudoLabelConfig()
    pixels: PixelDetectorConfig = PixelDetectorConfig()
    model: ModelVariant = ModelVariant.BASELINE  # the audited model of a run
    backbone: str | None = None  # null: the run's, or the default of `sas run`
    classifier: str | None = None  # a trained classifier to audit on a dataset, or the new location of a run's
    object_model: str | None = None  # the foreground segmenter; null: the run's `pseudo.object_model`, or its default
    attributes: Path | None = None
    data: DataConfig = DataConfig()
    masks: Path | None = None  # a directory of foreground masks, at each image's relative path with the suffix .png
