"""The local contrastive loss, equation 3 of the paper."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sas.utils.tensors import to_device

IGNORED_TARGET = -100


def local_contrastive_loss(logits: Tensor, targets: Tensor, valid: Tensor | None = None) -> Tensor:
    """Compute the cross-entropy of each image within its local set, summed over images.

    A local set is one class and that class's pseudo categories, never another real class.

    Args:
        logits: (images, set size): each image against its local set, the real class first.
        targets: (images,): 0 for a real image, and j for an image of the set's j-th pseudo category. A row with
            `IGNORED_TARGET` adds no loss.
        valid: (images, set size): false where a smaller set is padded.
    """
    if valid is not None:
        logits = logits.masked_fill(~valid, -math.inf)
    return cross_entropy(logits.float(), targets, ignore_index=IGNORED_TARGET, reduction="sum")


@dataclass(frozen=True)
class PseudoImageIndex:
    """The pseudo image that one real image is paired with."""

    attribute: str
    image: int  # an index into that attribute's images


@dataclass(frozen=True, kw_only=True)
class LocalBatch:
    """The layout of the local loss's logits for one batch.

    Rows are the real images at `image_indices` of the batch, then one pseudo image for each, in the same order.
    Columns index `labels` followed by `attributes`: the classes and pseudo categories of the batch's local sets.
    """

    image_indices: Tensor  # (rows / 2,)
    draws: list[PseudoImageIndex]
    labels: list[int]
    attributes: list[str]
    candidates: Tensor  # (rows, set size)
    valid: Tensor  # (rows, set size)
    targets: Tensor  # (rows,)
    is_static: bool  # whether it covers all images and classes


@dataclass(frozen=True)
class LocalLossSampler:
    """Pairs real images with pseudo images, and builds their local sets."""

    attributes: Mapping[int, Sequence[str]]  # the pseudo categories of each selected class, by label
    image_counts: Mapping[str, int]

    def sample_pseudo_images(self, labels: Sequence[int], rng: random.Random) -> list[PseudoImageIndex | None]:
        """Sample one pseudo image for each label of a selected class, and None for the other labels."""
        draws: list[PseudoImageIndex | None] = []
        for label in labels:
            attribute = rng.choice(self.attributes[label]) if label in self.attributes else None
            draws.append(
                PseudoImageIndex(attribute, rng.randrange(self.image_counts[attribute])) if attribute else None
            )
        return draws

    def build_batch(
        self,
        labels: Sequence[int],
        draws: Sequence[PseudoImageIndex | None],
        device: torch.device,
        static_class_count: int | None = None,
    ) -> LocalBatch | None:
        """Build the local sets of `labels` and their `draws`, or return None if no class is selected.

        With `static_class_count`, batches of one size differ only in their tensors' values. The columns cover all
        classes and attributes, and an image without a draw has two ignored rows with the first draw's local set.
        """
        drawn_pairs = {index: (labels[index], draw) for index, draw in enumerate(draws) if draw}
        if not drawn_pairs:
            return None
        pairs = drawn_pairs
        unique_labels = sorted({label for label, _ in pairs.values()})
        if static_class_count:
            pairs = dict.fromkeys(range(len(labels)), next(iter(drawn_pairs.values()))) | drawn_pairs
            unique_labels = list(range(static_class_count))
        attribute_lists = [self.attributes.get(label, ()) for label in unique_labels]
        attributes = list(dict.fromkeys(chain.from_iterable(attribute_lists)))
        column_indices = {key: index for index, key in enumerate([*unique_labels, *attributes])}
        local_sets = [
            [column_indices[label], *(column_indices[attribute] for attribute in self.attributes[label])]
            for label, _ in pairs.values()
        ]
        max_set_size = 1 + max(map(len, attribute_lists))
        targets = [0] * len(pairs) + [
            1 + self.attributes[label].index(draw.attribute) for label, draw in pairs.values()
        ]
        is_drawn = [index in drawn_pairs for index in pairs] * 2
        return LocalBatch(
            image_indices=to_device(list(pairs), device),
            draws=[draw for _, draw in pairs.values()],
            labels=unique_labels,
            attributes=attributes,
            candidates=to_device(
                [columns + columns[:1] * (max_set_size - len(columns)) for columns in local_sets] * 2, device
            ),
            valid=to_device(
                [[index < len(columns) for index in range(max_set_size)] for columns in local_sets] * 2, device
            ),
            targets=to_device(
                [target if drawn else IGNORED_TARGET for target, drawn in zip(targets, is_drawn, strict=True)], device
            ),
            is_static=bool(static_class_count),
        )


def select_classes(ratios: Mapping[int, float], class_count: int, fraction: float) -> list[int]:
    """Return the labels with the highest spurious correlation ratio: `fraction` of all classes, and at least one.

    `ratios` holds only the classes that have pseudo categories. Ties go to the lower label.
    """
    selected_count = max(1, round(fraction * class_count))
    return sorted(sorted(ratios, key=lambda label: (-ratios[label], label))[:selected_count])
