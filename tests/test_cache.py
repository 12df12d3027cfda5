import os
import time

import pytest

from sas.cache import enforce_cache_limit, prune_cache
from sas.errors import SasError


def test_prune_cache_preserves_responses_recent_entries_and_foreign_files(cache_directory):
    name = "0" * 32
    age_days_by_path = {
        f"answers/x/{name}.json": 9,
        f"embeddings/{name}.sqlite": 0,
        "trained/user_file.txt": 9,
        f"pictures/{name}.png": 8,
    }
    for relative_path, days in age_days_by_path.items():
        (cache_directory / relative_path).parent.mkdir(parents=True)
        (cache_directory / relative_path).write_bytes(b"12345")
        os.utime(cache_directory / relative_path, (time.time() - days * 86400,) * 2)
    assert prune_cache(15) == (0, 15)
    assert prune_cache(0) == (5, 10)
    assert [relative_path for relative_path in age_days_by_path if not (cache_directory / relative_path).exists()] == [
        f"pictures/{name}.png"
    ]


def test_enforce_cache_limit_evicts_the_oldest_entries(cache_directory, monkeypatch):
    paths = [cache_directory / "pictures" / f"{digit * 32}.jpg" for digit in "012"]
    paths[0].parent.mkdir()
    for days, path in zip((30, 20, 1), paths, strict=True):
        path.write_bytes(b"0" * 1000)
        os.utime(path, (time.time() - days * 86400,) * 2)
    monkeypatch.setenv("SAS_CACHE_GB", "2e-6")
    enforce_cache_limit()
    assert [path.exists() for path in paths] == [False, True, True]
    monkeypatch.setenv("SAS_CACHE_GB", "lots")
    with pytest.raises(SasError, match="SAS_CACHE_GB"):
        enforce_cache_limit()
