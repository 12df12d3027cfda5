"""Batched inference with trained methods and an optional refit."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from sas.backbones.backbone import ImageBatch, precompute_embeddings
from sas.data.classes import LabelSpace
from sas.data.images import View
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.methods.method import Method
from sas.shielding.refit import Refit
from sas.utils.progress import track_progress

CACHED_BATCH_SIZE = 256

Scorer = tuple[Method, LabelSpace]


@dataclass(frozen=True)
class Classifier:
    method: Method
    refit: Refit | None = None

    def __call__(self, images: ImageBatch, classes: LabelSpace) -> Tensor:
        """Return logits (images, classes)."""
        logits = self.method(images, classes).logits
        if self.refit is None:
            return logits
        return self.apply_refit(logits, self.method.backbone.frozen_features(images), classes)

    def apply_refit(self, logits: Tensor, features: Tensor, classes: LabelSpace) -> Tensor:
        """Return refitted logits from the method's `logits` (images, classes) and frozen `features`."""
        assert self.refit
        zero_shot_logits = self.compute_zero_shot_logits(features, classes)
        return self.refit(logits, features, zero_shot_logits, [class_info.trained_index for class_info in classes])

    def compute_zero_shot_logits(self, features: Tensor, classes: LabelSpace) -> Tensor:
        """Return the frozen model's logits (images, classes) for `features` (images, dimension)."""
        return self.method.score(features, self.method.frozen_texts(classes.prompts), None).logits

    @torch.no_grad()
    def predict_logits(self, views: Sequence[View], classes: LabelSpace) -> Tensor:
        """Return logits (views, classes) on the CPU."""
        scorer = self.method, classes
        outputs = score_views([scorer], views, needs_features=self.refit is not None)
        logits = outputs.logits[scorer]
        if self.refit is None:
            return logits
        assert outputs.features is not None
        return self.apply_refit(logits.to(outputs.features.device), outputs.features, classes).cpu()


@dataclass(frozen=True)
class ViewScores:
    logits: dict[Scorer, Tensor]  # (views, classes) on the CPU, before any refit
    features: Tensor | None  # frozen features (views, dimension) on the device, unless nothing needed them


@torch.no_grad()
def score_views(
    scorers: Iterable[Scorer],
    views: Sequence[View],
    needs_features: bool = True,
    description: str = "Classifying",
    distributed: DistributedContext = SINGLE_PROCESS,
) -> ViewScores:
    """Score `views` with several methods, decoding each image at most once per backbone.

    Args:
        scorers: Pairs of a method and its label space. Duplicates are computed once.
        views: The images.
        needs_features: Whether the caller reads the frozen features of the first scorer's backbone.
        description: The label of the progress bar.
        distributed: The processes that each score one shard. All of them receive the whole result.
    """
    unique_scorers = [(method.eval(), classes) for method, classes in dict.fromkeys(scorers)]
    backbone = unique_scorers[0][0].backbone
    backbone_scorers = [(method, classes) for method, classes in unique_scorers if method.backbone is backbone]
    pixel_scorers = [(method, classes) for method, classes in backbone_scorers if method.needs_pixels]
    feature_scorers = [(method, classes) for method, classes in backbone_scorers if not method.needs_pixels]
    needs_features = needs_features or bool(feature_scorers)
    logits: dict[Scorer, Tensor] = {}
    features = None
    if pixel_scorers:
        logits, features = _score_pixels(pixel_scorers, views, needs_features, description, distributed)
    if needs_features and features is None:
        features = precompute_embeddings(backbone, views, distributed, description)
    for scorer in feature_scorers:
        assert features is not None
        logits[scorer] = _score_features(scorer, features, description, distributed)
    # A user's classifier has its own preprocessing and features.
    if other_scorers := [(method, classes) for method, classes in unique_scorers if method.backbone is not backbone]:
        logits |= score_views(other_scorers, views, False, description, distributed).logits
    return ViewScores(logits, features)


def _score_pixels(
    scorers: Sequence[Scorer],
    views: Sequence[View],
    needs_features: bool,
    description: str,
    distributed: DistributedContext,
) -> tuple[dict[Scorer, Tensor], Tensor | None]:
    """Pass each decoded batch to every scorer and, if `needs_features`, to the frozen image tower."""
    backbone = scorers[0][0].backbone
    shard_views = distributed.get_shard(views)
    view_batches = batched(shard_views, backbone.batch_size, strict=False)
    logit_batches = {(method, classes): [torch.empty(0, len(classes))] for method, classes in scorers}
    feature_batches = [torch.empty(0, backbone.dimension)]
    with track_progress(description, len(shard_views)) as advance:
        for batch_views, pixels in zip(view_batches, backbone.iterate_pixel_values(shard_views), strict=True):
            images = ImageBatch(pixels)
            if needs_features:
                feature_batches.append(backbone.embed_decoded_images(batch_views, pixels))
                images = ImageBatch(pixels, feature_batches[-1].to(backbone.device))
            for method, classes in scorers:
                logit_batches[method, classes].append(method(images, classes).logits.cpu())
            advance(len(batch_views))
    logits = {scorer: _gather_batches(batches, distributed) for scorer, batches in logit_batches.items()}
    if not needs_features:
        return logits, None
    features = _gather_batches(feature_batches, distributed)
    if distributed.world_size > 1:  # nodes need not share a cache
        backbone.cache.write({view.fingerprint: row for view, row in zip(views, features.numpy(), strict=True)})
    return logits, features.to(backbone.device)


def _score_features(scorer: Scorer, features: Tensor, description: str, distributed: DistributedContext) -> Tensor:
    method, classes = scorer
    shard_indices = distributed.get_shard(range(len(features)))
    logit_batches = [torch.empty(0, len(classes))]
    with track_progress(description, len(shard_indices)) as advance:
        for indices in batched(shard_indices, CACHED_BATCH_SIZE, strict=False):
            logit_batches.append(method(ImageBatch(features=features[list(indices)]), classes).logits.cpu())
            advance(len(indices))
    return _gather_batches(logit_batches, distributed)


def _gather_batches(batches: list[Tensor], distributed: DistributedContext) -> Tensor:
    """Concatenate the CPU `batches` of all processes in rank order."""
    return torch.cat([batch for shard in distributed.all_gather(batches) for batch in shard])
