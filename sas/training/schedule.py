"""Sample order and learning rate as functions of the step, independent of the number of processes."""

import math
import random
from dataclasses import dataclass
from functools import lru_cache

from sas.config import TrainConfig
from sas.utils.files import derive_seed


@dataclass(frozen=True)
class Schedule:
    config: TrainConfig
    shot_count: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        batch_count = self.shot_count / self.config.batch_size
        return max(1, math.floor(batch_count) if self.config.drop_last else math.ceil(batch_count))

    @property
    def steps(self) -> int:
        """The total step count: the lower of the limits `train.epochs` and `train.max_steps`."""
        epoch_limit = self.config.epochs and self.config.epochs * self.steps_per_epoch
        return min(limit for limit in (epoch_limit, self.config.max_steps) if limit)

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def get_epoch(self, step: int) -> int:
        return step // self.steps_per_epoch

    def is_epoch_end(self, step: int) -> bool:
        return (step + 1) % self.steps_per_epoch == 0 or step + 1 == self.steps

    def get_batch_indices(self, step: int) -> list[int]:
        """Return the indices of the shots in the global batch of `step`."""
        start = step % self.steps_per_epoch * self.config.batch_size
        return _shuffle_indices(self.shot_count, self.seed, self.get_epoch(step))[
            start : start + self.config.batch_size
        ]

    def get_learning_rate(self, step: int, multiplier: float = 1.0) -> float:
        """Return a constant warm-up rate, then a cosine decay. As in Dassl, its period includes the warm-up."""
        config = self.config
        epochs_after_warmup = self.get_epoch(step) - config.warmup_epochs
        if epochs_after_warmup < 0:
            return config.warmup_rate
        if config.decay_every == "epoch":
            phase = epochs_after_warmup / self.epochs
        else:
            phase = (step - config.warmup_epochs * self.steps_per_epoch) / self.steps
        rate_range = multiplier * config.learning_rate - config.final_rate
        return config.final_rate + rate_range * (1 + math.cos(math.pi * phase)) / 2


@lru_cache(maxsize=1)
def _shuffle_indices(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(count), count)
