"""Export of a run's model to ONNX, for serving without sas."""

import json
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from sas.backbones.backbone import Backbone
from sas.backbones.classifier_libraries import find_linear_head, generate_example_pixels, load_library_classifier
from sas.backbones.hub import resolve_model_source, wrap_loading_errors
from sas.backbones.image_classifier import ImageClassifier, is_module_classifier
from sas.errors import SasError, check_onnx_is_installed, get_error_summary
from sas.runs.loading import load_model
from sas.runs.saved_model import SavedModel
from sas.utils.files import FORMAT_VERSION, is_nonempty_path, write_json

INPUT_NAME = "images"
OUTPUT_NAMES = ("logits", "probabilities")
TRACED_IMAGE_COUNT = 2
# (width, height). Their count differs from `TRACED_IMAGE_COUNT`, so that the check covers another batch size.
CHECK_IMAGE_SIZES = ((320, 240), (150, 401), (256, 256), (64, 48), (500, 333))
MAX_LOG_PROBABILITY_ERROR = 0.01
MIN_COMPARED_PROBABILITY = 1e-20


class ServingModel(nn.Module):
    """Maps resized uint8 images (image_count, size, size, 3) to logits and probabilities (image_count, class_count)."""

    def __init__(self, model: SavedModel) -> None:
        super().__init__()
        # A bound method hides the weights from tracing, so they become constants and unused ones are dropped.
        self.compute_logits = model.forward
        self.preprocessing = model.backbone.preprocessing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.compute_logits(self.preprocessing.normalize_images(images, images.device))
        return logits, logits.softmax(dim=1)


class _HeadAxisMode(TorchFunctionMode):
    """Adds a head axis to attention over 3D tensors, which the ONNX exporter does not support."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not scaled_dot_product_attention or not args or args[0].ndim != 3:
            return func(*args, **kwargs)

        def add_head_axis(value: Any) -> Any:
            return value.unsqueeze(-3) if isinstance(value, Tensor) else value

        return func(*map(add_head_axis, args), **{key: add_head_axis(value) for key, value in kwargs.items()})[:, 0]


def export_model(
    run_directory: str | Path,
    output_directory: str | Path,
    model: str = "shielded",
    *,
    backbone: str | Path | None = None,
    classifier: str | Path | None = None,
) -> list[Path]:
    """Write a model of a run as fp32 ONNX. Nothing is written unless onnxruntime reproduces its predictions.

    Args:
        run_directory: The `--out` of `sas run` or `sas train`.
        output_directory: A new or empty directory. It receives model.onnx and metadata.json, and for a timm or
            transformers classifier, a `classifier` directory in that library's format.
        model: "zero_shot", "baseline" or "shielded".
        backbone: The new location of the run's backbone, if it has moved.
        classifier: The new location of the run's classifier, if it has moved.

    Returns:
        The written paths.
    """
    check_onnx_is_installed("Exporting")
    output_directory = Path(output_directory)
    if is_nonempty_path(output_directory):
        raise SasError(f"{output_directory} is not empty. Give a new --out.")
    saved_model = load_model(run_directory, model, backbone, classifier=classifier, precision="fp32", device="cpu")
    output_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=output_directory) as temporary_name:
        temporary_directory = Path(temporary_name)
        metadata = _build_metadata(saved_model)
        write_json(temporary_directory / "metadata.json", metadata)
        _write_onnx(saved_model, metadata, temporary_directory / "model.onnx")
        _check_onnx(saved_model, temporary_directory / "model.onnx")
        if isinstance(saved_model.backbone, ImageClassifier):
            _write_library_classifier(saved_model, saved_model.backbone, temporary_directory / "classifier")
        return [path.replace(output_directory / path.name) for path in sorted(temporary_directory.iterdir())]


def _build_metadata(model: SavedModel) -> dict[str, Any]:
    """Describe the outputs, and the resizing that the caller must do. docs/export.md defines the keys."""
    preprocessing = model.backbone.preprocessing
    square_side = getattr(preprocessing, "square_side", None) or preprocessing.size
    return {
        "format": FORMAT_VERSION,
        "class_ids": [class_info.id for class_info in model.classes],
        "class_names": model.class_names,
        "preprocessing": {
            "keep_aspect_ratio": preprocessing.short_side is not None,
            "resize_size": preprocessing.short_side or square_side,
            "resample": Image.Resampling(preprocessing.resample).name,
            "crop_size": preprocessing.size,
            "crop_rounding": "nearest" if preprocessing.round_margin else "down",
        },
    }


def _write_onnx(model: SavedModel, metadata: dict[str, Any], path: Path) -> None:
    serving_model = ServingModel(model.requires_grad_(False)).eval()
    size = model.backbone.preprocessing.size
    example_images = torch.zeros(TRACED_IMAGE_COUNT, size, size, 3, dtype=torch.uint8)
    text_features = _compute_constant_text_features(model)
    try:
        # Replaying the text tower's outputs makes them constants, and keeps the tower out of the graph.
        with torch.no_grad(), patch.object(Backbone, "encode_texts", side_effect=cycle(text_features)), _HeadAxisMode():
            # Unlike `torch.onnx.export`, this raises if the code fixes the batch size, as `len(tensor)` does.
            traced = torch.export.export(serving_model, (example_images,), dynamic_shapes=({0: Dim.DYNAMIC},))
        program = torch.onnx.export(traced, input_names=[INPUT_NAME], output_names=OUTPUT_NAMES, verbose=False)
    except Exception as error:  # tracing executes the method's code, which can raise anything
        cause: BaseException = error
        while cause.__cause__:  # the exporter's own message names only the step that failed
            cause = cause.__cause__
        raise SasError(
            f"Cannot convert {type(model.method).__name__} on {model.backbone.name} to ONNX with a variable batch "
            f"size ({get_error_summary(cause)}). Serve the model with sas.load_model."
        ) from error
    assert program is not None
    program.model.metadata_props["sas"] = json.dumps(metadata)
    program.save(path)


def _compute_constant_text_features(model: SavedModel) -> list[Tensor]:
    """Return the text tower's outputs in one forward pass. Raise if they depend on the image."""
    if not model.method.texts_by_image:
        example_batches = generate_example_pixels(model.backbone.preprocessing.size).split(1)
        features, other_features = (_record_text_features(model, pixels) for pixels in example_batches)
        if len(features) == len(other_features) and all(map(torch.equal, features, other_features, strict=True)):
            return features
    raise SasError(
        f"{type(model.method).__name__} cannot be exported, because it runs the text tower for each image. "
        "Serve it with sas.load_model, or train a method with fixed class features, such as method=coop."
    )


