"""Loading and saving image classifiers in the formats of timm and transformers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from sas.backbones.classifier_preprocessing import (
    ClassifierPreprocessing,
    convert_image_processor,
    convert_torchvision_transform,
)
from sas.backbones.hub import ModelSource
from sas.errors import SasError, format_truncated_list


@dataclass(frozen=True)
class LibraryClassifier:
    """A classifier as its library loads it. `save` writes `model`, with its current weights, to a directory."""

    model: nn.Module
    label_names: list[str]
    preprocessing: ClassifierPreprocessing
    save: Callable[[Path], None]


class LogitsAdapter(nn.Module):
    """Returns a model's output tensor, which transformers models wrap in an object."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixels)
        return getattr(output, "logits", output)


def read_model_config(source: ModelSource) -> dict[str, Any]:
    """Return the content of the model's config.json."""
    if source.is_directory:
        return json.loads(Path(source.location, "config.json").read_bytes())
    return json.loads(Path(hf_hub_download(source.location, "config.json", revision=source.revision)).read_bytes())


def load_library_classifier(source: ModelSource) -> LibraryClassifier:
    """Load a classifier on the CPU, in fp32 and evaluation mode."""
    is_timm_model = "architecture" in read_model_config(source)  # transformers writes `architectures`
    return _load_timm_classifier(source) if is_timm_model else _load_transformers_classifier(source)


@torch.no_grad()
def find_linear_head(model: nn.Module, image_size: int) -> tuple[str, nn.Linear]:
    """Return the name and the module of the `nn.Linear` whose output `model` returns as its logits."""
    outputs: dict[nn.Module, list[Tensor]] = {}
    linear_layers = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    hooks = [
        layer.register_forward_hook(lambda module, _, output: outputs.setdefault(module, []).append(output))
        for layer in linear_layers.values()
    ]
    logits = LogitsAdapter(model)(generate_example_pixels(image_size))
    for hook in hooks:
        hook.remove()
    for name, layer in linear_layers.items():
        layer_outputs = outputs.get(layer, [])
        if isinstance(logits, Tensor) and len(layer_outputs) == 1 and torch.equal(layer_outputs[0], logits):
            return name, layer
    raise SasError(
        f"The classifier {type(model).__name__} must return the output of one nn.Linear layer, with shape "
        "(image_count, class_count). Remove a final softmax, or merge several heads into one."
    )


def generate_example_pixels(image_size: int) -> Tensor:
    """Return a fixed random batch of shape (2, 3, image_size, image_size)."""
    return torch.randn(2, 3, image_size, image_size, generator=torch.Generator().manual_seed(0))


def _load_timm_classifier(source: ModelSource) -> LibraryClassifier:
    import timm
    from timm.data import ImageNetInfo, create_transform, infer_imagenet_subset, resolve_model_data_config
    from timm.models import save_for_hf

    model = timm.create_model(
        f"{'local-dir' if source.is_directory else 'hf-hub'}:{source.pinned_name}", pretrained=True
    )
    label_names = model.pretrained_cfg.get("label_names")
    if isinstance(label_names, dict):
        label_names = [label_names.get(str(label), label) for label in range(model.num_classes)]
    if not label_names and (imagenet_subset := infer_imagenet_subset(model)):
        label_names = ImageNetInfo(imagenet_subset).label_names()
    if not label_names:
        raise SasError(
            f"The classifier {source.location} has no label names. "
            f'Add "label_names": [...] to its config.json, with one name for each of its {model.num_classes} outputs.'
        )
    preprocessing = convert_torchvision_transform(create_transform(**resolve_model_data_config(model)))

    def save_model(directory: Path) -> None:
        save_for_hf(model, directory, {"label_names": label_names}, safe_serialization=True)

    return LibraryClassifier(model.eval(), list(map(str, label_names)), preprocessing, save_model)


def _load_transformers_classifier(source: ModelSource) -> LibraryClassifier:
    from transformers import AutoImageProcessor, AutoModelForImageClassification

    model, loading_info = AutoModelForImageClassification.from_pretrained(
        source.location, dtype=torch.float32, output_loading_info=True, **source.arguments
    )
    if missing_names := sorted(name for name in loading_info["missing_keys"] if "num_batches_tracked" not in name):
        raise SasError(
            f"{source.location} is not a trained image classifier: it has no weights for "
            f"{format_truncated_list(missing_names)}. Set classifier= to a fine-tuned model."
        )
    processor = AutoImageProcessor.from_pretrained(source.location, **source.arguments)

    def save_model(directory: Path) -> None:
        model.save_pretrained(directory)
        processor.save_pretrained(directory)

    label_names = [str(model.config.id2label[label]) for label in range(model.config.num_labels)]
    return LibraryClassifier(model.eval(), label_names, convert_image_processor(processor), save_model)
