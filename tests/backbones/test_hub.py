import json
import logging
import shutil
import socket

import pytest
import torch
from huggingface_hub import constants
from transformers.utils.logging import set_tqdm_hook

from sas.backbones import hub
from sas.backbones.loading import load_backbone
from sas.pseudo.segmentation import ForegroundSegmenter
from tests.conftest import CPU

COMMIT = "0123456789" * 4


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """A loopback hub that completes the TCP handshake and never responds, with an empty model cache."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"http://127.0.0.1:{server.getsockname()[1]}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        url_template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "HUB_TIMEOUT_SECONDS", 0.2)
        monkeypatch.setattr(hub, "HUB_RECHECK_INTERVAL_SECONDS", 10**12)
        hub._is_hub_responsive.cache_clear()  # a port number can recur
        yield server


def count_connections(server):
    server.setblocking(False)
    connection_count = 0
    try:
        while True:
            server.accept()[0].close()
            connection_count += 1
    except BlockingIOError:
        return connection_count


def copy_to_hub_cache(model_directory, cache_directory):
    repository_directory = cache_directory / "models--owner--model"
    shutil.copytree(model_directory, repository_directory / "snapshots" / COMMIT)
    (repository_directory / "refs").mkdir()
    (repository_directory / "refs" / "main").write_text(COMMIT)


@pytest.mark.parametrize(
    ("model_name", "name"),
    [
        ("clip", "owner/model"),
        ("clip", f"owner/model@{COMMIT}"),
        ("open_clip", "owner/model"),
        ("open_clip", "hf-hub:owner/model"),
    ],
)
def test_load_backbone_uses_cache_after_one_timeout(
    model_name, name, silent_hub, model_directory, tiny_backbone, tmp_path
):
    copy_to_hub_cache(model_directory(model_name), tmp_path / "hub")
    backbone = load_backbone(name, CPU)
    assert torch.equal(backbone.encode_texts(["cat"]), tiny_backbone(model_name).encode_texts(["cat"]))
    assert count_connections(silent_hub) == 1
    assert not constants.is_offline_mode()


def test_segmenter_uses_cache_after_one_timeout(silent_hub, model_directory, tmp_path):
    copy_to_hub_cache(model_directory("dino"), tmp_path / "hub")
    assert ForegroundSegmenter("owner/model", CPU).model.config.hidden_size == 16
    assert count_connections(silent_hub) == 1


def test_load_backbone_is_silent_and_restores_library_settings(model_directory, tmp_path, capfd, caplog, monkeypatch):
    directory = shutil.copytree(model_directory("siglip"), tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    config["text_config"]["bos_token_id"] = 987_654
    (directory / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    capfd.readouterr()

    load_backbone(str(directory), CPU)

    assert "Loading weights" not in capfd.readouterr().err
    assert "987654" not in caplog.text
    assert set_tqdm_hook(None) is None
    assert not logging.getLogger("transformers.configuration_utils").filters


def test_resolve_model_source_accepts_very_large_etag_timeout(httpserver, tmp_path, monkeypatch):
    headers = {"X-Repo-Commit": COMMIT, "ETag": '"abc"'}
    httpserver.expect_request("/owner/model/resolve/main/config.json").respond_with_data("{}", headers=headers)
    url_template = httpserver.url_for("/") + "{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", httpserver.url_for("/").rstrip("/"))
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    assert hub.resolve_model_source("owner/model", "backbone").revision == COMMIT
