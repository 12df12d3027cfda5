"""The cache directory, its size limit and eviction, and the shared computation of missing entries."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile

from sas.distributed import DistributedContext
from sas.errors import SasError

# Eviction deletes only files that match these patterns, because SAS_CACHE_DIR may also hold a user's files.
HASH_PATTERN = "[0-9a-f]" * 32
EVICTABLE_FILE_PATTERNS = {
    "embeddings": f"{HASH_PATTERN}.sqlite",
    "trained": f"{HASH_PATTERN}.*",
    "pictures": f"{HASH_PATTERN}.*",
    "identities": f"{HASH_PATTERN}.safetensors",
    "probes": f"{HASH_PATTERN}.safetensors",
    "quantized": f"{HASH_PATTERN}.safetensors",
    "thumbnails": f"{HASH_PATTERN}.npz",
    "datasets": f"{HASH_PATTERN}/*/*.image",
}
CACHE_FILE_PATTERNS = {"answers": f"*/{HASH_PATTERN}.json", **EVICTABLE_FILE_PATTERNS}  # by subdirectory
MIN_EVICTION_AGE_SECONDS = 7 * 24 * 3600  # longer than a run, which reads its cached images until it ends
EVICTION_INTERVAL_SECONDS = 3600  # listing a large cache takes seconds
DEFAULT_LIMIT_GIGABYTES = 20


def get_cache_directory() -> Path:
    """Return `SAS_CACHE_DIR`, or else `sas` in the user's cache directory."""
    default_directory = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "sas"
    return Path(os.environ.get("SAS_CACHE_DIR") or default_directory).expanduser()


def check_cache_is_writable() -> None:
    """Create the cache directory, and raise if no file can be written to it."""
    directory = get_cache_directory()
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise SasError(
            f"Cannot write to the cache {directory} ({error.strerror}). Set SAS_CACHE_DIR to a writable directory."
        ) from error


def get_cache_usage() -> list[tuple[str, int, int]]:
    """Return the name, file count and size in bytes of each subdirectory of the cache."""
    files_by_subdirectory = {name: _list_cache_files(name) for name in CACHE_FILE_PATTERNS}
    return [
        (name, len(files), sum(file_status.st_size for file_status in files.values()))
        for name, files in files_by_subdirectory.items()
    ]


def get_cache_limit_bytes() -> float:
    """Return the size limit that `SAS_CACHE_GB` sets. It may be infinite."""
    value = os.environ.get("SAS_CACHE_GB") or DEFAULT_LIMIT_GIGABYTES
    with suppress(ValueError):
        if float(value) >= 0:
            return float(value) * 1e9
    raise SasError(f"SAS_CACHE_GB is '{value}'. Set it to a number of gigabytes, such as 20, or to inf.")


def prune_cache(limit_bytes: float) -> tuple[int, int]:
    """Evict the least recently used files down to `limit_bytes`, except MLLM responses and recently used files.

    Returns:
        The bytes freed and the bytes remaining.
    """
    files = {path: status for name in EVICTABLE_FILE_PATTERNS for path, status in _list_cache_files(name).items()}
    initial_bytes = sum(file_status.st_size for file_status in (files | _list_cache_files("answers")).values())
    remaining_bytes = initial_bytes
    for path in sorted(files, key=lambda path: files[path].st_mtime):
        if remaining_bytes <= limit_bytes or time.time() - files[path].st_mtime < MIN_EVICTION_AGE_SECONDS:
            break
        remaining_bytes -= files[path].st_size
        path.unlink(missing_ok=True)
    return initial_bytes - remaining_bytes, remaining_bytes


def enforce_cache_limit() -> None:
    """Prune the cache to its limit, at most once per `EVICTION_INTERVAL_SECONDS`."""
    limit_bytes = get_cache_limit_bytes()
    timestamp_path = get_cache_directory() / ".checked"
    if timestamp_path.exists() and time.time() - timestamp_path.stat().st_mtime <= EVICTION_INTERVAL_SECONDS:
        return
    with suppress(OSError):  # an absent or read-only cache needs no pruning
        timestamp_path.touch()
        prune_cache(limit_bytes)


def _list_cache_files(subdirectory: str) -> dict[Path, os.stat_result]:
    files = {}
    for path in (get_cache_directory() / subdirectory).glob(CACHE_FILE_PATTERNS[subdirectory]):
        with suppress(FileNotFoundError):  # another process may be pruning
            files[path] = path.stat()
    return files


def compute_missing[Value](
    missing_keys: Sequence[str],
    compute: Callable[[Sequence[str]], Mapping[str, Value]],
    store: Callable[[Mapping[str, Value]], None],
    distributed: DistributedContext,
) -> dict[str, Value]:
    """Compute, on one process each, the cache entries that any process lacks.

    Args:
        missing_keys: The keys that this process's cache lacks.
        compute: Computes and stores the entries of this process's shard of the keys. It may omit some.
        store: Stores entries that other processes computed, since nodes need not share a cache.
        distributed: The processes that share the work.

    Returns:
        The entries that any process computed, by key.
    """
    all_keys = list(dict.fromkeys(key for keys in distributed.all_gather(missing_keys) for key in keys))
    local_entries = compute(distributed.get_shard(all_keys))
    entries = {key: value for shard in distributed.all_gather(local_entries) for key, value in shard.items()}
    if remote_entries := {key: entries[key] for key in missing_keys if key in entries and key not in local_entries}:
        store(remote_entries)
    return entries
