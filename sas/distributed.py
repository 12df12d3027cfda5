"""Collective operations between the processes of `accelerate launch`.

A function or object communicates only if it is given a `DistributedContext`. Every process must then call it with the
same arguments.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

COLLECTIVE_TIMEOUT = timedelta(days=1)  # one process may wait for hours while another queries a slow endpoint


@dataclass(frozen=True)
class DistributedContext:
    """This process's rank in its process group. With `world_size=1`, no method communicates."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def get_shard[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this rank's contiguous slice of `items`. Shards are disjoint and cover `items` in rank order."""
        return items[len(items) * self.rank // self.world_size : len(items) * (self.rank + 1) // self.world_size]

    def all_gather[Value](self, value: Value) -> list[Value]:
        """Return every process's `value`, in rank order."""
        if self.world_size == 1:
            return [value]
        from accelerate.utils import gather_object

        return gather_object([value])

    def broadcast[Value](self, value: Value) -> Value:
        """Return the main process's `value`."""
        if self.world_size == 1:
            return value
        from accelerate.utils import broadcast_object_list

        return broadcast_object_list([value])[0]

    def barrier(self) -> None:
        """Wait until every process has reached this call."""
        self.all_gather(None)


SINGLE_PROCESS = DistributedContext()


def init_distributed() -> tuple[DistributedContext, torch.device]:
    """Join the process group of `accelerate launch`, if there is one. Return the context and this process's device."""
    import torch
    from accelerate import PartialState

    state = PartialState(cpu=not torch.accelerator.is_available(), timeout=COLLECTIVE_TIMEOUT)
    return DistributedContext(state.process_index, state.num_processes), state.device
