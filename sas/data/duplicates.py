"""Thumbnail comparison, which recognizes an image after resizing, re-encoding, mirroring or quarter turns."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import batched
from pathlib import Path

import numpy as np
import scipy
from PIL import Image

from sas.data.images import DECODER_THREAD_COUNT, load_image
from sas.utils.files import hash_file

THUMBNAIL_SIZE = 16
THUMBNAIL_VALUE_COUNT = 3 * THUMBNAIL_SIZE**2
# Two thumbnails match if they differ by less than this fraction of their contrast, plus the error of JPEG compression.
RELATIVE_TOLERANCE = 0.1
JPEG_ERROR_LEVELS = 1.0
MIN_CONTRAST_LEVELS = 4.0  # images with less contrast, such as two tiles of open sea, match without being duplicates
QUERY_BATCH_SIZE = 1024


@lru_cache(maxsize=100_000)  # every run of a sweep compares the same images
def load_thumbnail(path: Path, content_hash: str) -> np.ndarray:
    """Return uint8 pixels of shape (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3). `content_hash` is only a cache key."""
    return np.asarray(load_image(path).resize((THUMBNAIL_SIZE, THUMBNAIL_SIZE), Image.Resampling.LANCZOS))


def load_thumbnails(paths: Sequence[Path]) -> np.ndarray:
    """Return uint8 pixels of shape (len(paths), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)."""
    with ThreadPoolExecutor(DECODER_THREAD_COUNT) as executor:
        thumbnails = list(executor.map(lambda path: load_thumbnail(path, hash_file(path)), paths))
    return np.array(thumbnails, dtype=np.uint8).reshape(len(paths), THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)


def find_matching_pairs(thumbnails: np.ndarray, match_low_contrast: bool) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of distinct matching `thumbnails`, without comparing all pairs.

    Scaled quadrant sums are an orthogonal projection, so their distance is a lower bound of the thumbnails' distance.
    A range query on them therefore finds every match.

    Args:
        thumbnails: The output of `load_thumbnails`.
        match_low_contrast: Whether low-contrast thumbnails can match. They do so only in their own orientation.
    """
    thresholds, low_contrast_mask = _compute_match_thresholds(thumbnails)
    indices = np.flatnonzero(~low_contrast_mask | match_low_contrast)
    tree = scipy.spatial.KDTree(_project_thumbnails(thumbnails)[indices])
    for orientation, queries in enumerate(_list_orientations(thumbnails)):
        query_indices = indices[~low_contrast_mask[indices]] if orientation else indices
        for batch in map(list, batched(query_indices.tolist(), QUERY_BATCH_SIZE, strict=False)):
            neighbors = tree.query_ball_point(_project_thumbnails(queries[batch]), np.sqrt(thresholds[batch]))
            for index, positions in zip(batch, neighbors, strict=True):
                candidates = indices[positions]
                if len(candidates := candidates[candidates != index]):
                    match_mask = _compute_distances(thumbnails[candidates], queries[index]) <= thresholds[index]
                    yield from ((index, match_index) for match_index in candidates[match_mask].tolist())


class DuplicateIndex:
    """Near-duplicate search for single images among a fixed list."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = paths
        self.thumbnails = load_thumbnails(paths)
        self.points = _project_thumbnails(self.thumbnails)
        self.thresholds, self.low_contrast_mask = _compute_match_thresholds(self.thumbnails)

    def find_matches(self, path: Path) -> list[Path]:
        """Return the indexed images that match the image at `path`."""
        match_mask = np.zeros(len(self.paths), dtype=bool)
        for orientation, query in enumerate(_list_orientations(load_thumbnails([path]))):
            candidate_mask = np.square(self.points - _project_thumbnails(query)).sum(axis=1) <= self.thresholds
            if orientation:
                candidate_mask &= ~self.low_contrast_mask
            distances = _compute_distances(self.thumbnails[candidate_mask], query[0])
            match_mask[candidate_mask] |= distances <= self.thresholds[candidate_mask]
        return [self.paths[index] for index in np.flatnonzero(match_mask).tolist()]


def _compute_match_thresholds(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each thumbnail's maximum squared distance to a match, and a mask of the low-contrast thumbnails."""
    batches = np.array_split(thumbnails, 1 + len(thumbnails) // QUERY_BATCH_SIZE)  # `var` allocates float64 copies
    contrast = np.concatenate([batch.var(axis=(1, 2)).sum(axis=1) for batch in batches]) * THUMBNAIL_SIZE**2
    thresholds = RELATIVE_TOLERANCE**2 * contrast + JPEG_ERROR_LEVELS**2 * THUMBNAIL_VALUE_COUNT
    return thresholds, contrast < MIN_CONTRAST_LEVELS**2 * THUMBNAIL_VALUE_COUNT


def _list_orientations(thumbnails: np.ndarray) -> list[np.ndarray]:
    """Return views of the 8 rotations and reflections of `thumbnails`, the identity first."""
    return [np.rot90(view, turns, axes=(1, 2)) for view in (thumbnails, thumbnails[:, :, ::-1]) for turns in range(4)]


def _project_thumbnails(thumbnails: np.ndarray) -> np.ndarray:
    """Return the scaled sums of each quadrant and channel, shape (len(thumbnails), 12)."""
    half_size = THUMBNAIL_SIZE // 2
    return thumbnails.reshape(-1, 2, half_size, 2, half_size, 3).sum(axis=(2, 4)).reshape(-1, 12) / half_size


def _compute_distances(thumbnails: np.ndarray, query: np.ndarray) -> np.ndarray:
    """Return the squared distance of each of `thumbnails` to the thumbnail `query`."""
    return np.square(thumbnails.astype(np.int32) - query).sum(axis=(1, 2, 3))
