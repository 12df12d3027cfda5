"""A run's model as an `nn.Module`."""

from collections.abc import Iterable, Sequence
from itertools import batched
from os import PathLike
from pathlib import Path
from typing import TypedDict

import torch
from PIL import Image
from torch import Tensor, nn

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import ClassInfo, LabelSpace, normalize_class_name
from sas.data.images import View, apply_orientation, convert_to_rgb
from sas.errors import SasError
from sas.evaluation.classifier import Classifier

ImageInput = str | PathLike[str] | Image.Image


class Prediction(TypedDict):
    """The most likely class of one image."""

    image: str  # the path, or "image 3" for the PIL image at index 3
    id: str
    name: str
    probability: float
    probabilities: dict[str, float]  # of every class, by id


class SavedModel(nn.Module):
    """One model of a run, with the classes that it was trained on.

    The frozen backbone is shared, so it is not a submodule: `state_dict` omits it, and `to` does not move it.
    """

    def __init__(self, classifier: Classifier, classes: LabelSpace) -> None:
        super().__init__()
        self.classifier = classifier
        self.method = classifier.method
        self.classes = classes
        self.eval()

    @property
    def backbone(self) -> Backbone:
        return self.method.backbone

    @property
    def class_names(self) -> list[str]:
        """The name of each column of the logits."""
        return self.classes.names

    def preprocess(self, image: Image.Image) -> Tensor:
        """Convert `image` to the model's input on the CPU, shape (3, size, size)."""
        preprocessing = self.backbone.preprocessing
        resized_image = preprocessing.resize(convert_to_rgb(apply_orientation(image), "argument"))
        return preprocessing.normalize_images([resized_image], torch.device("cpu"))[0]

    def forward(self, pixels: Tensor, classes: LabelSpace | None = None) -> Tensor:
        """Compute logits (image_count, class_count) from preprocessed `pixels` (image_count, 3, size, size)."""
        pixels = pixels.to(self.backbone.device)
        features = None if self.method.needs_pixels else self.backbone.encode_images(pixels)
        return self.classifier(ImageBatch(pixels, features), classes or self.classes)

    def resolve_class_names(self, class_names: Sequence[str]) -> LabelSpace:
        """Map each name or id to its trained class, or else to a new unseen class."""
        trained_classes = {key.lower(): info for info in self.classes for key in (info.id, info.name)}
        names = [class_names] if isinstance(class_names, str) else list(class_names)
        classes_by_id = {}
        for name in filter(None, map(str.strip, names)):
            unseen_class = ClassInfo(name, normalize_class_name(name), self.classes[0].template)
            class_info = trained_classes.get(name.lower()) or trained_classes.get(
                unseen_class.name.lower(), unseen_class
            )
            classes_by_id[class_info.id] = class_info
        if len(classes_by_id) < 2:
            raise SasError(f"Expected at least two different classes, as in --classes cat,dog; got {names}.")
        return LabelSpace(tuple(classes_by_id.values()))

    def predict(self, images: ImageInput | Iterable[ImageInput], class_names: Sequence[str] = ()) -> list[Prediction]:
        """Classify images among `class_names`, or by default among the trained classes.

        Args:
            images: A path, a PIL image, or a list with any mix of both.
            class_names: Names or ids of trained or unseen classes.

        Returns:
            One prediction per image, also for a single image.
        """
        classes = self.resolve_class_names(class_names) if class_names else self.classes
        inputs = [images] if isinstance(images, str) or not isinstance(images, Iterable) else list(images)
        for image in inputs:
            if not isinstance(image, str | PathLike | Image.Image):
                raise SasError(
                    f"images must contain paths or PIL images; got {type(image).__name__}. "
                    "For preprocessed tensors, call the model itself."
                )
        probabilities = self._compute_logits(inputs, classes).softmax(dim=1)
        labels = probabilities.argmax(dim=1).tolist()
        return [
            Prediction(
                image=f"image {index}" if isinstance(image, Image.Image) else str(Path(image)),
                id=classes[label].id,
                name=classes[label].name,
                probability=values[label],
                probabilities={info.id: value for info, value in zip(classes, values, strict=True)},
            )
            for index, (image, label, values) in enumerate(zip(inputs, labels, probabilities.tolist(), strict=True))
        ]

    @torch.no_grad()
    def _compute_logits(self, images: Sequence[ImageInput], classes: LabelSpace) -> Tensor:
        """Return logits (image_count, class_count) on the CPU. Only files use the embedding cache."""
        paths = {index: Path(image) for index, image in enumerate(images) if not isinstance(image, Image.Image)}
        pil_images = {index: image for index, image in enumerate(images) if isinstance(image, Image.Image)}
        self.eval()
        self.backbone.check_images(list(paths.values()))
        logits = torch.empty(len(images), len(classes))
        logits[list(paths)] = self.classifier.predict_logits([View(path) for path in paths.values()], classes)
        for indices in batched(pil_images, self.backbone.batch_size, strict=False):
            pixels = torch.stack([self.preprocess(pil_images[index]) for index in indices])
            logits[list(indices)] = self(pixels, classes).cpu()
        return logits
