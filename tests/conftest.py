import os
from functools import cache

import pytest
import torch

from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone
from sas.data.loading import load_dataset
from sas.pipeline import weights
from sas.pipeline.context import prepare_run
from sas.pipeline.recipes import get_data_config, load_config_overrides
from sas.pipeline.run import run_pipeline
from tests import tiny_models
from tests.benchmark_trees import save_coop_root
from tests.images import save_class_directories

# All tests except test_cuda.py compare with exact CPU results, in this process and its children.
if not os.environ.get("SAS_TEST_CUDA"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
ATTRIBUTES = "apple: {spurious: [snow, table], core: [stalk]}\nplum: {spurious: [snow], non_core: [moss]}\n"
CPU = Hardware(torch.device("cpu"), "fp32")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path_factory, monkeypatch):
    directory = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("SAS_CACHE_DIR", str(directory))
    return directory


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    """`model_directory("clip")` is the directory of a tiny model; see `tiny_models` for the names."""
    return cache(lambda name: tiny_models.save_tiny_model(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def tiny_backbone(model_directory):
    return cache(lambda name="clip": load_backbone(str(model_directory(name)), CPU))


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """Three classes that differ in color, with train, val and test directories. Tests share it: do not modify it."""
    root = tmp_path_factory.mktemp("images")
    for seed, (split, count) in enumerate([("train", 6), ("val", 2), ("test", 4)]):
        save_class_directories(root / split, count, seed)
    return root


@pytest.fixture(scope="session")
def dataset(image_directory):
    return load_dataset(image_directory)


@pytest.fixture(scope="session")
def httpserver_listen_address():
    return "127.0.0.1", 0


@pytest.fixture(scope="session")
def coop_root(tmp_path_factory):
    """Miniature benchmarks in the CoOp layout. Tests share it: do not modify it."""
    return save_coop_root(tmp_path_factory.mktemp("benchmarks"))


@pytest.fixture
def settings(model_directory, tmp_path):
    """The settings of a quick run. Pseudo-image filters are off, because random weights would reject every image."""
    (tmp_path / "mine.yaml").write_text(ATTRIBUTES)
    return {
        "backbone": str(model_directory("clip")),
        "precision": "fp32",
        "shots": 4,
        "attributes": str(tmp_path / "mine.yaml"),
        "train.max_steps": 5,
        "pseudo.object_model": str(model_directory("dino")),
        "pseudo.gate": False,
        "shield.stand_down": False,
        "pseudo.images": 3,
        "shield.weight": 1.0,
        "evaluation.saliency_classes": 1,
    }


@pytest.fixture
def run(settings, image_directory, tmp_path):
    """Return a function that runs the pipeline with `settings` and returns the content of results.json."""

    def run_with_overrides(changes=None, out="run", data=image_directory, recipe=None, until="eval"):
        values = load_config_overrides(recipe, settings | (changes or {}))
        results = run_pipeline(prepare_run(load_dataset(data, get_data_config(values)), tmp_path / out, values), until)
        return results and results.to_json()

    return run_with_overrides


@pytest.fixture
def forced_head_refit(monkeypatch):
    """Refit every classifier. One with random weights does not rely on backgrounds, so it would stay unchanged."""
    monkeypatch.setattr("sas.pipeline.pseudo.relies_on_backgrounds", lambda *arguments: True)


@pytest.fixture
def training_calls(monkeypatch):
    """The arguments of each call of the training loop."""
    calls = []
    train_method = weights.train_method
    monkeypatch.setattr(weights, "train_method", lambda *arguments: calls.append(arguments) or train_method(*arguments))
    return calls
