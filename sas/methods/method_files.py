"""Import of a custom method from a file: `method=path/to/file.py:Class`."""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from sas.code_version import collect_modules
from sas.errors import SasError
from sas.utils.files import hash_json


def get_method_file(method_name: str) -> Path | None:
    """Return the path in `path/to/file.py:Class`, or None for a built-in name or an import path."""
    location = method_name.rpartition(":")[0]
    return Path(location) if location.endswith(".py") else None


def resolve_method_file(method_name: str, base_directory: Path) -> str:
    """Make the path in `path/to/file.py:Class` absolute. Any other method name is returned unchanged."""
    if (path := get_method_file(method_name)) is None:
        return method_name
    return f"{(base_directory / path.expanduser()).resolve()}:{method_name.rpartition(':')[2]}"


def import_method_file(path: Path) -> ModuleType:
    """Import the file once per process. It can import the modules in its directory."""
    path = path.resolve()
    # The hash keeps files of the same name apart, and never shadows an installed module.
    module_name = f"{path.stem.replace('.', '_')}_{hash_json(str(path))[:8]}"
    if module_name in sys.modules:
        return sys.modules[module_name]
    spec = spec_from_file_location(module_name, path)
    if not (path.is_file() and spec and spec.loader):
        raise SasError(f"The method file {path} does not exist. Check the path in method=PATH.py:Class.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[module_name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        _check_sibling_imports(module_name, path)
    except BaseException:
        del sys.modules[module_name]
        raise
    return module


def _check_sibling_imports(module_name: str, path: Path) -> None:
    """Raise if an import resolves to another file than the one in the method's directory.

    That happens when a sweep has two methods whose directories each contain, for example, a `utils.py`.
    """
    for name, code in collect_modules([module_name]).items():
        sibling_spec = None if "." in name else PathFinder.find_spec(name, [str(path.parent)])
        if sibling_spec and sibling_spec.origin and not code.path.samefile(sibling_spec.origin):
            raise SasError(
                f"In {path}, the module '{name}' resolves to {code.path} instead of {sibling_spec.origin}. "
                "Give the two modules different names."
            )
