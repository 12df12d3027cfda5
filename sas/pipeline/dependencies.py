"""What a result depends on. The run directory, the trained-weights cache and sweeps all use this definition."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from sas.code_version import ALGORITHM_VERSION, find_modified_modules, hash_code, read_baseline
from sas.config import RunConfig
from sas.data.attributes import Attributes
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.data.protocols import Task, TrainingData
from sas.errors import SasError
from sas.methods.building import get_method_modules
from sas.methods.registry import get_method_class
from sas.mllm.revision import get_output_revision, resolve_mllm_source
from sas.pipeline.context import RunContext
from sas.probing.attribute_file import read_attributes
from sas.pseudo.diffusion import resolve_diffusion_source
from sas.pseudo.segmentation import resolve_segmenter_source
from sas.runs.results import RunDependencies
from sas.settings import flatten_dict, validate_settings
from sas.training.objective import LocalLossInputs
from sas.utils.files import hash_file, hash_json

PIPELINE_MODULE = "sas.pipeline.run"
PROBE_MODULE = "sas.pipeline.probe"
TRAINING_MODULES = ("sas.methods.building", "sas.training.trainer")


def collect_dependencies(context: RunContext) -> RunDependencies:
    """Hash the inputs of a run whose attributes.yaml has been written. No model is executed."""
    config = context.config
    task = context.task
    supplied_path = config.attributes
    return RunDependencies(
        algorithm_version=ALGORITHM_VERSION,
        settings=dump_non_default_settings(config),
        option_files=_hash_option_files(config),
        precision=context.hardware.precision,
        dataset=_hash_dataset(task),
        shots=_hash_training_data(task.training),
        attributes=_hash_attributes(context.directory.attributes_path, task),
        supplied_attributes=_hash_attributes(supplied_path, task)
        if supplied_path and supplied_path.is_file()
        else None,
        corpus=_hash_corpus(context),
        models=_get_model_revisions(context),
        code=find_modified_modules([PIPELINE_MODULE, *get_method_modules(config.method)]),
    )


def collect_probe_dependencies(context: RunContext) -> dict[str, str]:
    """Hash the dependencies of probed attributes. The precision is left out, so that a run can move between hosts."""
    revisions = _get_model_revisions(context)
    return {
        "settings": hash_json(_select_settings(context.config, "mllm", "probe")),
        "shots": _hash_training_data(context.task.training),
        "code": hash_code(PROBE_MODULE),
        **{role: revisions[role] for role in ("backbone", "mllm") if role in revisions},
    }


def compute_training_key(
    context: RunContext, classes: LabelSpace, unseen_classes: LabelSpace, local_loss: LocalLossInputs | None
) -> str:
    """Hash the dependencies of the weights that `load_or_train_method` returns for the same arguments."""
    config = context.config
    return hash_json(
        _select_settings(config, "method", "options", "train", "seed"),
        _hash_option_files(config),
        context.method_backbone.fingerprint,
        _hash_training_data(replace(context.task.training, classes=classes)),
        [asdict(class_info) for class_info in unseen_classes],
        local_loss and [local_loss.weight, list(local_loss.attributes.items())],
        local_loss and {text: [view.fingerprint for view in views] for text, views in local_loss.images.items()},
        hash_code(*TRAINING_MODULES, *get_method_modules(config.method)),
    )


def get_pseudo_model_revisions(config: RunConfig) -> dict[str, str]:
    """Return the revisions, by role, of the models that make the pseudo images."""
    shield = config.shield
    revisions = {}
    uses_swaps = shield.refit or config.classifier is not None
    if uses_swaps or (shield.weight and (shield.stand_down or config.pseudo.source == "crops")):
        revisions["segmenter"] = resolve_segmenter_source(config.pseudo.object_model).revision
    if config.pseudo.source == "diffusion":
        revisions["diffusion"] = resolve_diffusion_source(config.pseudo.diffusion).revision
    return revisions


def dump_non_default_settings(config: RunConfig) -> dict[str, Any]:
    """Return the result-affecting settings that differ from their default, so that a new key changes no hash."""
    # The baseline takes precedence, so that editing a default in a checkout counts as changing the setting.
    defaults = flatten_dict(RunConfig().model_dump(mode="json")) | read_baseline()["defaults"]
    options = validate_settings(get_method_class(config.method).Options, config.options, "the settings", "options.")
    settings = flatten_dict(
        config.dump_result_affecting_fields() | {"options": options.model_dump(mode="json", exclude_defaults=True)}
    )
    return {key: value for key, value in settings.items() if key not in defaults or value != defaults[key]}


def read_training_attributes(path: Path, task: Task) -> Attributes:
    """Read the attributes of the training classes. The file may list all classes, also in base-to-new."""
    attributes = read_attributes(path, task.dataset.classes)
    return {class_info.id: attributes[class_info.id] for class_info in task.training.classes}


def _hash_attributes(path: Path, task: Task) -> str:
    """Hash the parsed content of an attribute file, so that comments and formatting do not count."""
    return hash_json(
        {class_id: asdict(attributes) for class_id, attributes in read_training_attributes(path, task).items()}
    )


def _select_settings(config: RunConfig, *sections: str) -> dict[str, Any]:
    return {key: value for key, value in dump_non_default_settings(config).items() if key.split(".")[0] in sections}


def _hash_option_files(config: RunConfig) -> dict[str, str]:
    paths = {key: Path(value) for key, value in flatten_dict(config.options).items() if isinstance(value, str)}
    return {key: hash_file(path) for key, path in paths.items() if path.is_file()}


def _hash_samples(samples: Sequence[Sample]) -> str:
    return hash_json([(hash_file(sample.path), sample.label) for sample in samples])


def _hash_training_data(training: TrainingData) -> str:
    classes = [asdict(class_info) for class_info in training.classes]
    return hash_json(classes, _hash_samples(training.shots), _hash_samples(training.validation))


def _hash_dataset(task: Task) -> str:
    """Hash the annotations of every sample, and the content of the evaluated images only: the rest may be large."""

    def list_annotations(samples: Sequence[Sample]) -> list[tuple]:
        return [(sample.path.name, sample.label, sample.group, sample.subject) for sample in samples]

    return hash_json(
        [list_annotations(samples) for samples in task.dataset.splits.values()],
        [
            (name, list(map(asdict, split.classes)), list_annotations(split.samples), _hash_samples(split.samples))
            for name, split in task.splits.items()
        ],
    )


def _hash_corpus(context: RunContext) -> str | None:
    if not (captions := context.corpus_captions):
        return None
    dataset = context.task.dataset
    # Retrieval excludes copies of every held-out image, also of those that are not evaluated.
    held_out_paths = [sample.path for sample in dataset.validation + dataset.test]
    return hash_json(
        list(captions.values()), [path.is_file() and hash_file(path) for path in [*captions, *held_out_paths]]
    )


def _get_model_revisions(context: RunContext) -> dict[str, str]:
    config = context.config
    revisions = {"backbone": context.hash_model_identity("backbone"), **get_pseudo_model_revisions(config)}
    if config.classifier is not None:
        revisions["classifier"] = context.hash_model_identity("classifier")
    runs_probe = config.attributes is None and not config.probe.skip
    describes_unseen_classes = config.protocol != "few_shot" and get_method_class(config.method).needs_attributes
    uses_mllm = runs_probe or describes_unseen_classes or config.pseudo.source == "diffusion"
    if uses_mllm and config.mllm.model and not config.mllm.base_url:  # an endpoint's model is identified by settings
        with suppress(SasError):  # stages after probing may run on a host without the MLLM
            revisions["mllm"] = get_output_revision(resolve_mllm_source(config.mllm.model))
    return revisions
