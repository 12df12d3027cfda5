"""A content-addressed embedding cache: one SQLite file per model, shared by concurrent runs."""

import sqlite3
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from sas.cache import compute_missing, get_cache_directory
from sas.distributed import SINGLE_PROCESS, DistributedContext
from sas.errors import SasError
from sas.utils.progress import track_progress


class EmbeddingCache:
    def __init__(self, fingerprint: str) -> None:
        self.path = get_cache_directory() / "embeddings" / f"{fingerprint[:32]}.sqlite"

    def embed[Item](
        self,
        items: Sequence[Item],
        keys: Sequence[str],
        encode_batches: Callable[[list[Item]], Iterable[Tensor]],
        description: str,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> Tensor:
        """Return features (items, dimension) on the CPU, computing and storing the uncached ones.

        Args:
            items: The images or token sequences.
            keys: The cache key of each item.
            encode_batches: Receives all uncached items, so that it can prefetch, and yields their features in order.
                Each batch is stored when it is yielded, so an interrupted call loses one batch at most.
            description: The label of the progress bar.
            distributed: The processes that share the uncached items.
        """
        items_by_key = dict(zip(keys, items, strict=True))

        @torch.no_grad()
        def compute(missing_keys: Sequence[str]) -> dict[str, np.ndarray]:
            computed: dict[str, np.ndarray] = {}
            with track_progress(description, len(missing_keys)) as advance:
                for features in encode_batches([items_by_key[key] for key in missing_keys]):
                    computed |= self.write_batch(missing_keys[len(computed) : len(computed) + len(features)], features)
                    advance(len(features))
            return computed

        features_by_key = self.read(keys)
        features_by_key |= compute_missing(
            [key for key in items_by_key if key not in features_by_key], compute, self.write, distributed
        )
        return torch.from_numpy(np.stack([features_by_key[key] for key in keys]))

    def read(self, keys: Iterable[str]) -> dict[str, np.ndarray]:
        """Return the stored features of `keys`, omitting missing and corrupt entries."""
        query = "SELECT key, value, checksum FROM embeddings WHERE key = ?"
        unique_keys = dict.fromkeys(keys)  # in write order, so that a large file is read sequentially
        rows = self._run_transaction(
            lambda database: [row for key in unique_keys for row in database.execute(query, (key,))]
        )
        return {key: np.frombuffer(value, np.float32) for key, value, checksum in rows if zlib.crc32(value) == checksum}

    def write_batch(self, keys: Sequence[str], features: Tensor) -> dict[str, np.ndarray]:
        """Validate and store newly computed `features` (keys, dimension), and return them by key."""
        values = features.cpu().numpy()
        if not np.isfinite(values).all():
            raise SasError("The backbone returned features that are not finite. Try precision=fp32.")
        features_by_key = dict(zip(keys, values, strict=True))
        self.write(features_by_key)
        return features_by_key

    def write(self, features: Mapping[str, np.ndarray]) -> None:
        rows = [(key, value.tobytes(), zlib.crc32(value.tobytes())) for key, value in features.items()]
        self._run_transaction(
            lambda database: database.executemany("REPLACE INTO embeddings VALUES (?, ?, ?)", rows).fetchall()
        )

    def _run_transaction(self, operation: Callable[[sqlite3.Connection], list]) -> list:
        """Run `operation` in one transaction. A cache that cannot be written behaves as an empty one."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()  # eviction is by modification time
        except OSError:
            return []
        try:
            with closing(sqlite3.connect(self.path, timeout=600)) as database, database:
                database.execute("PRAGMA synchronous = OFF")  # what a power failure corrupts is detected and recomputed
                database.execute("CREATE TABLE IF NOT EXISTS embeddings (key TEXT PRIMARY KEY, value BLOB, checksum)")
                # Outside a transaction, every SELECT takes file locks, which are network calls on NFS.
                database.execute("BEGIN")
                return operation(database)
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise SasError(f"Cannot use {self.path} ({error}). Free some space, or set SAS_CACHE_DIR.") from error
            self.path.unlink(missing_ok=True)  # every entry can be recomputed
            return self._run_transaction(operation)
