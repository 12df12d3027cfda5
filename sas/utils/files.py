"""Atomic writes, directory locks, versioned JSON files, hashes and derived seeds."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sas.errors import SasError

FORMAT_VERSION = 1
RUN_INPUTS_FILE_NAME = "inputs.json"


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write `content` so that a reader sees either the old file or the complete new one, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with temporary_path.open("wb") as file:
            # A file name that is not UTF-8 is written as an escape, which JSON reads back unchanged.
            file.write(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    """Write `value` atomically as indented JSON. NaN and infinity raise `ValueError`."""
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_versioned_json(path: Path) -> dict[str, Any] | None:
    """Read a JSON object whose `format` is `FORMAT_VERSION`. Return None if the file does not exist."""
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        check_format_version(content, path)
    except (ValueError, AttributeError) as error:
        raise SasError(f"{path} is corrupt or was not written by sas. Give a new --out.") from error
    return content


def check_format_version(content: Mapping[str, Any], path: Path) -> None:
    """Raise unless `content`, which was read from `path`, has the format that this release reads."""
    if content.get("format") != FORMAT_VERSION:
        raise SasError(f"{path} has format {content.get('format')}, and this sas reads {FORMAT_VERSION}. Upgrade sas.")


def is_nonempty_path(path: Path) -> bool:
    """Return whether `path` is a file, or a directory with an entry that is not hidden."""
    return path.is_file() or any(path.glob("[!.]*"))


def is_run_directory(path: Path) -> bool:
    """Return whether `path` is the output directory of a run."""
    return (path / RUN_INPUTS_FILE_NAME).is_file()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and hold an exclusive lock on it. The operating system releases the lock of a dead process.

    A new directory is removed again if the caller raises before it has written a file.
    """
    is_new_directory = not directory.exists()
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise SasError(f"Another process is writing to {directory}. Wait for it, or give another --out.") from error
    with lock:
        try:
            yield
        except Exception:
            if is_new_directory and [path.name for path in directory.glob("*")] == [".lock"]:
                shutil.rmtree(directory, ignore_errors=True)
            raise


def hash_json(*values: object) -> str:
    """Return the SHA-256 of JSON-serializable `values`. It is independent of the host and of key order."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def derive_seed(*values: object) -> int:
    """Derive a 60-bit seed from JSON-serializable `values`. Different values give independent random sequences."""
    return int(hash_json(*values)[:15], 16)


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file's content. It is computed once per process, unless the file changes."""
    file_status = path.stat()
    return _hash_file_version(path, (file_status.st_ino, file_status.st_size, file_status.st_ctime_ns))


@cache
def _hash_file_version(path: Path, version: tuple[int, int, int]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
