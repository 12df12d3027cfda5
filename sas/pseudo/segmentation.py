"""Foreground segmentation from the attention of DINOv2, and detection of classes that have no foreground."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from statistics import fmean, median
from typing import Any

import numpy as np
import scipy
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from sas.backbones.hardware import Hardware
from sas.backbones.hub import ModelSource, resolve_model_source, wrap_loading_errors
from sas.backbones.preprocessing import Preprocessing
from sas.errors import SasError

CONFIG_KEY = "pseudo.object_model"
SUPPORTED_MODEL_TYPES = ("dinov2", "dinov2_with_registers")
PREPROCESSING = Preprocessing(224, None, Image.Resampling.BICUBIC, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
ATTENTION_CLIP_QUANTILE = 0.95  # without clipping, a small salient part such as an eye outweighs the body
SIMILARITY_TEMPERATURE = 0.1  # of the softmax over patch similarities

# Border coverage above which images are scenes. The class threshold is higher, since a class may have only close-ups.
DATASET_COVERAGE_THRESHOLD = 0.2
CLASS_COVERAGE_THRESHOLD = 0.3


def resolve_segmenter_source(model_name: str) -> ModelSource:
    """Resolve `pseudo.object_model` to a pinned revision, without loading weights."""
    return resolve_model_source(model_name, CONFIG_KEY)


class ForegroundSegmenter:
    """Segments without class names, so that a wrong name has no effect. The weights are loaded at first use."""

    def __init__(self, model_name: str, hardware: Hardware) -> None:
        self.source = resolve_segmenter_source(model_name)
        self.hardware = hardware

    @cached_property
    def model(self) -> Any:
        from transformers import AutoConfig, AutoModel

        location = self.source.location
        options = {**self.source.arguments, "trust_remote_code": False}
        with wrap_loading_errors(location, CONFIG_KEY):
            model_type = AutoConfig.from_pretrained(location, **options).model_type
            if model_type not in SUPPORTED_MODEL_TYPES:
                raise SasError(f"{location} is a '{model_type}' model. Set {CONFIG_KEY}= to a DINOv2 model.")
            model = AutoModel.from_pretrained(
                location, attn_implementation="eager", dtype=torch.float32, use_kernels=False, **options
            )
        return model.to(self.hardware.device)

    @torch.inference_mode()
    def predict_masks(self, images: Sequence[Image.Image]) -> list[np.ndarray]:
        """Return a Boolean mask of shape (height, width) for each image, true on the foreground."""
        pixel_values = PREPROCESSING.normalize_images(
            [PREPROCESSING.resize(image) for image in images], self.hardware.device
        )
        with self.hardware.autocast():
            output = self.model(pixel_values, output_attentions=True)
        grid_size = PREPROCESSING.size // self.model.config.patch_size
        patch_slice = slice(-grid_size * grid_size, None)  # the class token and the registers precede the patches
        class_token_attention = output.attentions[-1][:, :, 0, patch_slice].float().mean(1)
        heatmaps = smooth_attention(class_token_attention, output.last_hidden_state[:, patch_slice]).cpu()
        masks = []
        for heatmap, image in zip(heatmaps, images, strict=True):
            upsampled = interpolate(heatmap.view(1, 1, grid_size, grid_size), image.size[::-1], mode="bilinear")
            masks.append(select_max_mass_component(upsampled[0, 0].numpy()))
        return masks


def smooth_attention(attention: Tensor, patch_features: Tensor) -> Tensor:
    """Clip `attention`, and average it over patches with similar features.

    Args:
        attention: Shape (image_count, patch_count).
        patch_features: Shape (image_count, patch_count, width).

    Returns:
        Shape (image_count, patch_count).
    """
    patch_features = normalize(patch_features.float(), dim=-1)
    affinities = (patch_features @ patch_features.mT / SIMILARITY_TEMPERATURE).softmax(dim=-1)
    clipped_attention = attention.minimum(attention.quantile(ATTENTION_CLIP_QUANTILE, dim=1, keepdim=True))
    return (affinities @ clipped_attention[..., None])[..., 0]


def select_max_mass_component(heatmap: np.ndarray) -> np.ndarray:
    """Return the mask of the connected component above the mean of `heatmap` with the largest sum, with holes filled.

    Captions and secondary objects form other components, so they stay in the background.
    """
    centered_heatmap = heatmap - heatmap.mean()
    component_labels, component_count = scipy.ndimage.label(centered_heatmap > 0)
    if not component_count:
        return component_labels > 0
    masses = scipy.ndimage.sum_labels(centered_heatmap, component_labels, range(1, component_count + 1))
    return scipy.ndimage.binary_fill_holes(component_labels == 1 + masses.argmax())


def compute_border_coverage(mask: np.ndarray) -> float:
    """Return the fraction of the image's border that `mask` covers. It is low for objects and high for scenes."""
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def find_scene_classes(labeled_masks: Iterable[tuple[int, np.ndarray]]) -> set[int]:
    """Return the labels whose images are scenes or textures, given (label, foreground mask) pairs."""
    coverages_by_label = defaultdict(list)
    for label, mask in labeled_masks:
        coverages_by_label[label].append(compute_border_coverage(mask))
    mean_coverages = {label: fmean(coverages) for label, coverages in coverages_by_label.items()}
    if median(mean_coverages.values()) > DATASET_COVERAGE_THRESHOLD:
        return set(mean_coverages)
    return {label for label, coverage in mean_coverages.items() if coverage > CLASS_COVERAGE_THRESHOLD}
