"""Writing `model.safetensors`, which holds all that a run needs to classify except the frozen backbone."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from sas.backbones.backbone import Backbone
from sas.code_version import find_modified_modules
from sas.config import ModelVariant, RunConfig
from sas.methods.building import get_method_modules
from sas.shielding.refit import Refit
from sas.training.trainer import TrainedMethod
from sas.utils.files import FORMAT_VERSION
from sas.utils.tensors import write_tensors


def save_models(
    path: Path,
    config: RunConfig,
    backbone: Backbone,
    trained_methods: Mapping[ModelVariant, TrainedMethod],
    refit: Refit | None,
) -> None:
    """Write the weights of a run's models, and the metadata that `load_model` rebuilds them from.

    Args:
        path: The file to write.
        config: The run's settings.
        backbone: The vision-language model.
        trained_methods: The baseline and the shielded method.
        refit: The shielded model's refit, if it has one.
    """
    metadata = {
        "format": FORMAT_VERSION,
        "backbone": {
            "name": backbone.name,
            "revision": backbone.revision,
            "text_corrections": backbone.text.tokenizer.corrections,
        },
        **config.model_dump(mode="json", include={"method", "options", "precision"}),
        "code": find_modified_modules(get_method_modules(config.method)),
        "trained": {
            variant: {**trained.record, "classes": [asdict(class_info) for class_info in trained.classes]}
            for variant, trained in trained_methods.items()
        },
    }
    if config.classifier is not None:
        classifier = trained_methods[ModelVariant.BASELINE].method.backbone
        metadata["classifier"] = {"name": classifier.name, "revision": classifier.revision}
    tensor_groups = {str(variant): trained.method.state_dict() for variant, trained in trained_methods.items()}
    if refit:
        tensor_groups["refit"] = refit.state()
    write_tensors(path, tensor_groups, metadata)
