"""The training objective: `L = L_base + lambda * L_pse`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from torch import Tensor, nn

from sas.backbones.backbone import ImageBatch
from sas.backbones.compilation import compile_function
from sas.data.classes import LabelSpace, build_pseudo_category
from sas.data.images import View
from sas.methods.method import Method, Scores
from sas.shielding.local_loss import LocalBatch, LocalLossSampler, local_contrastive_loss

ACCURACY_KEY = "<accuracy>"  # distinct from the names of a method's losses


@dataclass(frozen=True)
class LocalLossInputs:
    """The weight (lambda) of the local loss, the attributes of each selected label, and their pseudo images."""

    weight: float
    attributes: Mapping[int, Sequence[str]]
    images: Mapping[str, Sequence[View]]

    @cached_property
    def sampler(self) -> LocalLossSampler:
        return LocalLossSampler(self.attributes, {attribute: len(views) for attribute, views in self.images.items()})


@dataclass(frozen=True)
class TrainingBatch:
    """One process's shard of a global batch."""

    images: ImageBatch
    labels: Tensor
    batch_fraction: float  # the shard's size divided by `global_batch_size`
    global_batch_size: int
    local_batch: LocalBatch | None  # None if no image of the shard belongs to a selected class
    pseudo_images: ImageBatch | None


class Objective(nn.Module):
    """Computes every term in one `forward`, because gradient synchronization attaches to that call alone."""

    def __init__(self, method: Method, classes: LabelSpace, weight: float, report_accuracy: bool = False) -> None:
        super().__init__()
        self.method = method
        self.classes = classes
        self.weight = weight
        self.report_accuracy = report_accuracy
        self._compiled_function: Callable[[TrainingBatch], dict[str, Tensor]] | None = None
        self._warm_batch_kinds: set[bool] = set()

    def enable_compilation(self) -> None:
        """Compile the later calls, whose local batches must have static shapes."""
        self._compiled_function = compile_function(self._compute_terms, self.method.backbone.device)

    def forward(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """Return scalar loss terms by name. Their sum over all processes is the loss of the global batch.

        With `report_accuracy`, the entry `ACCURACY_KEY` is no loss: its sum is the batch's accuracy in percent.
        """
        # The first batch with a local loss and the first without fill the method's caches of frozen text features.
        has_local_loss = batch.local_batch is not None
        if self._compiled_function and has_local_loss in self._warm_batch_kinds:
            return self._compiled_function(batch)
        self._warm_batch_kinds.add(has_local_loss)
        return self._compute_terms(batch)

    def _compute_terms(self, batch: TrainingBatch) -> dict[str, Tensor]:
        local_batch = batch.local_batch
        if local_batch is None or batch.pseudo_images is None:
            return self._compute_base_terms(self.method(batch.images, self.classes), batch)
        indices = local_batch.image_indices
        local_images = batch.images.select(indices).join(batch.pseudo_images)
        class_infos = [self.classes[label] for label in local_batch.labels]
        local_classes = LabelSpace((*class_infos, *map(build_pseudo_category, local_batch.attributes)))
        # The second call reuses the first call's text and image features.
        with self.method.backbone.step_text_cache.enable():
            if local_batch.is_static:  # the local call covers the base call, so each tower runs once
                local_scores = self.method(local_images, local_classes, local_batch.candidates)
                images = replace(batch.images, tuned=local_scores.image_features[: len(indices)])
                terms = self._compute_base_terms(self.method(images, self.classes), batch)
            else:
                scores = self.method(batch.images, self.classes)
                terms = self._compute_base_terms(scores, batch)
                local_images = replace(local_images, tuned=scores.image_features[indices])
                local_scores = self.method(local_images, local_classes, local_batch.candidates)
        local_loss = local_contrastive_loss(local_scores.logits, local_batch.targets, local_batch.valid)
        return terms | {"local": self.weight * local_loss / batch.global_batch_size}

    def _compute_base_terms(self, scores: Scores, batch: TrainingBatch) -> dict[str, Tensor]:
        terms = {"classification": self.method.classification_loss(scores, batch.labels), **scores.losses}
        if self.report_accuracy:
            terms[ACCURACY_KEY] = 100 * (scores.logits.argmax(dim=1) == batch.labels).float().mean()
        return {name: batch.batch_fraction * term for name, term in terms.items()}
