"""Resolving recipe files and `key=value` overrides into a `RunConfig`."""

from collections.abc import Container, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt

from sas.config import DataConfig, RunConfig
from sas.errors import SasError, format_suggestion
from sas.methods.method_files import resolve_method_file
from sas.methods.registry import METHODS, check_method_name, find_builtin_ancestor, get_method_class
from sas.settings import ConfigValues, Settings, flatten_dict, merge_dicts, parse_yaml, read_yaml, validate_settings
from sas.training.schedule import Schedule
from sas.utils.files import is_run_directory

RECIPE_DIRECTORY = Path(__file__).parent.parent / "configs"
SECTION_KEYS = ("options", "train", "mllm", "probe", "pseudo", "shield", "evaluation", "data")
PATH_KEYS = ("attributes", "targets", "pseudo.corpus")
DATA_PATH_KEYS = ("data.class_names", "data.image_directory")
# The owner of a classifier has its training set, and the refit of a head gains from more images.
CLASSIFIER_DEFAULTS = {"shots": 64, "pseudo": {"crop_shots": 64}}
MODEL_KEYS = ("backbone", "classifier", "pseudo.object_model", "pseudo.diffusion.model")  # a hub name or a directory


def parse_overrides(pairs: Sequence[str]) -> ConfigValues:
    """Parse `key=value` arguments, whose keys may be dotted, into nested settings."""
    values: ConfigValues = {}
    for pair in pairs:
        key, separator, text = map(str.strip, pair.partition("="))
        if not separator or not key:
            raise SasError(f"Cannot read '{pair}'. Write settings as key=value, such as shots=4.")
        # Only lists and null are parsed as YAML, so that a template or a path needs no quotes.
        value = parse_yaml(text, f"'{pair}'") if text.startswith("[") or text in ("null", "") else text
        values = merge_dicts(values, {key: value})
    return values


def find_recipe(name: str, directory: Path = RECIPE_DIRECTORY) -> Path:
    """Return the path that `name` gives, or the path of the built-in recipe `name` in `directory`."""
    if Path(name).is_file() or Path(name).suffix:
        return Path(name)
    builtin_paths = {path.stem: path for path in sorted(directory.glob("*.yaml"))}
    if name not in builtin_paths:
        raise SasError(f"There is no recipe or file '{name}'. {format_suggestion(name, builtin_paths)}")
    return builtin_paths[name]


def read_recipe(name: str) -> ConfigValues:
    """Read a recipe by file or by name. A method's name selects its published schedule."""
    if name in METHODS:
        return {"method": name, "schedule": "published"}
    path = find_recipe(name)
    return _resolve_paths(merge_dicts({}, read_yaml(path)), path.parent)


def load_config_overrides(recipe: str | None, overrides: Sequence[str] | Mapping[str, Any]) -> ConfigValues:
    """Merge `overrides` over `recipe`, and validate all that needs neither a dataset nor a model.

    Returns:
        The settings that the user specified, with absolute paths and without defaults.
    """
    override_values = merge_dicts({}, overrides) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    values = merge_dicts(read_recipe(recipe) if recipe else {}, _resolve_paths(override_values, Path.cwd()))
    values = {key: value for key, value in values.items() if value is not None or key not in SECTION_KEYS}
    resolve_config(values)
    return values


def resolve_data_and_overrides(
    data_path: Path, recipe: str | None, overrides: Sequence[str] | Mapping[str, Any]
) -> tuple[Path, ConfigValues]:
    """Return the dataset's path and the user's settings. A run directory as `data_path` supplies its stored ones."""
    values = load_config_overrides(recipe, overrides)
    if not is_run_directory(data_path):
        return data_path, values
    from sas.runs.directory import RunDirectory  # it imports torch

    stored_data_path, stored_values = RunDirectory(data_path).read_stored_config()
    return stored_data_path, merge_dicts(stored_values, values)


class RecipeLayer(Settings):
    train: ConfigValues = Field(default_factory=dict)
    options: ConfigValues = Field(default_factory=dict)


class ScheduleRecipe(RecipeLayer):
    datasets: dict[str, RecipeLayer] = Field(default_factory=dict)


class ShortRecipe(ScheduleRecipe):
    min_epochs: NonNegativeInt | None = None  # None: the inherited value


