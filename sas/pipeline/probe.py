"""Stage 1: the attributes of each training class."""

from dataclasses import replace
from pathlib import Path

from sas.backbones.backbone import precompute_embeddings
from sas.config import RunConfig
from sas.data.attributes import Attributes, ClassAttributes
from sas.data.classes import LabelSpace
from sas.data.dataset import get_views
from sas.errors import SasError
from sas.methods.registry import get_method_class
from sas.pipeline.context import RunContext
from sas.pipeline.dependencies import collect_probe_dependencies, read_training_attributes
from sas.probing.attribute_file import dump_attributes
from sas.probing.concept_bottleneck import fill_missing_weights, find_spurious_attributes
from sas.probing.extraction import AttributeExtractor, describe_unseen_classes


def run_probe_stage(context: RunContext) -> Attributes:
    """Return the user's edit of attributes.yaml, else the file that `attributes=` names, else the result of SAP."""
    config = context.config
    training = context.task.training
    if config.attributes or not config.probe.skip:
        precompute_embeddings(context.backbone, get_views(training.shots), context.distributed)
    if path := _select_attribute_file(context):
        return _load_weighted_attributes(context, path)
    if config.probe.skip:
        return {class_info.id: ClassAttributes(class_info.name) for class_info in training.classes}
    extractor = AttributeExtractor(context.mllm_client, training.classes, training.shots, config.probe)
    context.mllm_client.check_call_limit(estimate_max_calls(extractor, config), "Probing")
    candidates = extractor.extract_attributes()
    return find_spurious_attributes(candidates, training.classes, training.shots, context.backbone, config.probe)


def _select_attribute_file(context: RunContext) -> Path | None:
    """Return the file that defines the run's attributes, or None if they must be probed."""
    directory = context.directory
    supplied_path = context.config.attributes
    if not directory.attributes_path.is_file():
        return supplied_path
    if directory.has_edited_attributes():
        if supplied_path and supplied_path.exists():
            _check_single_edit(context, supplied_path)
        return directory.attributes_path
    if supplied_path:
        return supplied_path if supplied_path.exists() else directory.attributes_path
    return (
        directory.attributes_path if directory.matches_probe_dependencies(collect_probe_dependencies(context)) else None
    )


def _check_single_edit(context: RunContext, supplied_path: Path) -> None:
    """Raise if the supplied file was edited too, and differs from the run's edited copy."""
    copy_path = context.directory.attributes_path
    supplied_attributes = _load_weighted_attributes(context, supplied_path)
    is_edited = not context.directory.has_written_attributes(dump_attributes(supplied_attributes).encode())
    if is_edited and supplied_attributes != _load_weighted_attributes(context, copy_path):
        raise SasError(
            f"Both {supplied_path} and its copy {copy_path} were edited. "
            "Make your changes in the first and delete the copy, or undo the changes to the first."
        )


def _load_weighted_attributes(context: RunContext, path: Path) -> Attributes:
    training = context.task.training
    attributes = read_training_attributes(path, context.task)
    return fill_missing_weights(attributes, training.classes, training.shots, context.backbone, context.config.probe)


def estimate_max_calls(extractor: AttributeExtractor, config: RunConfig) -> int:
    """Return an upper bound on the MLLM calls of probing and of writing diffusion prompts."""
    call_count = extractor.count_pending_calls()
    if call_count and config.pseudo.source == "diffusion":  # any non-core attribute may need prompts
        call_count += len(extractor.class_requests) * config.probe.attributes
    return call_count


def attach_attribute_pool(
    context: RunContext, classes: LabelSpace, attributes: Attributes, keep_spurious: bool
) -> LabelSpace:
    """Fill in each class's `attributes`, if the run's method reads them, as CPL, ArGue and MAP do.

    Args:
        context: The run. Its MLLM describes the classes that were not trained on.
        classes: The label space to copy.
        attributes: The attributes of the training classes.
        keep_spurious: False removes the spurious attributes from the pool, which is the paper's "+SAP".
    """
    if not get_method_class(context.config.method).needs_attributes:
        return classes
    pools = {}
    for class_info in classes:
        if class_info.trained_index is not None:
            class_attributes = attributes[class_info.id]
            pool = (
                class_attributes.all_attributes if keep_spurious else class_attributes.core + class_attributes.non_core
            )
            pools[class_info] = tuple(attribute.text for attribute in pool)
    if unseen_classes := tuple(class_info for class_info in classes if class_info not in pools):
        max_count = context.config.probe.attributes
        descriptions = describe_unseen_classes(context.mllm_client, LabelSpace(unseen_classes), max_count)
        pools |= zip(unseen_classes, descriptions, strict=True)
    return replace(
        classes, categories=tuple(replace(class_info, attributes=pools[class_info]) for class_info in classes)
    )
