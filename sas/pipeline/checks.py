"""The checks that precede a run's stages, so that invalid input fails before any slow or paid work."""

from sas.backbones.backbone import Backbone
from sas.cache import check_cache_is_writable
from sas.config import RunConfig
from sas.data.classes import LabelSpace
from sas.data.protocols import Task
from sas.data.summary import log_dataset_summary
from sas.errors import SasError
from sas.methods.building import build_method
from sas.methods.registry import get_method_class
from sas.pipeline.context import RunContext
from sas.pipeline.data_warnings import collect_data_warnings, collect_image_warnings
from sas.pipeline.dependencies import get_pseudo_model_revisions
from sas.pipeline.tracking import check_tracker
from sas.training.schedule import Schedule
from sas.utils.progress import logger


def check_models(context: RunContext) -> None:
    """Raise if the class names, the method, a pseudo-image model, the corpus or the tracker cannot be used."""
    config = context.config
    for split in context.task.splits.values():
        _check_class_names(split.classes, context.backbone)
    build_method(config.method, config.options, context.method_backbone, context.task.training.classes)
    get_pseudo_model_revisions(config)
    _ = context.corpus_captions  # reading the corpus validates it
    check_tracker(config.tracker)


def check_data(context: RunContext) -> None:
    """Raise if the cache is read-only or an image is unreadable, and log the data's summary and warnings."""
    check_cache_is_writable()
    for dataset in (context.task.dataset, *context.task.targets):
        log_dataset_summary(dataset)
    context.backbone.check_images(context.distributed.get_shard(context.task.paths))
    warnings = collect_data_warnings(context.task, context.config)
    for warning in warnings + collect_image_warnings(context.task, context.backbone.preprocessing):
        logger.warning(warning)
    if get_method_class(context.config.method).texts_by_image:
        logger.info(_describe_text_encoding_cost(context.task, context.config))


def _check_class_names(classes: LabelSpace, backbone: Backbone) -> None:
    """Raise if two different names have the same token ids, as C+ and C++ do in SigLIP."""
    name_by_input_ids: dict[tuple[int, ...], str] = {}
    for class_info in classes:
        input_ids = backbone.text.tokenizer.build_input_ids(class_info.prompt)
        first_name = name_by_input_ids.setdefault(input_ids, class_info.name)
        if first_name != class_info.name:
            raise SasError(
                f"The backbone reads the class names '{first_name}' and '{class_info.name}' as the same text. "
                "If they are one class, spell it one way. If not, rename them in plain English words."
            )


def _describe_text_encoding_cost(task: Task, config: RunConfig) -> str:
    """State the number of text passes of a method that encodes each class once per image."""
    schedule = Schedule(config.train, len(task.training.shots), config.seed)
    training_count = schedule.steps * len(schedule.get_batch_indices(0)) * len(task.training.classes)
    evaluation_count = sum(len(split.samples) * len(split.classes) for split in task.splits.values())
    return (
        f"{config.method} encodes a text for each image and class: {training_count:,} to train and "
        f"{evaluation_count:,} to evaluate, for each model. evaluation.images=N evaluates fewer images."
    )
