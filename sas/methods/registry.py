"""Lookup of method classes by name. Importing this module imports no method."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING

from sas.config import CLASSIFIER_METHOD
from sas.errors import SasError, format_suggestion, get_error_summary
from sas.methods.method_files import get_method_file, import_method_file

if TYPE_CHECKING:
    from sas.methods.method import Method

# Method name to class name. The class is defined in `sas.methods.<method name>`.
METHODS = {
    "zero_shot": "ZeroShot",
    "coop": "CoOp",
    "cocoop": "CoCoOp",
    "kgcoop": "KgCoOp",
    "maple": "MaPLe",
    "promptsrc": "PromptSRC",
    "lasp": "Lasp",
    "tcp": "Tcp",
    "cpl": "Cpl",
    "argue": "ArGue",
    "map": "Map",
    "clip_adapter": "ClipAdapter",
    "tip_adapter": "TipAdapter",
    "tip_adapter_f": "TipAdapterF",
    "clip_lora": "ClipLora",
    "mmrlpp": "MmrlPlusPlus",
}


def check_method_name(name: str) -> None:
    """Raise `SasError` unless `name` is a built-in method or has the form of an import path."""
    if name not in (*METHODS, CLASSIFIER_METHOD) and ":" not in name:
        raise SasError(
            f"Unknown method '{name}'. {format_suggestion(name, METHODS)} "
            "For a custom method, use method=path/to/file.py:Class or method=package.module:Class."
        )


def get_method_class(name: str) -> type[Method]:
    """Import the class of a built-in method, of `path/to/file.py:Class` or of `package.module:Class`."""
    from sas.methods.method import Method

    check_method_name(name)
    if name == CLASSIFIER_METHOD:
        return resolve_name("sas.methods.linear_head:LinearHead")
    if name in METHODS:
        return resolve_name(f"sas.methods.{name}:{METHODS[name]}")
    try:
        path = get_method_file(name)
        method_class = getattr(import_method_file(path), name.rpartition(":")[2]) if path else resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise SasError(
            f"Cannot import the method '{name}' ({get_error_summary(error)}). "
            "Check the name. For a module that is neither installed nor on PYTHONPATH, use path/to/file.py:Class."
        ) from error
    if not (isinstance(method_class, type) and issubclass(method_class, Method)):
        raise SasError(f"method='{name}' is not a subclass of sas.Method. Derive the class from sas.Method.")
    return method_class


def find_builtin_ancestor(method_class: type[Method]) -> str | None:
    """Return the name of the first built-in method in the method resolution order of `method_class`, or None."""
    names = {(f"sas.methods.{name}", class_name): name for name, class_name in METHODS.items()}
    keys = ((base.__module__, base.__name__) for base in method_class.__mro__)
    return next((names[key] for key in keys if key in names), None)
