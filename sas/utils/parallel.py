"""The CPUs that this process may use, and a thread pool that works ahead of its consumer."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def get_allowed_cpu_count() -> int:
    """Return this process's share of the CPUs that its affinity mask and its Slurm allocation allow."""
    cpu_count = os.process_cpu_count() or 1
    # Slurm restricts the affinity mask only on clusters that enable a task plugin.
    cpu_count = min(cpu_count, int(os.environ.get("SLURM_CPUS_PER_TASK") or cpu_count))
    return max(1, cpu_count // int(os.environ.get("LOCAL_WORLD_SIZE") or 1))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int = 0
) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, computed by one thread per allowed CPU.

    The threads run at most `prefetch_count` items, plus two per thread, ahead of the consumer, which bounds memory.
    """
    thread_count = get_allowed_cpu_count()
    with ThreadPoolExecutor(thread_count) as executor:
        yield from executor.map(function, items, buffersize=prefetch_count + 2 * thread_count)