@torch.no_grad()
def _record_text_features(model: SavedModel, pixels: Tensor) -> list[Tensor]:
    """Return the result of each call of `Backbone.encode_texts` in one forward pass."""
    encode_texts = Backbone.encode_texts
    recorded_features: list[Tensor] = []

    def record_features(*arguments: Any, **keywords: Any) -> Tensor:
        recorded_features.append(encode_texts(*arguments, **keywords))
        return recorded_features[-1]

    with patch.object(Backbone, "encode_texts", record_features):
        model(pixels)
    return recorded_features


def _check_onnx(model: SavedModel, path: Path) -> None:
    """Raise unless onnxruntime reproduces `model.predict` on generated images of several sizes."""
    import onnxruntime

    rng = np.random.default_rng(0)
    images = [Image.fromarray(rng.integers(0, 256, (6, 6, 3), np.uint8)).resize(size) for size in CHECK_IMAGE_SIZES]
    expected = np.array([list(prediction["probabilities"].values()) for prediction in model.predict(images)])
    preprocessing = model.backbone.preprocessing
    resized_images = preprocessing.stack_images([preprocessing.resize(image) for image in images]).numpy()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    _, actual = session.run(OUTPUT_NAMES, {INPUT_NAME: resized_images})
    max_error = np.abs(np.log(actual.clip(MIN_COMPARED_PROBABILITY) / expected.clip(MIN_COMPARED_PROBABILITY))).max()
    if not max_error <= MAX_LOG_PROBABILITY_ERROR:
        raise SasError(
            f"The ONNX model of {type(model.method).__name__} differs from `sas predict` by {max_error:.3g} in "
            f"log-probability; expected at most {MAX_LOG_PROBABILITY_ERROR}. Nothing was written. "
            "Serve the model with sas.load_model."
        )


@torch.no_grad()
def _write_library_classifier(model: SavedModel, classifier: ImageClassifier, output_directory: Path) -> None:
    """Save the user's classifier with the model's head, in its library's format and its original label order."""
    source = resolve_model_source(classifier.name, "classifier")
    if is_module_classifier(source):
        return
    with wrap_loading_errors(classifier.name, "classifier"):
        library_classifier = load_library_classifier(source)
    _, head = find_linear_head(library_classifier.model, classifier.preprocessing.size)
    if head.bias is not None:  # the format has no entry for the bias that the refit adds to a head without one
        output_indices = classifier.match_labels(model.classes)
        head.weight[output_indices] = model.method.get_buffer("weight")
        head.bias[output_indices] = model.method.get_buffer("bias")
        library_classifier.save(output_directory)
