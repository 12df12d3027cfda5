"""The training loop, its optimizer and its checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from sas.config import TrainConfig
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.methods.method import Method
from sas.training.dataloader import BatchLoader
from sas.training.objective import ACCURACY_KEY, LocalLossInputs, Objective, TrainingBatch
from sas.training.schedule import Schedule
from sas.utils.files import derive_seed
from sas.utils.progress import track_progress
from sas.utils.tensors import read_tensors, write_tensors

Losses = list[dict[str, float]]  # the loss terms of each step, by name
StepCallback = Callable[[int, dict[str, float]], None]  # receives a step and its metrics

LOSS_FLUSH_INTERVAL_STEPS = 50
CHECKPOINT_INTERVAL_SECONDS = 60


def train_method(
    method: Method,
    classes: LabelSpace,
    shots: Sequence[Sample],
    config: TrainConfig,
    seed: int,
    pseudo: LocalLossInputs | None = None,
    validation: Sequence[Sample] = (),
    checkpoint_path: Path | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    on_step: StepCallback | None = None,
) -> Losses:
    """Train `method` in place, and return the loss terms of each step.

    Args:
        method: The method. One without trainable parameters only runs `prepare` and `finish`.
        classes: The label space of `shots`.
        shots: The training samples.
        config: The optimizer, schedule and augmentation.
        seed: With the step, determines every random draw, so that a run resumes exactly.
        pseudo: The inputs of the local loss, or None for the baseline.
        validation: The samples for `method.finish`.
        checkpoint_path: The file to resume from and to save to periodically.
        distributed: The processes that share each batch.
        on_step: Receives each step's loss, loss terms, learning rate and accuracy, when its losses are flushed.
    """
    method.to(method.backbone.device)
    torch.manual_seed(derive_seed(seed, "prepare"))
    method.prepare(shots, classes)
    losses: Losses = []
    if is_trainable(method):
        pseudo = pseudo if pseudo and pseudo.weight else None
        losses = Trainer(method, classes, shots, config, seed, pseudo, distributed, on_step).run(checkpoint_path)
    method.eval()
    method.finish(validation, classes)
    return losses


def build_step_metrics(schedule: Schedule, step: int, terms: dict[str, float]) -> dict[str, float]:
    """Return the loss `terms` of `step`, with their sum and the step's base learning rate."""
    return terms | {"loss": sum(terms.values()), "learning_rate": schedule.get_learning_rate(step, 1.0)}


def is_trainable(method: Method) -> bool:
    return any(parameter.requires_grad for parameter in method.parameters())


class Trainer:
    """The state of one training run. See `train_method` for the arguments."""

    def __init__(
        self,
        method: Method,
        classes: LabelSpace,
        shots: Sequence[Sample],
        config: TrainConfig,
        seed: int,
        pseudo: LocalLossInputs | None,
        distributed: DistributedContext = SINGLE_PROCESS,
        on_step: StepCallback | None = None,
    ) -> None:
        self.on_step = on_step
        self.distributed = distributed
        self.method = method
        self.config = config
        self.seed = seed
        self.pseudo = pseudo
        self.device = method.backbone.device
        # The backbone casts its own towers. Autocast over the whole step would round the scaled logits too.
        self.accelerator = Accelerator(mixed_precision="no", cpu=self.device.type == "cpu")
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=method.backbone.hardware.precision == "fp16")
        self.schedule = Schedule(config, len(shots), seed)
        local_slice = slice(distributed.rank, None, distributed.world_size)
        self.batch_loader = BatchLoader(method, len(classes), shots, pseudo, self.schedule, local_slice, distributed)
        self.optimizer = _build_optimizer(method, config)
        objective = Objective(method, classes, pseudo.weight if pseudo else 0.0, report_accuracy=on_step is not None)
        if config.compile:
            objective.enable_compilation()
        self.objective = self.accelerator.prepare(objective)
        self.losses: Losses = []
        self._pending_losses: list[tuple[list[str], Tensor]] = []

    def run(self, checkpoint_path: Path | None) -> Losses:
        """Run the steps that the checkpoint does not cover, and return the losses of all steps."""
        checkpoint = Checkpoint(checkpoint_path, self.method, self.optimizer, self.scaler)
        self.losses = checkpoint.restore(self.distributed)
        steps = range(len(self.losses), self.schedule.steps)
        with track_progress("Training with the local loss" if self.pseudo else "Training", len(steps)) as advance:
            for _ in self.iterate_steps(steps):
                if self.distributed.is_main_process and checkpoint.is_due:
                    checkpoint.save(self.flush_losses())
                advance(1)
        self.accelerator.free_memory()
        return self.flush_losses()

    def iterate_steps(self, steps: range) -> Iterator[None]:
        """Run one optimizer step per iteration."""
        self.objective.train()
        batches = self.batch_loader.iterate_batches(steps)
        for step in steps:
            self._run_step(step, next(batches))
            if self.schedule.is_epoch_end(step):
                self.method.end_epoch(self.schedule.get_epoch(step), self.schedule.epochs)
            if self.device.type == "cpu" or (step + 1) % LOSS_FLUSH_INTERVAL_STEPS == 0:
                self.flush_losses()
            yield

    def flush_losses(self) -> Losses:
        """Copy pending losses to the host, which synchronizes with the device, and return those of all steps."""
        for names, totals in self._pending_losses:
            terms = dict(zip(names, totals.tolist(), strict=True))
            if self.on_step:
                accuracy = terms.pop(ACCURACY_KEY)
                step = len(self.losses)
                self.on_step(step, build_step_metrics(self.schedule, step, terms) | {"accuracy": accuracy})
            for name, total in terms.items():
                if not math.isfinite(total):
                    raise SasError(
                        f"The '{name}' loss is {total} at step {len(self.losses) + 1}. "
                        "Lower train.learning_rate or shield.weight, or set precision=fp32."
                    )
            self.losses.append(terms)
        self._pending_losses.clear()
        return self.losses

    def _run_step(self, step: int, batch: TrainingBatch) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.get_learning_rate(step, group["multiplier"])
        _seed_generators(derive_seed(self.seed, "noise", step), self.device)
        terms = self.objective(batch)
        loss = sum(term for name, term in terms.items() if name != ACCURACY_KEY)
        # DDP averages gradients over processes, but the terms are defined to be summed.
        self.scaler.scale(loss * self.accelerator.num_processes).backward()
        if self.pseudo:  # every process must reduce the same terms, with or without a selected class
            terms.setdefault("local", torch.zeros((), device=self.device))
        self._pending_losses.append(
            (list(terms), self.accelerator.reduce(torch.stack(list(terms.values())).detach(), "sum"))
        )
        if self.config.clip_norm:
            self.scaler.unscale_(self.optimizer)
            torch.nn.utils.clip_grad_norm_(self.method.parameters(), self.config.clip_norm)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()


