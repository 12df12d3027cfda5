"""Training a method, or loading its weights from the run directory or the cache."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from sas.cache import get_cache_directory
from sas.config import ModelVariant
from sas.data.classes import LabelSpace
from sas.methods.building import build_method
from sas.pipeline.context import RunContext
from sas.pipeline.dependencies import compute_training_key
from sas.pipeline.tracking import log_stored_losses, open_tracker
from sas.training.objective import LocalLossInputs
from sas.training.trainer import TrainedMethod, train_method
from sas.utils.tensors import read_tensors, write_tensors


def load_or_train_method(
    context: RunContext,
    variant: ModelVariant,
    classes: LabelSpace,
    unseen_classes: LabelSpace,
    local_loss: LocalLossInputs | None,
) -> TrainedMethod:
    """Return the run's method trained on its shots. Training is skipped if weights with the same key are stored.

    Args:
        context: The run.
        variant: The model's name in the experiment tracker.
        classes: The training classes, with their attribute pools if the method reads them.
        unseen_classes: The new classes whose names the method may use in training.
        local_loss: The inputs of the local loss, or None to train without it.
    """
    config = context.config
    training = context.task.training
    method = build_method(config.method, config.options, context.method_backbone, classes, config.seed)
    method.unseen_classes = unseen_classes
    key = compute_training_key(context, classes, unseen_classes, local_loss)
    cache_path = get_cache_directory() / "trained" / f"{key[:32]}.safetensors"
    # The main process decides, because all processes must train together or not at all.
    if stored := context.distributed.broadcast(_find_stored_weights(key, [context.directory.model_path, cache_path])):
        state_dict, record = stored
        method.load_state_dict(state_dict)
        if cache_path.exists():
            cache_path.touch()  # eviction is by modification time
        if not context.directory.model_path.is_file():  # otherwise an earlier command has logged them
            log_stored_losses(context, variant, record["losses"])
        return TrainedMethod(method.eval(), classes, key, record["losses"], record["seconds"])

    checkpoint_path = cache_path.with_suffix(".checkpoint")
    with open_tracker(context, variant) as log_step:
        start_time = time.monotonic()
        losses = train_method(
            method,
            classes,
            training.shots,
            config.train,
            config.seed,
            local_loss,
            training.validation,
            checkpoint_path,
            context.distributed,
            log_step,
        )
        trained = TrainedMethod(method, classes, key, losses, round(time.monotonic() - start_time, 2))
    if context.distributed.is_main_process:
        write_tensors(cache_path, {"state": method.state_dict()}, {"trained": {"state": trained.record}})
        checkpoint_path.unlink(missing_ok=True)
    return trained


def _find_stored_weights(key: str, paths: Sequence[Path]) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    """Return the first state dict in `paths` that was trained under `key`, with its training record."""
    for path in paths:
        tensor_groups, metadata = read_tensors(path) or ({}, {})
        for group_name, record in metadata.get("trained", {}).items():
            if record["key"] == key:
                return tensor_groups.get(group_name, {}), record
    return None
