"""The sweep file, and its expansion into jobs."""

import re
from collections.abc import Mapping, Sequence, Set
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import Field

from sas.config import drop_operational_keys
from sas.errors import SasError, format_suggestion
from sas.methods.method_files import get_method_file, resolve_method_file
from sas.pipeline.recipes import RECIPE_DIRECTORY, find_recipe, load_config_overrides, parse_overrides
from sas.settings import ConfigValues, Settings, flatten_dict, merge_dicts, read_yaml, validate_settings
from sas.utils.files import hash_json

# Command-line keys that replace a list of the sweep file, and the name of that list.
LIST_KEYS = {
    "datasets": "datasets",
    "targets": "targets",
    "methods": "methods",
    "method": "methods",
    "seeds": "seeds",
    "seed": "seeds",
    "variants": "variants",
}


class SweepConfig(Settings):
    """The schema of a sweep file. The field names are stored in sweep.json."""

    title: str = "Sweep"
    config: str | None = None  # the recipe that every run starts from
    datasets: list[str] = Field(min_length=1)  # relative to the data root, as are `targets`
    targets: list[str] = Field(default_factory=list)
    methods: list[str] = Field(["coop"], min_length=1)
    seeds: list[int] = Field([1, 2, 3], min_length=1)
    settings: ConfigValues = Field(default_factory=dict)  # of every run
    method_settings: dict[str, ConfigValues | None] = Field(default_factory=dict)  # settings by method
    variants: dict[str, ConfigValues | None] = Field({"": None}, min_length=1)  # settings by variant name
    published: str | None = None  # a table of third_party/published.yaml
    times: bool = False  # whether tables include training times


class Job(Settings):
    """One run of a sweep. The field names are stored in sweep.json."""

    variant: str
    dataset: str
    method: str
    seed: int
    data: Path  # the dataset's absolute path
    values: ConfigValues  # the overrides from the recipe, the sweep's `settings` and the variant
    method_values: ConfigValues = Field(default_factory=dict)  # those from `method_settings`, by dotted key
    shared: str  # hash of the settings that all cells of a table have in common
    command_index: int = 0  # the index of the last `sas sweep` command that listed this job

    @property
    def cell(self) -> tuple[str, str, str]:
        """The table cell of this job. The jobs of a cell differ by seed only."""
        return self.variant, self.dataset, self.method

    @property
    def overrides(self) -> ConfigValues:
        return merge_dicts(self.values, self.method_values)

    @property
    def name(self) -> str:
        return " ".join(filter(None, [*self.cell, f"seed {self.seed}"]))

    def get_cell_directory(self, sweep_path: Path) -> Path:
        """Return the parent directory of this cell's runs."""
        names = (self.variant, self.dataset, Path(self.method).name if get_method_file(self.method) else self.method)
        return sweep_path.joinpath(*(re.sub(r"[^\w.-]+", "-", name).strip("-.") for name in names))