class MethodRecipes(Settings):
    """The schema of a file in `configs/methods/` and of `Method.recipes`."""

    short: ShortRecipe = ShortRecipe()
    published: ScheduleRecipe = ScheduleRecipe()
    transfer: RecipeLayer = RecipeLayer()

    def select_layers(self, config: RunConfig, dataset_name: str) -> list[RecipeLayer]:
        """Return the layers for the schedule, the protocol and `dataset_name`, lowest precedence first."""
        recipe = self.published if config.schedule == "published" else self.short
        layers = [recipe, recipe.datasets.get(dataset_name, RecipeLayer())]
        return [*layers, self.transfer] if (config.schedule, config.protocol) == ("published", "transfer") else layers

    def remove_other_options(self, option_names: Container[str]) -> None:
        """Keep only the options in `option_names`: a subclass may define `Options` without its parent's fields."""
        for recipe in (self.short, self.published):
            for layer in (recipe, *recipe.datasets.values(), self.transfer):
                for name in [name for name in layer.options if name not in option_names]:
                    del layer.options[name]


def resolve_config(values: Mapping[str, Any], dataset_name: str = "", shot_count: int = 0) -> RunConfig:
    """Merge `values` over the method's recipes.

    Unless `values` sets the training length, a short schedule's `train.max_steps` is raised to the recipe's
    `min_epochs` over `shot_count` training images. The returned config therefore holds the actual step count.
    """
    selection = {
        key: values[key] for key in ("method", "classifier", "schedule", "protocol", "targets") if key in values
    }
    config = validate_settings(RunConfig, selection, "the settings")
    check_method_name(config.method)
    recipes = _load_method_recipes(config.method)
    layers = [
        layer.model_dump(include={"train", "options"})
        for recipe in recipes
        for layer in recipe.select_layers(config, dataset_name)
    ]
    if config.classifier is not None:
        layers.append(CLASSIFIER_DEFAULTS)
    config = validate_settings(RunConfig, reduce(_apply_layer, [*layers, values], ConfigValues()), "the settings")
    if config.schedule == "published" or config.train.epochs or "train.max_steps" in flatten_dict(values):
        return config
    min_epochs = next(recipe.short.min_epochs for recipe in reversed(recipes) if recipe.short.min_epochs is not None)
    schedule = Schedule(config.train, shot_count, config.seed)
    max_steps = max(schedule.steps, min_epochs * schedule.steps_per_epoch)
    return config.model_copy(update={"train": config.train.model_copy(update={"max_steps": max_steps})})


def _apply_layer(base: ConfigValues, layer: Mapping[str, Any]) -> ConfigValues:
    """Merge `layer` over `base`. Setting `train.epochs` clears the base's `train.max_steps`, which would cap it."""
    if flatten_dict(layer).get("train.epochs"):
        base = merge_dicts(base, {"train.max_steps": None})
    return merge_dicts(base, layer)


def _read_recipe_file(name: str) -> MethodRecipes:
    path = RECIPE_DIRECTORY / "methods" / f"{name}.yaml"
    return validate_settings(MethodRecipes, read_yaml(path), str(path))


def _load_method_recipes(method_name: str) -> list[MethodRecipes]:
    """Return the shared recipes, then those of the nearest built-in ancestor, then those of each user class.

    Only a user's method is imported, so the settings of a built-in method are validated without torch.
    """
    shared_recipes = _read_recipe_file("_shared")
    if method_name in METHODS:
        return [shared_recipes, _read_recipe_file(method_name)]
    method_class = get_method_class(method_name)
    recipes = [shared_recipes]
    if parent_name := find_builtin_ancestor(method_class):
        recipes.append(_read_recipe_file(parent_name))
        recipes[-1].remove_other_options(method_class.Options.model_fields)
    for base in reversed(method_class.__mro__):
        if "recipes" in vars(base):
            recipes.append(validate_settings(MethodRecipes, vars(base)["recipes"], f"{base.__name__}.recipes"))
    return recipes


def get_data_config(values: Mapping[str, Any]) -> DataConfig:
    """Return the `data.*` settings of `values`, which are needed before the rest can be resolved."""
    return validate_settings(DataConfig, values.get("data") or {}, "the settings", "data.")


def _resolve_paths(values: ConfigValues, base_directory: Path) -> ConfigValues:
    """Make the paths in `values` absolute. A model's name is a path only if that directory exists."""

    def resolve_path(value: Any) -> Any:
        if isinstance(value, list):
            return [resolve_path(item) for item in value]
        return str((base_directory / Path(value).expanduser()).resolve()) if isinstance(value, str | Path) else value

    flat_values = flatten_dict(values)
    paths = {key: resolve_path(flat_values[key]) for key in PATH_KEYS if key in flat_values}
    for key in MODEL_KEYS:
        if (path := resolve_path(flat_values.get(key))) and Path(str(path)).is_dir():
            paths[key] = path
    if isinstance(values.get("method"), str):
        paths["method"] = resolve_method_file(values["method"], base_directory)
    for key in DATA_PATH_KEYS:  # one that does not exist here is relative to the dataset
        if (path := resolve_path(flat_values.get(key))) and Path(str(path)).exists():
            paths[key] = path
    return merge_dicts(values, paths)
