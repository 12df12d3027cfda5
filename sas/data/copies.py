"""Detection of copies of an image across splits, with cached thumbnails."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from itertools import batched, chain
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import scipy

from sas.cache import get_cache_directory
from sas.data.duplicates import THUMBNAIL_SIZE, find_matching_pairs, load_thumbnail
from sas.data.images import DECODER_THREAD_COUNT
from sas.errors import SasError
from sas.utils.files import hash_file, hash_json, write_atomically
from sas.utils.progress import track_progress

BATCH_SIZE = 4096


def get_copy_ids(splits: Sequence[Sequence[Path]], compare_pixels: bool = True) -> list[list[int]]:
    """Return one id per path of each split. Copies share an id; without `compare_pixels`, only identical files do.

    Missing and unreadable files raise no error here, because `check_images` reports all of them at once.
    """
    paths = list(chain.from_iterable(splits))
    if not paths:
        return [[] for _ in splits]
    index_by_key: dict[str, int] = {}
    edges = [(index, index_by_key.setdefault(_get_content_key(path), index)) for index, path in enumerate(paths)]
    if compare_pixels:
        batches = []
        with track_progress("Searching for copies", len(paths)) as advance:
            # Batches do not span splits, so runs with other shots reuse the cache entries of the test split.
            for batch in chain.from_iterable(batched(split, BATCH_SIZE, strict=False) for split in splits):
                batches.append(_load_thumbnails(batch))
                advance(len(batch))
        unique_indices = list(index_by_key.values())
        pairs = find_matching_pairs(np.concatenate(batches)[unique_indices], match_low_contrast=False)
        edges += [(unique_indices[first], unique_indices[second]) for first, second in pairs]
    copy_ids = get_component_ids(edges, len(paths))
    return [split_ids.tolist() for split_ids in np.split(copy_ids, np.cumsum([len(split) for split in splits])[:-1])]


def get_component_ids(edges: Sequence[tuple[int, int]], node_count: int) -> np.ndarray:
    """Return the connected component of each node of an undirected graph, shape (node_count,)."""
    graph = scipy.sparse.coo_array((np.ones(len(edges)), np.transpose(edges)), shape=(node_count, node_count))
    return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]


def _get_content_key(path: Path) -> str:
    return hash_file(path) if path.is_file() else str(path)


def _load_thumbnails(paths: Sequence[Path]) -> np.ndarray:
    """Return uint8 thumbnails, shape (len(paths), size, size, 3). The archive's CRC detects a corrupt cache entry."""
    keys = [_get_content_key(path) for path in paths]
    cache_path = get_cache_directory() / "thumbnails" / f"{hash_json(THUMBNAIL_SIZE, keys)[:32]}.npz"
    with (
        suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
        cache_path.open("rb") as file,
        np.lib.npyio.NpzFile(file) as archive,
    ):
        return archive["thumbnails"]

    def load_thumbnail_or_zeros(path: Path, key: str) -> np.ndarray:
        try:
            return load_thumbnail(path, key)
        except SasError:
            return np.zeros((THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), np.uint8)  # a uniform thumbnail matches nothing

    with ThreadPoolExecutor(DECODER_THREAD_COUNT) as executor:
        thumbnails = np.stack(list(executor.map(load_thumbnail_or_zeros, paths, keys)))
    buffer = BytesIO()
    np.savez(buffer, thumbnails=thumbnails)
    with suppress(OSError):  # the cache may be read-only
        write_atomically(cache_path, buffer.getvalue())
    return thumbnails