def load_sweep_config(name: str, recipe: str | None, overrides: Sequence[str]) -> SweepConfig:
    """Read a sweep file and apply the command line to it.

    Args:
        name: The path of a sweep file, or the name of a built-in sweep.
        recipe: Replaces the file's `config`, unless it is None.
        overrides: `key=value` arguments. A key of `LIST_KEYS`, as in `seeds=1,2`, replaces that list. Any other key is
            a setting of every run, and overrides the file's `settings` and `method_settings`.

    Returns:
        The sweep, with nested `settings`, dotted `method_settings` and absolute paths of method files.
    """
    path = find_recipe(name, RECIPE_DIRECTORY / "sweeps")
    content = read_yaml(path)
    run_overrides = parse_overrides(overrides)
    file_methods = content.get("methods")
    method_directory = Path.cwd() if run_overrides.keys() & {"method", "methods"} else path.parent
    for key in [key for key in run_overrides if key in LIST_KEYS]:
        value = run_overrides.pop(key)
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value or []
        content[LIST_KEYS[key]] = _select_variants(content.get("variants") or {}, items) if key == "variants" else items
    if recipe:
        content["config"] = recipe
    elif isinstance(content.get("config"), str) and Path(content["config"]).suffix:
        content["config"] = str(path.parent / content["config"])
    sweep = validate_settings(SweepConfig, content, str(path))

    command_line_keys = flatten_dict(run_overrides).keys()
    _check_not_varied(sweep, command_line_keys, "the command line", "Select variants with variants=NAME,NAME.")
    listed_methods = [*sweep.methods, *(file_methods if isinstance(file_methods, list) else [])]
    method_settings = {}
    for method, settings in sweep.method_settings.items():
        if method not in listed_methods:
            suggestion = format_suggestion(method, map(str, listed_methods))
            raise SasError(f"method_settings in {path} names '{method}', which is not in `methods`. {suggestion}")
        flat_settings = flatten_dict(settings or {})
        _check_not_varied(sweep, flat_settings.keys(), f"method_settings of '{method}'", "Remove it from one of them.")
        if axis_keys := flat_settings.keys() & LIST_KEYS.keys():
            raise SasError(f"method_settings of '{method}' sets {min(axis_keys)}, which only the whole sweep can set.")
        method_settings[resolve_method_file(method, path.parent)] = {
            key: value for key, value in flat_settings.items() if key not in command_line_keys
        }
    resolved_fields = {
        "methods": [resolve_method_file(method, method_directory) for method in sweep.methods],
        "settings": merge_dicts(merge_dicts({}, sweep.settings), run_overrides),
        "method_settings": method_settings,
    }
    return sweep.model_copy(update=resolved_fields)


def expand_jobs(sweep: SweepConfig, data_root: Path) -> list[Job]:
    """List the sweep's jobs. Seeds vary slowest, so that an interrupted sweep has complete tables for some seeds."""
    common_settings = merge_dicts(sweep.settings, {"targets": [str(data_root / name) for name in sweep.targets]})
    common_hash = hash_json(drop_operational_keys(load_config_overrides(sweep.config, common_settings)))
    axes: list[Any] = [dict.fromkeys(axis) for axis in (sweep.seeds, sweep.datasets, sweep.methods, sweep.variants)]

    @cache
    def load_values(seed: int, method: str, variant: str) -> tuple[ConfigValues, ConfigValues]:
        """Return `Job.values` and `Job.method_values`, validated and with absolute paths."""
        settings = merge_dicts(common_settings, sweep.variants[variant] or {}) | {"method": method, "seed": seed}
        method_settings = sweep.method_settings.get(method) or {}
        overrides = flatten_dict(load_config_overrides(sweep.config, merge_dicts(settings, method_settings)))
        method_values = {key: value for key, value in overrides.items() if key in method_settings}
        return load_config_overrides(sweep.config, settings), method_values

    jobs = []
    for seed, dataset, method, variant in product(*axes):
        values, method_values = load_values(seed, method, variant)
        jobs.append(
            Job(
                variant=variant,
                dataset=dataset,
                method=method,
                seed=seed,
                data=(data_root / dataset).absolute(),
                values=values,
                method_values=method_values,
                shared=common_hash,
            )
        )
    return jobs


def _check_not_varied(sweep: SweepConfig, keys: Set[str], source: str, fix: str) -> None:
    """Raise if a variant sets one of the dotted `keys`, since one of the two values would be ignored."""
    for variant, settings in sweep.variants.items():
        if conflicting_keys := flatten_dict(settings or {}).keys() & keys:
            raise SasError(
                f"This sweep varies {min(conflicting_keys)} in the variant '{variant}', "
                f"so {source} cannot set it. {fix}"
            )


def _select_variants(variants: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    for name in names:
        if name not in variants:
            raise SasError(f"This sweep has no variant '{name}'. {format_suggestion(name, variants)}")
    return {name: variants[name] for name in names}
