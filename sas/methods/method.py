"""The base class of all fine-tuning methods."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from sas.backbones.backbone import Backbone, ImageBatch
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.methods.utils import format_prompts, gather_candidate_logits
from sas.settings import Settings


@dataclass(frozen=True)
class Scores:
    """The output of `Method.forward`.

    Attributes:
        logits: Shape (image_count, class_count), or (image_count, candidate_count) if candidates were passed.
        image_features: L2-normalized features, shape (image_count, dimension).
        losses: Weighted scalar loss terms that need no labels, by name.
    """

    logits: Tensor
    image_features: Tensor
    losses: dict[str, Tensor] = field(default_factory=dict)


class Method(nn.Module):
    """Scores images against any label space. It contains no device, precision, optimizer or checkpoint code.

    The trainer optimizes its parameters and saves its `state_dict`. A parameter or buffer whose shape depends on
    `prepare` must start empty; `load_state_dict` resizes it to the saved shape.

    Attributes:
        needs_pixels: If false, batches may contain cached features instead of pixels. `__init__` may set it.
        reads_frozen_features: Set it if the method needs pixels and also calls `backbone.frozen_features`. With cached
            views, training then computes them once per view.
        frozen_block_count: The number of image blocks before the first edited one. With cached views, training
            computes their output once per view, for `trace_images(..., frozen_states=images.frozen_states)`.
        needs_attributes: If true, the `attributes` of every class are filled in.
        texts_by_image: If true, the method encodes one text per image and class, and a run logs that cost first.
        recipes: The recipes of a user-defined method, with the sections of a file in `configs/methods/`. They are
            merged over the recipes of its base classes.
        unseen_classes: The test classes. Set before `prepare` if `uses_unseen_class_names` returns true.
    """

    class Options(Settings):
        pass

    needs_pixels: bool = False
    reads_frozen_features: bool = False
    frozen_block_count: int = 0
    needs_attributes: ClassVar[bool] = False
    texts_by_image: ClassVar[bool] = False
    recipes: ClassVar[dict[str, Any]] = {}

    def __init__(self, backbone: Backbone, classes: LabelSpace, options: Any) -> None:
        """Create the parameters. Subclasses raise `SasError` here if they do not support `backbone`.

        Args:
            backbone: The frozen vision-language model.
            classes: The training classes.
            options: An instance of the subclass's `Options`.
        """
        super().__init__()
        self.backbone = backbone
        self.options = options
        self.unseen_classes = LabelSpace(())
        self._text_feature_cache: dict[str, Tensor] = {}
        self._cached_ensemble: tuple[object, Tensor] | None = None
        self.register_load_state_dict_pre_hook(_resize_empty_tensors)

    @classmethod
    def uses_unseen_class_names(cls, options: Mapping[str, Any]) -> bool:
        """Return whether training with `options` reads the names of the test classes from `unseen_classes`."""
        return bool(options.get("unseen_names"))

    def forward(self, images: ImageBatch, classes: LabelSpace, candidates: Tensor | None = None) -> Scores:
        """Score `images` against `classes`.

        Args:
            images: Pixels, frozen features or both.
            classes: Any mix of training classes, unseen classes and pseudo categories.
            candidates: Indices into `classes`, shape (image_count, candidate_count). Each image is scored against
                its candidates only. None selects all classes.
        """
        raise NotImplementedError

    def classification_loss(self, scores: Scores, labels: Tensor) -> Tensor:
        """Compute the mean supervised loss of a batch. `labels` has shape (image_count,)."""
        return cross_entropy(scores.logits, labels)

    def prepare(self, shots: Sequence[Sample], classes: LabelSpace) -> None:
        """Run once before training. Store results in parameters or buffers, because a loaded model skips this hook."""

    def end_epoch(self, epoch: int, epochs: int) -> None:
        """Run after each epoch. `epoch` is zero-based, and `epochs` is the total count."""

    def finish(self, validation: Sequence[Sample], classes: LabelSpace) -> None:
        """Run once after training. `validation` is empty if the dataset has no validation split."""

    def learning_rate_multipliers(self) -> dict[str, float]:
        """Return learning rate multipliers by parameter name prefix."""
        return {}

    def wants_losses(self, candidates: Tensor | None) -> bool:
        """Return whether the caller of `forward` reads `Scores.losses`. Evaluation and the local loss do not."""
        return self.training and candidates is None

    def frozen_texts(self, texts: Sequence[str]) -> Tensor:
        """Return the frozen text tower's unnormalized features, shape (text_count, dimension)."""
        if uncached_texts := [text for text in texts if text not in self._text_feature_cache]:
            self._text_feature_cache.update(zip(uncached_texts, self.backbone.embed_texts(uncached_texts), strict=True))
        return torch.stack([self._text_feature_cache[text] for text in texts])

    def embed_prompt_ensemble(self, classes: LabelSpace, templates: Sequence[str]) -> Tensor:
        """Return `frozen_texts` of every class in every template, shape (template_count, class_count, dimension)."""
        cache_key = classes, tuple(templates)
        if not self._cached_ensemble or self._cached_ensemble[0] != cache_key:
            prompts = [prompt for template in templates for prompt in format_prompts(classes, template)]
            self._cached_ensemble = cache_key, self.frozen_texts(prompts).unflatten(0, (len(templates), -1))
        return self._cached_ensemble[1]

    def score(self, image_features: Tensor, class_features: Tensor, candidates: Tensor | None) -> Scores:
        """Compute cosine similarities, multiplied by the backbone's logit scale.

        Args:
            image_features: Shape (image_count, dimension).
            class_features: Shape (class_count, dimension), or (image_count, class_count, dimension).
            candidates: As in `forward`.
        """
        image_features = normalize(image_features, dim=-1)
        class_features = normalize(class_features, dim=-1)
        equation = "id,cd->ic" if class_features.ndim == 2 else "id,icd->ic"
        logits = self.backbone.logit_scale * torch.einsum(equation, image_features, class_features)
        return Scores(gather_candidate_logits(logits, candidates), image_features)


def _resize_empty_tensors(method: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
    """Give each empty parameter or buffer of `method` the shape that it has in `state_dict`."""
    for name, tensor in method.state_dict(prefix=prefix, keep_vars=True).items():
        if name in state_dict and not tensor.numel():
            tensor.data = tensor.new_empty(state_dict[name].shape)
