from importlib.resources import files

import pytest

from sas.config import TrainConfig
from sas.data.benchmarks.registry import BENCHMARKS
from sas.methods.registry import METHODS, get_method_class
from sas.pipeline.recipes import resolve_config
from sas.settings import read_yaml

DATASET_NAMES = {"ImageNet", "FGVCAircraft", *(benchmark.name for benchmark in BENCHMARKS)}


def read_recipes(name):
    return read_yaml(files("sas") / "configs" / "methods" / f"{name}.yaml")


@pytest.mark.parametrize("name", METHODS)
def test_recipe_layers_are_valid(name):
    recipes = read_recipes(name)
    options_class = get_method_class(name).Options
    assert {"short", "published"} <= recipes.keys() <= {"short", "published", "transfer"}
    published = recipes["published"]
    dataset_layers = published.pop("datasets", {})
    assert dataset_layers.keys() <= DATASET_NAMES
    base_train_values = read_recipes("_shared")["published"]["train"] | published.get("train", {})
    for layer in (published, recipes.get("transfer", {}), *dataset_layers.values()):
        assert layer.keys() <= {"train", "options"}
        TrainConfig(**base_train_values | layer.get("train", {}))
        options_class(**published.get("options", {}) | layer.get("options", {}))
    TrainConfig(**recipes["short"].get("train", {}))


@pytest.mark.parametrize("schedule", ["short", "published"])
@pytest.mark.parametrize("name", METHODS)
def test_unseen_class_names_are_used_only_by_published_lasp_and_argue(name, schedule):
    method_class = get_method_class(name)
    options = method_class.Options(**read_recipes(name)[schedule].get("options", {}))
    expected = schedule == "published" and name in ("lasp", "argue")
    assert method_class.uses_unseen_class_names(options.model_dump()) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    {
        "coop": ("sgd", 2e-3, 5e-4, 32, 200),
        "cocoop": ("sgd", 2e-3, 5e-4, 1, 10),
        "kgcoop": ("sgd", 2e-3, 5e-4, 128, 100),
        "maple": ("sgd", 3.5e-3, 5e-4, 4, 5),
        "promptsrc": ("sgd", 2.5e-3, 5e-4, 4, 20),
        "lasp": ("sgd", 0.032, 5e-4, 32, 25),
        "tcp": ("adam", 2e-3, 5e-4, 32, 50),
        "cpl": ("adamw", 1e-3, 5e-4, 256, 50),
        "argue": ("sgd", 0.032, 5e-4, 32, 25),
        "map": ("sgd", 2e-3, 5e-4, 16, 20),
        "clip_adapter": ("sgd", 2e-3, 5e-4, 32, 200),
        "tip_adapter_f": ("adamw", 1e-3, 1e-2, 256, 20),
        "clip_lora": ("adamw", 2e-4, 1e-2, 32, None),
        "mmrlpp": ("adamw", 1e-3, 5e-4, 4, 10),
    }.items(),
)
def test_published_recipe_resolves_to_paper_values(name, expected):
    train = resolve_config({"method": name, "schedule": "published"}).train
    assert (train.optimiser, train.learning_rate, train.weight_decay, train.batch_size, train.epochs) == expected
