"""Logging to accelerate's experiment trackers."""

from collections.abc import Iterator
from contextlib import contextmanager

from accelerate import Accelerator
from accelerate.tracking import get_available_trackers

from sas.config import ModelVariant
from sas.errors import SasError, format_suggestion
from sas.pipeline.context import RunContext
from sas.settings import flatten_dict
from sas.training.schedule import Schedule
from sas.training.trainer import Losses, StepCallback, build_step_metrics


def check_tracker(name: str | None) -> None:
    """Raise if the tracker `name` is not installed. accelerate would ignore it silently."""
    installed_names = [str(tracker) for tracker in get_available_trackers()]
    if name and name not in installed_names:
        suggestion = f" {format_suggestion(name, installed_names)}" if installed_names else ""
        raise SasError(f"The tracker '{name}' is not installed. Install it with pip.{suggestion}")


@contextmanager
def open_tracker(context: RunContext, variant: ModelVariant) -> Iterator[StepCallback | None]:
    """Yield a function that logs one step's metrics as `VARIANT/NAME`, or None if the run has no `tracker`.

    Each variant is a separate tracker run, because W&B drops a step that is lower than the previous one. Only the main
    process logs.
    """
    if context.config.tracker is None:
        yield None
        return
    log_directory = context.directory.path / "logs"
    accelerator = Accelerator(
        mixed_precision="no",
        cpu=context.backbone.device.type == "cpu",
        log_with=context.config.tracker,
        project_dir=log_directory,
    )
    settings = flatten_dict(context.config.dump_result_affecting_fields())
    wandb_arguments = {"name": f"{context.directory.path.absolute().name}-{variant}", "dir": log_directory}
    accelerator.init_trackers("sas", {key: str(value) for key, value in settings.items()}, {"wandb": wandb_arguments})

    def log_step(step: int, metrics: dict[str, float]) -> None:
        accelerator.log({f"{variant}/{name}": value for name, value in metrics.items()}, step=step)

    try:
        yield log_step
    finally:
        for tracker in accelerator.trackers:  # `end_training` would also destroy the process group
            tracker.finish()


def log_stored_losses(context: RunContext, variant: ModelVariant, losses: Losses) -> None:
    """Log the curves of weights that came from the cache. Their accuracy is not stored."""
    with open_tracker(context, variant) as log_step:
        if log_step:
            schedule = Schedule(context.config.train, len(context.task.training.shots), context.config.seed)
            for step, terms in enumerate(losses):
                log_step(step, build_step_metrics(schedule, step, terms))
