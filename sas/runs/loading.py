"""Loading a run's model for prediction, and its shield for a custom training loop."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import select_hardware
from sas.backbones.image_classifier import load_classifier
from sas.backbones.loading import load_backbone
from sas.code_version import find_modified_modules, read_module_code
from sas.config import DataConfig, ModelVariant
from sas.data.classes import ClassInfo, LabelSpace, build_label_space
from sas.data.loading import load_dataset
from sas.errors import SasError, format_suggestion
from sas.evaluation.classifier import Classifier
from sas.methods.building import build_method, get_method_modules
from sas.probing.attribute_file import find_label, read_attributes
from sas.runs.directory import RunDirectory
from sas.runs.saved_model import SavedModel
from sas.settings import validate_settings
from sas.shielding.local_loss import select_classes
from sas.shielding.refit import Refit
from sas.shielding.shield import Shield, SwapPair
from sas.utils.files import check_format_version
from sas.utils.progress import logger
from sas.utils.tensors import read_tensors


def load_model(
    run_directory: str | Path,
    model: str = "shielded",
    backbone: str | Path | Backbone | None = None,
    *,
    classifier: str | Path | Backbone | None = None,
    precision: str | None = None,
    device: str | torch.device | None = None,
) -> SavedModel:
    """Load one model of a trained run. It needs neither the dataset nor the cache.

    Args:
        run_directory: The `--out` of `sas run` or `sas train`.
        model: "zero_shot", "baseline" or "shielded".
        backbone: The run's backbone or its new location, if the recorded name no longer loads.
        classifier: Likewise for the classifier of a run with `classifier=`.
        precision: The backbone's precision. The default is the run's. A classifier always uses fp32.
        device: The default is the fastest available.

    Returns:
        An `nn.Module` in evaluation mode, whose `predict` classifies files and PIL images.
    """
    if model not in ModelVariant:
        raise SasError(f"Unknown model '{model}'. {format_suggestion(model, ModelVariant)}")
    directory = RunDirectory(Path(run_directory))
    path = directory.model_path
    if (content := read_tensors(path)) is None:
        raise SasError(f"{path} is missing or corrupt. Give the --out of a finished `sas run` or `sas train`.")
    tensor_groups, metadata = content
    check_format_version(metadata, path)
    if classifier is not None and "classifier" not in metadata:
        raise SasError(f"The run in {run_directory} has no classifier, so --classifier does not apply. Omit it.")
    precision = precision or ("auto" if metadata["precision"] == "fp16" else metadata["precision"])  # fp16 needs a GPU
    hardware = select_hardware(precision, torch.device(device) if device else None)
    if "classifier" in metadata and model != ModelVariant.ZERO_SHOT:
        classifier = classifier or directory.find_saved_classifier(metadata["classifier"]["name"])
        backbone = _load_frozen_model(
            "classifier", metadata, classifier, partial(load_classifier, device=hardware.device)
        )
    else:
        backbone = _load_frozen_model("backbone", metadata, backbone, partial(load_backbone, hardware=hardware))
        # The weights fit the tokens that they were trained on, and the first release applied no correction.
        backbone = backbone.with_text_corrections(metadata["backbone"].get("text_corrections", ()))
    class_records = metadata["trained"]["baseline" if model == ModelVariant.ZERO_SHOT else model]["classes"]
    classes = LabelSpace(
        tuple(ClassInfo(**record | {"attributes": tuple(record["attributes"])}) for record in class_records)
    )
    if model == ModelVariant.ZERO_SHOT:
        return SavedModel(Classifier(build_method("zero_shot", {}, backbone, classes)), classes)
    if "code" in metadata:
        _check_method_code(metadata["method"], metadata["code"], path)
    method = build_method(metadata["method"], metadata["options"], backbone, classes)
    method.load_state_dict(tensor_groups.get(model, {}))
    has_refit = model == ModelVariant.SHIELDED and "refit" in tensor_groups
    refit = Refit.from_state(tensor_groups["refit"]) if has_refit else None
    return SavedModel(Classifier(method, refit), classes)


def _load_frozen_model(
    role: str, metadata: Mapping[str, Any], override: str | Path | Backbone | None, loader: Callable[[str], Backbone]
) -> Backbone:
    """Load the model that `metadata[role]` records, or `override`, and check that it has the recorded revision."""
    record = metadata[role]
    frozen_model = override if isinstance(override, Backbone) else loader(str(override or record["name"]))
    if frozen_model.revision != record["revision"]:
        raise SasError(
            f"{frozen_model.name} is not the {role} that this run was trained on. "
            f"Point --{role} to a copy of {record['name']}."
        )
    return frozen_model


def _check_method_code(method_name: str, recorded_hashes: Mapping[str, str], path: Path) -> None:
    """Raise if the method would execute other code than it was trained with. An upgrade of sas does not count."""
    for module_name in [*find_modified_modules(get_method_modules(method_name)), *recorded_hashes]:
        code = read_module_code(module_name)
        if code is None or code.code_hash != recorded_hashes.get(module_name):
            raise SasError(
                f"{code.path if code else module_name} has changed since the method '{method_name}' was trained. "
                f"Restore that file, or train again with `sas run {path.parent}`."
            )


def load_shield(
    run_directory: str | Path,
    class_names: Sequence[str],
    preprocess: Callable[[Image.Image], Tensor],
    weight: float = 1.0,
    share: float = 1.0,
    seed: int = 0,
) -> Shield:
    """Load the pseudo categories of a run, for use in a custom training loop.

    Args:
        run_directory: The `--out` of `sas pseudo` or of a later stage.
        class_names: The ids or names of your classes, in label order.
        preprocess: Maps an image to your model's input, shape (3, height, width).
        weight: Lambda, the weight of the local loss.
        share: The fraction of classes, ranked by SCR, that receive the local loss.
        seed: Seeds the sampling of pseudo images.

    Returns:
        A shield that extends batches with pseudo images, computes the local loss and fits the refit.
    """
    directory = RunDirectory(Path(run_directory))
    index = directory.pseudo_images.read_index()
    if not index:
        raise SasError(f"{run_directory} has no pseudo images. Make them with `sas pseudo DATA --out {run_directory}`.")
    if corrupt_paths := directory.pseudo_images.find_corrupt_images():
        raise SasError(f"{corrupt_paths[0]} is missing or corrupt. Run `sas pseudo {run_directory}` to write it again.")
    run_classes = build_label_space((record["id"], record["name"]) for record in index["classes"])
    attributes = read_attributes(directory.attributes_path, run_classes)
    if any(attributes[record["id"]].spurious_texts != record["spurious"] for record in index["classes"]):
        raise SasError(
            f"{directory.attributes_path} was edited since its pseudo images were made. "
            f"Run `sas pseudo {run_directory}`."
        )
    records = _find_class_records(directory, index["classes"], class_names)
    attributes_by_label = {
        label: record["shielded_from"] for label, record in enumerate(records) if record["shielded_from"]
    }
    if not attributes_by_label:
        reason = next(
            (record["reason"] for record in records if record["reason"]), "no attribute is flagged as spurious"
        )
        logger.warning(f"The shield of {run_directory} changes nothing: {reason}.")
    scr_by_label = {label: records[label]["scr"] for label in attributes_by_label}
    selected_labels = select_classes(scr_by_label, len(records), share)
    label_by_id = {record["id"]: label for label, record in enumerate(records)}
    swaps = [
        SwapPair(original_view, swapped_view, label_by_id[class_id])
        for original_view, swapped_view, class_id in directory.pseudo_images.read_swaps()
        if class_id in label_by_id
    ]
    images = directory.pseudo_images.read_images()
    new_labels = {label for label, record in enumerate(records) if record["id"] not in attributes}
    return Shield(
        len(records), attributes_by_label, images, preprocess, weight, selected_labels, seed, swaps, new_labels
    )


def _find_class_records(
    directory: RunDirectory, records: Sequence[Mapping[str, Any]], class_names: Sequence[str]
) -> list[Mapping[str, Any]]:
    """Return the record in pseudo/index.json of each class. A new class of a base-to-new run gets an empty one."""

    def find_class_ids(classes: LabelSpace) -> list[str]:
        return [classes[find_label(str(name), classes, "class_names")].id for name in class_names]

    try:
        class_ids = find_class_ids(build_label_space((record["id"], record["name"]) for record in records))
    except SasError:
        data_path, config_values = directory.read_stored_config()
        if config_values.get("protocol") != "base_to_new":
            raise
        data_config = validate_settings(DataConfig, config_values["data"], str(directory.config_path), "data.")
        class_ids = find_class_ids(load_dataset(data_path, data_config).classes)  # the run names only its base classes
    record_by_id = {record["id"]: record for record in records}
    return [record_by_id.get(class_id, {"id": class_id, "shielded_from": [], "reason": None}) for class_id in class_ids]
