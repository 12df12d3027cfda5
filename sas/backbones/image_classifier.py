"""A user's trained image classifier, split into a frozen feature extractor and its linear head."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import asdict, dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save
from torch import Tensor, nn
from torch.export.passes import move_to_device_pass

from sas.backbones.backbone import Backbone, hash_tensor
from sas.backbones.classifier_libraries import (
    LogitsAdapter,
    find_linear_head,
    generate_example_pixels,
    load_library_classifier,
    read_model_config,
)
from sas.backbones.classifier_preprocessing import ClassifierPreprocessing, convert_torchvision_transform
from sas.backbones.hardware import Hardware, select_hardware
from sas.backbones.hub import ModelSource, resolve_model_source, wrap_loading_errors
from sas.backbones.image_tower import OpaqueImageTower
from sas.backbones.text_tower import TextTower
from sas.code_version import hash_code
from sas.data.classes import LabelSpace, normalize_class_name
from sas.errors import SasError, format_truncated_list, get_error_summary
from sas.utils.files import FORMAT_VERSION, check_format_version, hash_json, write_atomically, write_json

# The files of a classifier that was passed as an `nn.Module`.
PROGRAM_FILE_NAME = "features.pt2"
HEAD_FILE_NAME = "head.safetensors"
MAX_LISTED_LABEL_COUNT = 20


@dataclass(eq=False, kw_only=True)
class ImageClassifier(Backbone):
    """A backbone without a text tower, whose image features are the input of a classifier's last linear layer.

    Attributes:
        label_names: The name of each of the classifier's outputs.
        head_weight: Shape (label_count, dimension).
        head_bias: Shape (label_count,).
    """

    label_names: list[str]
    head_weight: Tensor
    head_bias: Tensor

    @cached_property
    def code_hash(self) -> str:
        return hash_code(__name__)

    @property
    def identity(self) -> list[object]:
        return [self.revision, asdict(self.preprocessing)]

    def match_labels(self, classes: LabelSpace) -> list[int]:
        """Return the classifier's output index for each class. Raise unless labels and classes match one to one.

        A label matches a class's id or name. Case and underscores are ignored if there is no exact match of the ids.
        """
        for normalize_name in (str, lambda name: normalize_class_name(name).lower()):
            index_by_name = {normalize_name(name): index for index, name in enumerate(self.label_names)}
            for keys in ([class_info.id for class_info in classes], classes.names):
                indices = [index_by_name.get(normalize_name(key), -1) for key in keys]
                if sorted(indices) == list(range(len(self.label_names))):
                    return indices
        label_names = format_truncated_list(sorted(self.label_names), MAX_LISTED_LABEL_COUNT)
        class_names = format_truncated_list(sorted(classes.names), MAX_LISTED_LABEL_COUNT)
        raise SasError(
            f"The classifier's labels do not match the dataset's classes.\n"
            f"  Classifier ({len(self.label_names)}): {label_names}\n  Dataset ({len(classes)}): {class_names}\n"
            "Rename the dataset's classes, or edit `label_names` (timm) or `id2label` (transformers) in the "
            "classifier's config.json. The order does not matter."
        )


def load_classifier(name: str, device: torch.device | None = None) -> ImageClassifier:
    """Load a classifier in fp32.

    Args:
        name: A timm or transformers hub name with an optional `@REVISION`, a directory in either library's format, or
            a directory that `ModuleClassifier.save` wrote.
        device: The default is the fastest available.
    """
    hardware = select_hardware("fp32", device)
    source = resolve_model_source(name, "classifier")
    with wrap_loading_errors(name, "classifier"):
        if is_module_classifier(source):
            return _load_module_classifier(source, hardware)
        classifier = load_library_classifier(source)
    extractor, head = _split_linear_head(classifier.model, classifier.preprocessing.size, classifier.label_names)
    extractor.to(hardware.device)
    return _build_classifier(source, extractor, head, classifier.label_names, classifier.preprocessing, hardware)


def is_module_classifier(source: ModelSource) -> bool:
    """Return whether `ModuleClassifier` wrote `source`. A hub repository never counts: loading can unpickle."""
    return source.is_directory and Path(source.location, PROGRAM_FILE_NAME).is_file()


class ModuleClassifier:
    """A snapshot of an `nn.Module`, which can be saved so that `load_classifier` does not need the module's code.

    Attributes:
        content_hash: Identifies the computation graph, the weights, the preprocessing and the label names.
    """

    def __init__(self, model: nn.Module, transform: Any, label_names: Sequence[str]) -> None:
        """Trace a copy of `model`, whose input `transform` computes from a PIL image."""
        preprocessing = convert_torchvision_transform(transform)
        model_copy = deepcopy(model).cpu().float().eval()
        extractor, self._head = _split_linear_head(model_copy, preprocessing.size, label_names)
        try:
            self._program = torch.export.export(
                extractor,
                (generate_example_pixels(preprocessing.size),),
                dynamic_shapes=({0: torch.export.Dim.DYNAMIC},),
            )
        except Exception as error:  # tracing executes the user's code, which can raise anything
            raise SasError(
                f"torch.export cannot trace the classifier ({get_error_summary(error)}). "
                "Remove control flow that depends on tensor values or on the batch size."
            ) from error
        self._config = {
            "format": FORMAT_VERSION,
            "label_names": list(map(str, label_names)),
            "preprocessing": asdict(preprocessing),
        }
        tensors = {**self._program.state_dict, **self._program.constants, **self._head}
        tensor_hashes = {name: hash_tensor(tensor) for name, tensor in tensors.items() if isinstance(tensor, Tensor)}
        self.content_hash = hash_json(str(self._program.graph), tensor_hashes, self._config)

    def save(self, output_directory: Path) -> None:
        """Write the classifier. config.json is written last, so a directory that has it is complete."""
        buffer = BytesIO()
        torch.export.save(self._program, buffer)
        write_atomically(output_directory / PROGRAM_FILE_NAME, buffer.getvalue())
        write_atomically(output_directory / HEAD_FILE_NAME, save(self._head))
        write_json(output_directory / "config.json", self._config)


class _ProgramAdapter(nn.Module):
    """Wraps an exported module, whose mode is fixed and whose `train` raises."""

    def __init__(self, program_module: nn.Module) -> None:
        super().__init__()
        self.program_module = program_module.requires_grad_(False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.program_module(pixels)

    def train(self, mode: bool = True) -> _ProgramAdapter:
        return self


def _load_module_classifier(source: ModelSource, hardware: Hardware) -> ImageClassifier:
    directory = Path(source.location)
    config = read_model_config(source)
    check_format_version(config, directory / "config.json")
    program = move_to_device_pass(torch.export.load(directory / PROGRAM_FILE_NAME), hardware.device)
    values = {key: tuple(value) if isinstance(value, list) else value for key, value in config["preprocessing"].items()}
    head = load_file(directory / HEAD_FILE_NAME)
    preprocessing = ClassifierPreprocessing(**cast(dict[str, Any], values))
    return _build_classifier(
        source, _ProgramAdapter(program.module()), head, config["label_names"], preprocessing, hardware
    )


def _split_linear_head(
    model: nn.Module, image_size: int, label_names: Sequence[str]
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Remove the head from `model` in place. Return the frozen feature extractor and the head's weight and bias."""
    head_name, head = find_linear_head(model.requires_grad_(False), image_size)
    if head.out_features != len(label_names):
        raise SasError(
            f"The classifier has {head.out_features} outputs but {len(label_names)} label names. "
            "Expected one output per class, also with two classes."
        )
    model.set_submodule(head_name, nn.Identity())
    bias = torch.zeros(head.out_features) if head.bias is None else head.bias.detach()
    return LogitsAdapter(model).eval(), {"weight": head.weight.detach().contiguous(), "bias": bias}


def _build_classifier(
    source: ModelSource,
    extractor: nn.Module,
    head: dict[str, Tensor],
    label_names: list[str],
    preprocessing: ClassifierPreprocessing,
    hardware: Hardware,
) -> ImageClassifier:
    return ImageClassifier(
        name=source.pinned_name,
        revision=source.revision,
        text=cast(TextTower, None),
        image=OpaqueImageTower(extractor).eval(),
        preprocessing=preprocessing,
        logit_scale=1.0,
        dimension=head["weight"].shape[1],
        hardware=hardware,
        label_names=label_names,
        head_weight=head["weight"],
        head_bias=head["bias"],
    )
