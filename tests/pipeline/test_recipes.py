import subprocess
import sys
from collections import Counter
from itertools import product
from typing import ClassVar

import pytest

from sas.data.benchmarks.registry import BENCHMARKS
from sas.data.loading import load_dataset
from sas.errors import SasError
from sas.methods.building import fill_default_options
from sas.methods.coop import CoOp
from sas.methods.maple import MaPLe
from sas.methods.method import Method
from sas.methods.registry import METHODS
from sas.methods.tcp import Tcp
from sas.pipeline.context import plan_run
from sas.pipeline.recipes import RECIPE_DIRECTORY, load_config_overrides, resolve_config
from sas.training.schedule import Schedule


def load_config(*pairs, recipe=None, dataset=""):
    return resolve_config(load_config_overrides(recipe, pairs), dataset)


def test_overrides_take_precedence_over_file_and_method_recipe(tmp_path):
    text = "\ufeffschedule: published\r\nshots: all\r\ntrain:\r\n  learning_rate: 1e-3\r\n  epochs: 7\r\n"
    text += "shield:\r\nattributes: a.yaml"
    (tmp_path / "mine.yaml").write_bytes(text.encode())
    resolved = load_config("train.epochs=9", "template={}: a sketch", recipe=str(tmp_path / "mine.yaml"))
    assert (resolved.train.optimiser, resolved.train.learning_rate, resolved.train.epochs) == ("sgd", 0.001, 9)
    assert (resolved.shots, resolved.template, resolved.attributes) == ("all", "{}: a sketch", tmp_path / "a.yaml")


def test_published_recipe_depends_on_dataset_and_protocol():
    assert load_config(recipe="lasp", dataset="EuroSAT").train.epochs == 300
    assert load_config("protocol=transfer", "targets=[a]", recipe="maple", dataset="ImageNet").train.epochs == 2


def test_explicit_epochs_clear_the_step_limit():
    assert load_config("train.epochs=200").train.max_steps is None


@pytest.mark.parametrize("recipe", [*METHODS, *(path.stem for path in RECIPE_DIRECTORY.glob("*.yaml"))])
def test_builtin_recipe_resolves_for_every_dataset(recipe):
    is_published = recipe in METHODS or recipe.startswith("paper")
    for pairs, benchmark in product([[], ["protocol=transfer", "targets=[a]"]], BENCHMARKS[:11]):
        config = fill_default_options(load_config(*pairs, recipe=recipe, dataset=benchmark.name))
        assert config.method == (recipe if recipe in METHODS else "coop")
        # The default of `views` is 3, and only the published recipes replace it with fresh crops.
        assert (config.train.views is None) is is_published


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("shot=4", "Did you mean 'shots'"),
        ("train.max_step=4", "Did you mean 'train.max_steps'"),
        ("max_steps=4", "Did you mean 'train.max_steps'"),
        ("shots=0", "positive whole number, or all"),
        ("method=cocop", "Did you mean 'cocoop'"),
        ("shield.weight=nan", "finite"),
        ("pseudo.corpus=images", "source=retrieval"),
        ("shots", "key=value"),
        ("seed=one", "'seed'.*got 'one'"),
    ],
)
def test_invalid_override_names_the_cause(pair, message):
    with pytest.raises(SasError, match=message):
        load_config(pair)


@pytest.mark.parametrize("method", METHODS)
def test_short_schedule_samples_every_image_several_times(method):
    shot_count = 2_003
    schedule = Schedule(resolve_config({"method": method}, "", shot_count).train, shot_count, seed=1)
    counts = Counter(index for step in range(schedule.steps) for index in schedule.get_batch_indices(step))
    assert min(counts[index] for index in range(shot_count)) >= 5


@pytest.mark.parametrize(
    ("overrides", "shot_count", "expected_steps"),
    [
        ([], 32, 50),
        ([], 383, 50),
        ([], 20_000, 3_120),
        (["train.batch_size=200"], 20_000, 1_000),
        (["train.epochs=null"], 20_000, 3_120),
        (["train.max_steps=50"], 20_000, 50),
        (["train.epochs=2"], 20_000, 624),
        (["train.epochs=2", "train.max_steps=7"], 20_000, 7),
        (["method=clip_lora", "schedule=published"], 200_000, 8_000),
    ],
)
def test_only_the_default_length_follows_the_shot_count(overrides, shot_count, expected_steps):
    resolved = resolve_config(load_config_overrides(None, overrides), "", shot_count)
    assert Schedule(resolved.train, shot_count, seed=1).steps == expected_steps
    assert resolve_config(resolved.model_dump(mode="json"), "", 10 * shot_count) == resolved


class TcpSubclass(Tcp):
    pass


class MaPLeWithoutDepth(MaPLe):
    Options = CoOp.Options


class LongCoOp(CoOp):
    recipes: ClassVar = {
        "short": {"train": {"learning_rate": 0.01}, "min_epochs": 20},
        "published": {"train": {"epochs": 400}, "datasets": {"EuroSAT": {"options": {"context_length": 2}}}},
    }


class SmallBatchCoOp(LongCoOp):
    recipes: ClassVar = {"short": {"train": {"batch_size": 10}}}


class EpochMethod(Method):
    recipes: ClassVar = {"short": {"train": {"epochs": 3}}}


class MistypedRecipes(CoOp):
    recipes: ClassVar = {"publishd": {}}


@pytest.mark.parametrize(
    "overrides", [[], ["schedule=published"], ["schedule=published", "protocol=transfer", "targets=[a]"]]
)
def test_subclass_inherits_the_recipes_of_its_nearest_builtin_ancestor(overrides):
    parent = load_config("method=tcp", *overrides, dataset="Food101")
    subclass = load_config(f"method={__name__}:TcpSubclass", *overrides, dataset="Food101")
    assert (subclass.train, subclass.options) == (parent.train, parent.options)


def test_subclass_does_not_inherit_options_that_it_lacks():
    resolved = load_config(f"method={__name__}:MaPLeWithoutDepth", "schedule=published")
    assert (resolved.options, resolved.train.epochs) == ({}, 5)


def test_declared_recipes_merge_over_inherited_recipes():
    values = {"method": f"{__name__}:SmallBatchCoOp"}
    short = resolve_config(values, "", 1_000).train
    assert (short.learning_rate, short.batch_size, short.max_steps) == (0.01, 10, 2_000)
    published = resolve_config(values | {"schedule": "published"}, "EuroSAT")
    assert (published.train.batch_size, published.train.epochs, published.options) == (32, 400, {"context_length": 2})
    assert resolve_config(values | {"train": {"learning_rate": 0.5}}).train.learning_rate == 0.5


def test_declared_epochs_are_not_truncated_by_max_steps():
    train_config = resolve_config({"method": f"{__name__}:EpochMethod"}, "", 6_400).train
    assert Schedule(train_config, 6_400, seed=1).steps == 300


def test_unknown_recipe_section_is_reported():
    with pytest.raises(SasError, match=r"'publishd' in MistypedRecipes\.recipes\. Did you mean 'published'"):
        load_config(f"method={__name__}:MistypedRecipes")


def test_unknown_key_of_a_builtin_method_fails_without_importing_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "from sas.pipeline.recipes import load_config_overrides\n"
        "load_config_overrides(None, ['method=maple', 'shot=4'])"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert "Did you mean 'shots'" in result.stderr


def test_run_derives_its_step_count_from_its_shots(image_directory):
    config, task = plan_run(
        load_dataset(image_directory), load_config_overrides(None, ["shots=all", "train.batch_size=1"])
    )
    assert config.train.max_steps == 10 * len(task.training.shots) > 50
