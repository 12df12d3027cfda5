"""The inputs of the conformance checks: a method class, a tiny backbone and generated images."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sas.backbones.backbone import Backbone, ImageBatch
from sas.config import TrainConfig
from sas.data.classes import ClassInfo, LabelSpace
from sas.data.dataset import Sample, get_views
from sas.data.images import View, encode_image
from sas.methods.method import Method, Scores
from sas.settings import Settings
from sas.training.objective import LocalLossInputs
from sas.training.trainer import train_method
from sas.utils.files import write_atomically

# The attribute counts cover the edge cases: more than any method selects, one, and none.
TRAINING_CLASSES = LabelSpace(
    (
        ClassInfo("0", "apple", attributes=("red skin", "a stem", "shine", "a core", "pips"), trained_index=0),
        ClassInfo("1", "leaf", attributes=("veins",), trained_index=1),
        ClassInfo("2", "plum", trained_index=2),
    )
)
UNSEEN_CLASSES = LabelSpace(
    (ClassInfo("3", "lemon", attributes=("peel", "juice", "zest", "wax", "a tip")), ClassInfo("4", "fig"))
)
CLASS_COLORS = (200, 40, 40), (40, 180, 60), (70, 50, 200)
SHOTS_PER_CLASS = 2
TRAIN_CONFIG = TrainConfig(batch_size=6, max_steps=4, learning_rate=0.001, views=1)


@dataclass(frozen=True)
class FixtureImages:
    """Training images of the `TRAINED` classes, and pseudo images for the local loss."""

    shots: list[Sample]
    pseudo: LocalLossInputs


def generate_fixture_images(output_directory: Path) -> FixtureImages:
    """Write noisy single-color images to `output_directory`."""
    rng = np.random.default_rng(0)

    def save_image(name: str, color: tuple[int, int, int]) -> Path:
        pixels = rng.normal(color, 40, (36, 40, 3)).clip(0, 255).astype(np.uint8)
        path = output_directory / f"{name}.png"
        write_atomically(path, encode_image(Image.fromarray(pixels), "PNG"))
        return path

    shots = [
        Sample(save_image(f"{label}-{index}", color), label)
        for index in range(SHOTS_PER_CLASS)
        for label, color in enumerate(CLASS_COLORS)
    ]
    # With one pseudo image per class, sampling is deterministic and every step minimizes the same loss.
    pseudo_images = {
        "snow": [View(save_image("snow", (230, 230, 230)))],
        "coal": [View(save_image("coal", (20, 20, 20)))],
    }
    return FixtureImages(shots, LocalLossInputs(2.0, {0: ["snow"], 2: ["coal"]}, pseudo_images))


class MethodFixture:
    """Builds, trains and evaluates instances of one method class. The trained instances are cached.

    The constructor raises `SasError` if the method does not support `backbone`.
    """

    def __init__(
        self, method_class: type[Method], options: Settings, backbone: Backbone, images: FixtureImages
    ) -> None:
        self.method_class = method_class
        self.options = options
        self.backbone = backbone
        self.images = images
        self.views = get_views(images.shots)
        self.labels = torch.tensor([shot.label for shot in images.shots])
        self.initial_backbone_state = self.capture_backbone_state()
        self.build()

    def build(self, seed: int = 0) -> Method:
        """Create an untrained instance, with the inputs that the pipeline would pass."""
        torch.manual_seed(seed)
        classes = TRAINING_CLASSES
        if not self.method_class.needs_attributes:
            classes = LabelSpace(tuple(replace(class_info, attributes=()) for class_info in classes))
        method = self.method_class(self.backbone, classes, self.options)
        if self.method_class.uses_unseen_class_names(self.options.model_dump()):
            method.unseen_classes = UNSEEN_CLASSES
        return method

    def fit(self, method: Method, use_local_loss: bool, checkpoint_path: Path | None = None) -> Method:
        """Train `method` in place with `TRAIN_CONFIG`, and return it."""
        local_loss_inputs = self.images.pseudo if use_local_loss else None
        shots = self.images.shots
        train_method(
            method, TRAINING_CLASSES, shots, TRAIN_CONFIG, 1, local_loss_inputs, checkpoint_path=checkpoint_path
        )
        return method

    @cached_property
    def baseline(self) -> Method:
        """An instance trained without the local loss."""
        return self.fit(self.build(), use_local_loss=False)

    @cached_property
    def shielded(self) -> Method:
        """An instance trained with the local loss."""
        return self.fit(self.build(), use_local_loss=True)

    def load_batch(self, method: Method, views: list[View] | None = None) -> ImageBatch:
        """Load `views`, by default the shots, as pixels only or features only, according to `method.needs_pixels`."""
        views = views or self.views
        if method.needs_pixels:
            return ImageBatch(pixels=self.backbone.load_pixel_values(views))
        return ImageBatch(features=self.backbone.embed_images(views))

    @torch.no_grad()
    def evaluate(
        self, method: Method, classes: LabelSpace, candidates: Tensor | None = None, views: list[View] | None = None
    ) -> Scores:
        """Run `method` in evaluation mode on `views`, by default the shots."""
        return method.eval()(self.load_batch(method, views), classes, candidates)

    @torch.no_grad()
    def capture_backbone_state(self) -> dict[str, Tensor]:
        """Copy the backbone's weights and outputs. The outputs reveal hooks and replaced layers."""
        backbone = self.backbone
        state = backbone.text.state_dict(prefix="text.") | backbone.image.state_dict(prefix="image.")
        state["image features"] = backbone.encode_images(backbone.load_pixel_values(self.views))
        with torch.enable_grad():  # with gradients disabled, `encode_texts` may return a cached result
            state["text features"] = backbone.encode_texts(TRAINING_CLASSES.prompts)
        return {name: tensor.clone() for name, tensor in state.items()}
