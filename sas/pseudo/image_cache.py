"""The cache of generated images: foreground masks, backgrounds, swaps and diffusion samples."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import batched, chain
from pathlib import Path

from filelock import FileLock, Timeout

from sas.cache import compute_missing, get_cache_directory
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.utils.files import hash_file, hash_json, write_atomically
from sas.utils.progress import track_progress


def get_cached_image_path(suffix: str, *dependencies: object) -> Path:
    """Return the cache path of the image that the JSON-serializable `dependencies` determine."""
    return get_cache_directory() / "pictures" / f"{hash_json(suffix, *dependencies)[:32]}{suffix}"


def generate_missing_images[Item](
    items: Mapping[Path, Item],
    generate_batch: Callable[[list[Item]], Iterator[bytes]],
    batch_size: int,
    description: str,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> None:
    """Generate the images that are missing or corrupt. Each batch is stored at once, so an interruption loses one.

    Jobs that share the cache divide the images among themselves. Each process holds at most one batch per process in
    memory.

    Args:
        items: The input of `generate_batch` for each cache path.
        generate_batch: Yields the encoded image of each item, in order.
        batch_size: The maximum number of items per call of `generate_batch`.
        description: The label of the progress bar.
        distributed: The processes that share the work.
    """
    paths_by_name = {path.name: path for path in items}

    def store_images(contents: Mapping[str, bytes]) -> None:
        for name, content in contents.items():
            write_atomically(paths_by_name[name], content)
            write_atomically(_get_checksum_path(paths_by_name[name]), hashlib.sha256(content).hexdigest())

    def compute_images(names: Sequence[str], waits_for_locks: bool) -> dict[str, bytes]:
        """Return the images of `names`. Unless `waits_for_locks`, omit those that another job is generating."""
        with ExitStack() as locks:
            # Locking in sorted order prevents deadlocks between jobs.
            acquired_names = {
                name for name in sorted(names) if _acquire_lock(paths_by_name[name], waits_for_locks, locks)
            }
            paths = [paths_by_name[name] for name in names if name in acquired_names]
            contents = {path.name: path.read_bytes() for path in paths if _is_intact(path)}
            if missing_paths := [path for path in paths if path.name not in contents]:
                images = generate_batch([items[path] for path in missing_paths])
                new_contents = {path.name: image for path, image in zip(missing_paths, images, strict=True)}
                store_images(new_contents)
                contents |= new_contents
            # A job that still waits for a deleted lock file finds the image intact, so it generates nothing.
            for path in paths:
                with suppress(OSError):
                    _get_lock_path(path).unlink()
        return contents

    pending_names = list(paths_by_name)
    # The first pass skips the images that other jobs are generating, and the second waits for them.
    for waits_for_locks in (False, True):
        missing_names = dict.fromkeys(name for name in pending_names if not _is_intact(paths_by_name[name]))
        pending_names = list(dict.fromkeys(chain.from_iterable(distributed.all_gather(list(missing_names)))))
        compute_shard = partial(compute_images, waits_for_locks=waits_for_locks)
        with track_progress(description, len(pending_names)) as advance:
            for names in batched(pending_names, batch_size * distributed.world_size, strict=False):
                compute_missing(
                    [name for name in names if name in missing_names], compute_shard, store_images, distributed
                )
                advance(len(names))
    for path in items:
        path.touch()  # cache eviction orders files by modification time
        _get_checksum_path(path).touch()


def _acquire_lock(image_path: Path, is_blocking: bool, stack: ExitStack) -> bool:
    """Lock the generation of `image_path` until `stack` closes. Return False if another job holds the lock."""
    with suppress(Timeout):
        stack.enter_context(FileLock(_get_lock_path(image_path), blocking=is_blocking))
        return True
    return False


def _get_lock_path(path: Path) -> Path:
    return path.with_suffix(".lock")


def _get_checksum_path(path: Path) -> Path:
    return path.with_suffix(".sha256")


def _is_intact(path: Path) -> bool:
    try:
        return _get_checksum_path(path).read_bytes() == hash_file(path).encode()
    except FileNotFoundError:
        return False
