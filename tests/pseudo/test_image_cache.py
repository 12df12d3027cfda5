import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Barrier

from sas.distributed import DistributedContext
from sas.pseudo.image_cache import generate_missing_images, get_cached_image_path

IMAGE_COUNT = 40
IMAGE_BYTES = 10_000
BATCH_SIZE = 2
TIMEOUT_SECONDS = 60


@dataclass(frozen=True, kw_only=True)
class ThreadContext(DistributedContext):
    """A process group of threads, which records the pickled size of each value that it gathers."""

    barrier_object: Barrier
    values: list
    message_sizes: list = field(default_factory=list)

    def all_gather(self, value):
        self.message_sizes.append(len(pickle.dumps(value)))
        self.values[self.rank] = value
        self.barrier_object.wait(TIMEOUT_SECONDS)
        gathered_values = list(self.values)
        self.barrier_object.wait(TIMEOUT_SECONDS)
        return gathered_values


def render_image(index):
    return bytes([index]) * IMAGE_BYTES


def test_concurrent_jobs_share_the_work_and_generate_each_image_once(cache_directory):
    job_count = 4
    items = {get_cached_image_path(".png", index): index for index in range(IMAGE_COUNT)}
    first_batch_barrier = Barrier(job_count)

    def run_job(job_index):
        generated_indices = []

        def generate_batch(indices):
            if not generated_indices:
                first_batch_barrier.wait(TIMEOUT_SECONDS)  # passes only if all jobs generate at the same time
            generated_indices.extend(indices)
            return map(render_image, indices)

        generate_missing_images(items, generate_batch, BATCH_SIZE, "Testing")
        assert all(path.read_bytes() == render_image(index) for path, index in items.items())
        return generated_indices

    with ThreadPoolExecutor(job_count) as executor:
        generation_counts = Counter(index for indices in executor.map(run_job, range(job_count)) for index in indices)
    assert generation_counts == Counter(range(IMAGE_COUNT))
    assert not list(cache_directory.rglob("*.lock"))


def test_ranks_with_separate_caches_exchange_one_batch_at_a_time(tmp_path):
    shared_state = {"barrier_object": Barrier(2), "values": [None, None]}
    contexts = [ThreadContext(rank, 2, **shared_state) for rank in range(2)]
    generated_indices = []

    def generate_batch(indices):
        generated_indices.extend(indices)
        return map(render_image, indices)

    def run_rank(context):
        items = {tmp_path / f"node{context.rank}" / f"{index}.png": index for index in range(IMAGE_COUNT)}
        generate_missing_images(items, generate_batch, BATCH_SIZE, "Testing", context)
        return [path.read_bytes() for path in items]

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(run_rank, contexts)) == [list(map(render_image, range(IMAGE_COUNT)))] * 2
    assert sorted(generated_indices) == list(range(IMAGE_COUNT))
    assert max(size for context in contexts for size in context.message_sizes) < (BATCH_SIZE + 1) * IMAGE_BYTES
