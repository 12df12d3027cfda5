"""The inputs that every stage of a run receives."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from sas.backbones.backbone import Backbone
from sas.backbones.hardware import Hardware, select_hardware
from sas.backbones.identity import ModelRole, load_and_record_backbone, load_and_record_classifier, read_identity
from sas.backbones.image_classifier import ImageClassifier
from sas.config import RunConfig
from sas.data.dataset import Dataset
from sas.data.protocols import Task, build_task
from sas.distributed import DistributedContext, init_distributed
from sas.methods.building import fill_default_options, selects_on_validation
from sas.mllm.client import MllmClient
from sas.pipeline.recipes import resolve_config
from sas.pseudo.retrieval import read_corpus
from sas.runs.directory import RunDirectory
from sas.utils.files import hash_json

BackboneLoader = Callable[[str, Hardware], Backbone]


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """The inputs of a run. Models are loaded at first access, so that verifying a finished run loads none."""

    config: RunConfig
    task: Task
    directory: RunDirectory
    hardware: Hardware
    backbone_loader: BackboneLoader
    mllm_client: MllmClient  # it loads its model at the first uncached request
    distributed: DistributedContext

    @cached_property
    def backbone(self) -> Backbone:
        return self.backbone_loader(self.config.backbone, self.hardware)

    @cached_property
    def classifier(self) -> ImageClassifier | None:
        if self.config.classifier is None:
            return None
        classifier = load_and_record_classifier(self.config.classifier, self.hardware.device)
        classifier.match_labels(self.task.training.classes)
        return classifier

    @property
    def method_backbone(self) -> Backbone:
        """The frozen model under the baseline and the shielded model. `backbone` always serves the other stages."""
        return self.classifier or self.backbone

    @cached_property
    def corpus_captions(self) -> dict[Path, str]:
        """The caption of each image in `pseudo.corpus`. It is empty if there is no corpus."""
        pseudo_config = self.config.pseudo
        return read_corpus(pseudo_config.corpus, pseudo_config.retrieve_by == "caption") if pseudo_config.corpus else {}

    def hash_model_identity(self, role: ModelRole) -> str:
        """Hash the identity of the backbone or the classifier. The model is loaded only if that is not cached."""
        is_loaded = role in vars(self)
        identity = None if is_loaded else read_identity(getattr(self.config, role), role)
        return hash_json(*identity or getattr(self, role).identity)


def plan_run(dataset: Dataset, overrides: Mapping[str, Any]) -> tuple[RunConfig, Task]:
    """Resolve `overrides`, as `load_config_overrides` returns them, and sample the shots. No model is loaded."""
    config = fill_default_options(resolve_config(overrides, dataset.name))
    task = build_task(dataset, config, selects_on_validation(config.method))
    # The length of a short schedule depends on the number of shots.
    return fill_default_options(resolve_config(overrides, dataset.name, len(task.training.shots))), task


def build_run_context(
    config: RunConfig, task: Task, output_directory: Path, backbone_loader: BackboneLoader = load_and_record_backbone
) -> RunContext:
    """Join the process group and select the hardware. No model is loaded.

    Args:
        config: The settings that `plan_run` returned.
        task: The task that `plan_run` returned.
        output_directory: The run directory. It is neither read nor created here.
        backbone_loader: Replaces the default loader, so that several runs can share one backbone.
    """
    distributed, device = init_distributed()
    hardware = select_hardware(config.precision, device)
    return RunContext(
        config=config,
        task=task,
        directory=RunDirectory(output_directory),
        hardware=hardware,
        backbone_loader=backbone_loader,
        mllm_client=MllmClient(config.mllm, hardware, distributed),
        distributed=distributed,
    )


def prepare_run(
    dataset: Dataset,
    output_directory: Path,
    overrides: Mapping[str, Any],
    backbone_loader: BackboneLoader = load_and_record_backbone,
) -> RunContext:
    """Call `plan_run` and `build_run_context`. A directory that holds another run is refused."""
    config, task = plan_run(dataset, overrides)
    RunDirectory(output_directory).check_matches_inputs(config, task.sample_records)
    return build_run_context(config, task, output_directory, backbone_loader)
