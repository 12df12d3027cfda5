"""The Python counterpart of `sas run`, and access to a run's results and data splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, get_args

from torch import nn

from sas.backbones.image_classifier import ModuleClassifier
from sas.config import RunConfig
from sas.data.attributes import Attributes
from sas.data.loading import load_dataset
from sas.data.torch_datasets import ImageDataset, ImageTransform, TaskSplits
from sas.errors import SasError
from sas.pipeline.context import plan_run, prepare_run
from sas.pipeline.recipes import get_data_config, load_config_overrides, resolve_data_and_overrides
from sas.pipeline.run import Stage, run_pipeline
from sas.probing.attribute_file import read_attributes
from sas.runs.directory import RunDirectory
from sas.runs.results import RunResults
from sas.settings import validate_settings
from sas.utils.files import is_nonempty_path, is_run_directory

CLASSIFIER_HASH_LENGTH = 16


@dataclass(frozen=True, repr=False)
class SavedRun:
    """The outputs of a run. In a notebook, it displays as the run's report.

    Attributes:
        directory: The run directory, which `load_model`, `load_shield`, `export_model` and `run_audit` accept.
        config: The resolved settings.
        results: The content of results.json, or None if the run stopped before evaluation.
        attributes: The `spurious`, `core` and `non_core` attributes by class id.
    """

    directory: Path
    config: RunConfig
    results: RunResults | None
    attributes: Attributes

    def __repr__(self) -> str:
        return f"<SavedRun {self.directory}: {self.results.finding if self.results else 'not evaluated'}>"

    def _repr_html_(self) -> str | None:
        report_path = RunDirectory(self.directory).report_path
        if self.results is None or not report_path.is_file():
            return None
        report = escape(report_path.read_text(encoding="utf-8"))
        # The iframe keeps the report's style sheet from changing the notebook.
        return f'<iframe sandbox srcdoc="{report}" style="width: 100%; height: 720px; border: 0"></iframe>'


def run(
    data: str | Path,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    last_stage: Stage = "eval",
    classifier: str | Path | nn.Module | None = None,
    transform: ImageTransform | None = None,
    class_names: Sequence[str] | None = None,
    **settings: Any,
) -> SavedRun:
    """Run the pipeline, as `sas run` does.

    Args:
        data: A dataset, or a run directory to continue.
        out: The run directory to write. The default is `data`, if that is a run directory.
        config: A recipe's name or a YAML file.
        last_stage: "probe", "pseudo", "train" or "eval".
        classifier: A trained classifier to use as the baseline: a timm or transformers hub name or directory, or an
            `nn.Module` that returns the logits of its last linear layer. The module is not modified.
        transform: The module's evaluation transform, from torchvision or timm.
        class_names: The class of each of the module's outputs.
        settings: Any key of the configuration. Sections are dictionaries, as in `train={"max_steps": 20}`.
    """
    if last_stage not in get_args(Stage):
        raise SasError(f"last_stage is '{last_stage}'. Expected one of {', '.join(get_args(Stage))}.")
    if out is None and not is_run_directory(Path(data)):
        raise SasError(f"out is required, because {data} is not a run directory to continue.")
    output_directory = Path(data if out is None else out)
    data_path, overrides = resolve_data_and_overrides(Path(data), None if config is None else str(config), settings)
    dataset = load_dataset(data_path, get_data_config(overrides))
    if isinstance(classifier, nn.Module):
        classifier = _save_module_classifier(classifier, transform, class_names, output_directory)
    elif transform is not None or class_names is not None:
        raise SasError("transform and class_names apply only if classifier is an nn.Module. Omit them.")
    if classifier is not None:
        overrides |= load_config_overrides(None, {"classifier": str(classifier)})
    context = prepare_run(dataset, output_directory, overrides)
    run_pipeline(context, last_stage)
    context.distributed.barrier()  # the main process has written the outputs
    return load_run(output_directory)


def load_run(run_directory: str | Path) -> SavedRun:
    """Read the settings, results and attributes of a run. It needs neither the dataset nor a model."""
    directory = RunDirectory(Path(run_directory))
    _, config_values = directory.read_stored_config()
    results = directory.read_results()
    config = results.config if results else validate_settings(RunConfig, config_values, str(directory.config_path))
    return SavedRun(directory.path, config, results, read_attributes(directory.attributes_path))


def load_splits(
    data: str | Path, transform: ImageTransform | None = None, *, config: str | Path | None = None, **settings: Any
) -> TaskSplits:
    """Return the samples that `run` would train and evaluate on, as PyTorch datasets. No model is loaded.

    Args:
        data: A dataset, or a run directory whose dataset and settings apply.
        transform: Converts each PIL image. None yields PIL images.
        config: A recipe's name or a YAML file.
        settings: Any key of the configuration, such as `seed`, `shots`, `protocol` and `targets`.
    """
    data_path, overrides = resolve_data_and_overrides(Path(data), None if config is None else str(config), settings)
    _, task = plan_run(load_dataset(data_path, get_data_config(overrides)), overrides)
    training = task.training
    return TaskSplits(
        train=ImageDataset(training.shots, training.classes, transform),
        validation=ImageDataset(training.validation, training.classes, transform),
        evaluation={name: ImageDataset(split.samples, split.classes, transform) for name, split in task.splits.items()},
    )


def _save_module_classifier(
    model: nn.Module, transform: ImageTransform | None, class_names: Sequence[str] | None, output_directory: Path
) -> Path:
    """Save a snapshot of `model` in the run directory, so that every command can load it, and return its path."""
    if transform is None or class_names is None:
        raise SasError(
            "An nn.Module classifier requires transform, its evaluation transform, "
            "and class_names, the class of each of its outputs."
        )
    snapshot = ModuleClassifier(model, transform, class_names)
    path = RunDirectory(output_directory).classifiers_path / snapshot.content_hash[:CLASSIFIER_HASH_LENGTH]
    if not (path / "config.json").is_file():
        if is_nonempty_path(output_directory):
            raise SasError(f"{output_directory} is not empty, and holds no run of this classifier. Give a new out.")
        snapshot.save(path)
    return path
