"""Construction of methods, and queries on their classes."""

import torch

from sas.backbones.backbone import Backbone
from sas.config import RunConfig
from sas.data.classes import LabelSpace
from sas.methods.method import Method
from sas.methods.method_files import get_method_file, import_method_file
from sas.methods.registry import get_method_class
from sas.settings import validate_settings
from sas.utils.files import derive_seed


def build_method(name: str, options: dict, backbone: Backbone, classes: LabelSpace, seed: int = 0) -> Method:
    """Create an untrained method on the backbone's device.

    Args:
        name: A built-in method name or an import path.
        options: Values for the method's `Options`.
        backbone: The frozen vision-language model.
        classes: The training classes.
        seed: Determines the initial weights.
    """
    method_class = get_method_class(name)
    torch.manual_seed(derive_seed(seed, "initial weights"))
    validated_options = validate_settings(method_class.Options, options, f"the options of {name}", "options.")
    return method_class(backbone, classes, validated_options).to(backbone.device)


def fill_default_options(config: RunConfig) -> RunConfig:
    """Return a copy of `config` whose `options` also contain the method's default values."""
    options = validate_settings(get_method_class(config.method).Options, config.options, "the settings", "options.")
    return config.model_copy(update={"options": options.model_dump(mode="json")})


def selects_on_validation(method_name: str) -> bool:
    """Return whether the method reads validation shots, which only `Method.finish` receives."""
    return get_method_class(method_name).finish is not Method.finish


def get_method_modules(method_name: str) -> list[str]:
    """Return the modules that define the method's class and its base classes, and the module that its name gives."""
    modules = [base.__module__ for base in get_method_class(method_name).__mro__ if issubclass(base, Method)]
    if path := get_method_file(method_name):
        return [*modules, import_method_file(path).__name__]
    return [*modules, method_name.partition(":")[0]] if ":" in method_name else modules
