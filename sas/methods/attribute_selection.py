"""ArGue's selection of representative attributes for each class."""

from collections.abc import Callable, Sequence
from string import Formatter
from typing import Annotated

import torch
from pydantic import AfterValidator
from torch import Tensor, nn
from torch.nn.functional import normalize

from sas.backbones.backbone import Backbone
from sas.data.classes import ClassInfo, LabelSpace
from sas.data.dataset import Sample, get_views, group_by_label
from sas.utils.tensors import to_device

PADDING_INDEX = -1


def _check_template(template: str) -> str:
    placeholders = {field[1:] for field in Formatter().parse(template) if field[1] is not None}
    if placeholders != {("name", "", None), ("attribute", "", None)}:
        raise ValueError(f"'{template}' must contain {{name}} and {{attribute}}, and no other braces")
    return template


AttributeTemplate = Annotated[str, AfterValidator(_check_template)]


class AttributeSelector(nn.Module):
    """Clusters a class's attribute prompts, and selects from each cluster the one most similar to the class's shots.

    An unseen class has no shots, so the feature of its class prompt is used instead. The only prompt of a class
    without attributes is its name.

    Attributes:
        chosen: Indices into each training class's prompts, shape (training_class_count, attribute_count), padded
            with `PADDING_INDEX`.
    """

    chosen: Tensor

    def __init__(self, backbone: Backbone, classes: LabelSpace, attribute_count: int, template: str) -> None:
        super().__init__()
        self.backbone = backbone
        self.training_classes = classes
        self.attribute_count = attribute_count
        self.template = template
        self._indices_by_unseen_class: dict[ClassInfo, list[int]] = {}
        initial_indices = [self._pad_indices(range(len(self._format_prompts(class_info)))) for class_info in classes]
        self.register_buffer("chosen", torch.tensor(initial_indices))

    def prepare(self, shots: Sequence[Sample]) -> None:
        """Select the attributes of each training class that has more than `attribute_count`."""
        for label, class_shots in group_by_label(shots).items():
            class_info = self.training_classes[label]
            if len(class_info.attributes) > self.attribute_count:
                centroid = normalize(self.backbone.embed_images(get_views(class_shots))).mean(0)
                self.chosen[label] = torch.tensor(self._pad_indices(self._select_indices(class_info, centroid)))

    def get_selected_prompts(self, classes: LabelSpace) -> list[list[str]]:
        """Return between 1 and `attribute_count` prompts for each class."""
        indices_by_training_class = self.chosen.tolist()
        selected_prompts = []
        for class_info in classes:
            if class_info.trained_index is None:
                prompts = self._format_prompts(class_info)
                indices = self._get_unseen_class_indices(class_info)
            else:
                prompts = self._format_prompts(self.training_classes[class_info.trained_index])
                indices = indices_by_training_class[class_info.trained_index]
            selected_prompts.append([prompts[index] for index in indices if index != PADDING_INDEX])
        return selected_prompts

    def encode_prompts(self, classes: LabelSpace, encode_texts: Callable[[list[str]], Tensor]) -> tuple[Tensor, Tensor]:
        """Encode the selected prompts of all classes in one call of `encode_texts`.

        Returns:
            L2-normalized features, shape (class_count, max_prompt_count, dimension), and uniform weights that sum to 1
            per class, shape (class_count, max_prompt_count). Both are zero at padding positions.
        """
        prompts_by_class = self.get_selected_prompts(classes)
        features = normalize(encode_texts([prompt for prompts in prompts_by_class for prompt in prompts]))
        # Pad with one gather: the backward pass of `pad_sequence` copies the whole result once per class.
        prompt_counts = to_device([[len(prompts)] for prompts in prompts_by_class], features.device)
        positions = torch.arange(max(map(len, prompts_by_class)), device=features.device)
        feature_indices = prompt_counts.cumsum(0) - prompt_counts + positions.minimum(prompt_counts - 1)
        valid_mask = positions < prompt_counts
        return features[feature_indices] * valid_mask[..., None], valid_mask / prompt_counts

    def _format_prompts(self, class_info: ClassInfo) -> list[str]:
        prompts = [self.template.format(name=class_info.name, attribute=text) for text in class_info.attributes]
        return list(dict.fromkeys(prompts)) or [f"{class_info.name}."]

    def _pad_indices(self, indices: Sequence[int]) -> list[int]:
        """Pad or truncate `indices` to `attribute_count` elements."""
        return [*indices, *[PADDING_INDEX] * self.attribute_count][: self.attribute_count]

    def _get_unseen_class_indices(self, class_info: ClassInfo) -> list[int]:
        if class_info not in self._indices_by_unseen_class:
            self._indices_by_unseen_class[class_info] = self._select_indices(class_info)
        return self._indices_by_unseen_class[class_info]

    def _select_indices(self, class_info: ClassInfo, centroid: Tensor | None = None) -> list[int]:
        """Return the index of each cluster's prompt that is most similar to `centroid`, or to the class prompt."""
        prompts = self._format_prompts(class_info)
        if len(prompts) <= self.attribute_count:
            return list(range(len(prompts)))
        from sklearn.cluster import KMeans

        features = normalize(self.backbone.embed_texts(prompts, truncate=True))
        if centroid is None:
            centroid = self.backbone.embed_texts([class_info.prompt])[0]
        cluster_labels = KMeans(self.attribute_count, n_init=10, random_state=0).fit_predict(features.cpu().numpy())
        # In ascending order of similarity, the most similar prompt of a cluster overwrites the others.
        ascending_indices = (features @ centroid).argsort(stable=True).tolist()
        return sorted({cluster_labels[index]: index for index in ascending_indices}.values())
