import shutil
import sqlite3

import pytest
import torch
from safetensors.torch import load_file, save_file

from sas.backbones.loading import load_backbone
from sas.data.images import View
from tests.conftest import CPU
from tests.images import save_image


def test_embedding_cache_is_keyed_by_content(tiny_backbone, tmp_path, monkeypatch):
    backbone = tiny_backbone()
    image_path = save_image(tmp_path / "a.png")
    first = backbone.embed_images([View(image_path)])
    with monkeypatch.context() as patch:
        patch.setattr(backbone, "encode_images", None)
        assert torch.equal(backbone.embed_images([View(shutil.copy(image_path, tmp_path / "b.png"))]), first)
    assert not torch.allclose(backbone.embed_images([View(image_path, flipped=True)]), first)
    assert not torch.allclose(backbone.embed_images([View(save_image(image_path, seed=1))]), first)


@pytest.mark.parametrize(
    ("name", "file_name"), [("clip", "model.safetensors"), ("open_clip", "open_clip_model.safetensors")]
)
def test_embedding_cache_misses_after_weights_change(name, file_name, model_directory, tmp_path):
    directory = shutil.copytree(model_directory(name), tmp_path / "model")
    before = load_backbone(str(directory), CPU).embed_texts(["cat"])
    save_file(
        {key: 2 * value for key, value in load_file(directory / file_name).items()},
        directory / file_name,
        {"format": "pt"},
    )
    assert not torch.allclose(load_backbone(str(directory), CPU).embed_texts(["cat"]), before)


def test_embedding_cache_recomputes_corrupt_entries(tiny_backbone):
    backbone = tiny_backbone()
    first = backbone.embed_texts(["cat"])
    with sqlite3.connect(backbone.cache.path) as database:
        database.execute("UPDATE embeddings SET value = zeroblob(96)")
    assert torch.equal(backbone.embed_texts(["cat"]), first)
    backbone.cache.path.write_bytes(b"not a database" * 100)
    assert torch.equal(backbone.embed_texts(["cat"]), first)


def test_embedding_cache_reads_all_keys_in_one_transaction(tiny_backbone, monkeypatch):
    backbone = tiny_backbone()
    texts = [f"class {index}" for index in range(20)]
    backbone.embed_texts(texts)
    selects_in_transaction = []
    connect = sqlite3.connect

    def connect_with_trace(*arguments, **options):
        database = connect(*arguments, **options)

        def record_select(statement):
            if statement.startswith("SELECT"):
                selects_in_transaction.append(database.in_transaction)

        database.set_trace_callback(record_select)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_with_trace)
    backbone.embed_texts(texts)
    assert selects_in_transaction == [True] * len(texts)
