"""Samples as PyTorch datasets, for custom training loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch.utils.data import Dataset

from sas.data.classes import LabelSpace
from sas.data.dataset import Sample

ImageTransform = Callable[[Image.Image], Any]


class ImageDataset(Dataset[tuple[Any, int]]):
    """Yields (image, label) pairs. Labels index `class_ids`, `class_names` and `prompts`.

    Attributes:
        samples: Each sample's `path`, `label` and `group`.
        transform: Applied to each RGB image, unless it is None. It may be reassigned.
    """

    def __init__(self, samples: Sequence[Sample], classes: LabelSpace, transform: ImageTransform | None) -> None:
        self.samples = samples
        self.transform = transform
        self.class_ids = [class_info.id for class_info in classes]
        self.class_names = classes.names
        self.prompts = classes.prompts

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        sample = self.samples[index]
        image = sample.view.load()
        return image if self.transform is None else self.transform(image), sample.label


@dataclass(frozen=True)
class TaskSplits:
    """The shots, the validation shots, and the evaluation splits by name: "test", or "base" and "new", or targets."""

    train: ImageDataset
    validation: ImageDataset
    evaluation: dict[str, ImageDataset]