def _seed_generators(seed: int, device: torch.device) -> None:
    """Seed the CPU and `device`. `torch.manual_seed` also formats a stack trace for each unused kind of device."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def _build_optimizer(method: Method, config: TrainConfig) -> torch.optim.Optimizer:
    """Build an optimizer with one parameter group per learning rate multiplier."""
    multipliers = method.learning_rate_multipliers()
    parameters: dict[float, list[Tensor]] = {}
    for name, parameter in method.named_parameters():
        if parameter.requires_grad:
            multiplier = next((value for prefix, value in multipliers.items() if name.startswith(prefix)), 1.0)
            parameters.setdefault(multiplier, []).append(parameter)
    groups = [
        {"params": group_parameters, "multiplier": multiplier} for multiplier, group_parameters in parameters.items()
    ]
    if config.optimiser == "sgd":
        return torch.optim.SGD(groups, momentum=config.momentum, weight_decay=config.weight_decay)
    optimizer_class = torch.optim.AdamW if config.optimiser == "adamw" else torch.optim.Adam
    return optimizer_class(groups, eps=config.epsilon, weight_decay=config.weight_decay)


@dataclass(frozen=True)
class TrainedMethod:
    """A method after training, with its cache key and history."""

    method: Method
    classes: LabelSpace  # with the attributes that it was trained with
    key: str  # a hash of everything that determines its weights
    losses: Losses
    seconds: float  # the duration of the original training, also if the weights came from the cache

    @property
    def record(self) -> dict[str, Any]:
        return {"key": self.key, "losses": self.losses, "seconds": self.seconds}


class Checkpoint:
    """The method, optimizer and scaler state in one file. With a `path` of None, nothing is saved."""

    def __init__(
        self, path: Path | None, method: nn.Module, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler
    ) -> None:
        self.path = path
        self.method = method
        self.optimizer = optimizer
        self.scaler = scaler
        self.last_save_time = time.monotonic()

    def restore(self, distributed: DistributedContext) -> Losses:
        """Load the saved state, if any, and return the losses of the completed steps."""
        # Only the main process saves, possibly to a disk that the others cannot read.
        stored = distributed.broadcast(self.path and read_tensors(self.path))
        if not stored:
            return []
        groups, metadata = stored
        self.method.load_state_dict(groups.pop("method"))
        state = {int(index): tensors for index, tensors in groups.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})
        self.scaler.load_state_dict(metadata["scaler"])
        return metadata["losses"]

    @property
    def is_due(self) -> bool:
        return bool(self.path) and time.monotonic() - self.last_save_time >= CHECKPOINT_INTERVAL_SECONDS

    def save(self, losses: Losses) -> None:
        if self.path:
            state = {str(index): tensors for index, tensors in self.optimizer.state_dict()["state"].items()}
            metadata = {"losses": losses, "scaler": self.scaler.state_dict()}
            write_tensors(self.path, {"method": self.method.state_dict(), **state}, metadata)
            self.last_save_time = time.monotonic()
