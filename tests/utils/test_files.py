import errno
import os

import pytest

from sas.utils.files import write_atomically


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_write_atomically_preserves_the_old_file_when_interrupted(failure, tmp_path, monkeypatch):
    def raise_failure(descriptor):
        raise failure

    write_atomically(tmp_path / "results.json", "old")
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        write_atomically(tmp_path / "results.json", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
