"""The version of the code that computes a result.

Unmodified `sas` code is identified by `ALGORITHM_VERSION` alone, so results stay valid across releases that change no
number. `baseline.json` holds the hash of each module of this release. A module that differs from it, and every module
of a user's method, is identified by the hash of its syntax tree.
"""

import ast
import hashlib
import json
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from sas.errors import SasError
from sas.utils.files import hash_file, hash_json

# Increment when a change alters a number. tests/test_algorithm_version.py fails until then.
ALGORITHM_VERSION = 1
BASELINE_PATH = Path(__file__).with_name("baseline.json")
SITE_PACKAGES_PATH = Path(sysconfig.get_path("purelib"))
EMPTY_MODULE_HASH = hashlib.sha256(b"").hexdigest()[:16]

# These cannot change a number: they present results, or define settings and names whose values are recorded.
IGNORED_MODULES = (
    "sas.cli",
    "sas.code_version",
    "sas.config",
    "sas.errors",
    "sas.methods.registry",
    "sas.report",
    "sas.utils.progress",
)
# Like the standard library, these belong to the host. `results.json` lists their versions.
LIBRARY_PACKAGES = frozenset(
    {"PIL", "accelerate", "diffusers", "huggingface_hub", "numpy", "open_clip", "peft", "pydantic", "safetensors"}
    | {"scipy", "skimage", "sklearn", "timm", "torch", "torchvision", "transformers"}
)


@dataclass(frozen=True)
class ModuleCode:
    path: Path
    code_hash: str
    imported_names: frozenset[str]  # dotted names; those that are not modules are skipped during traversal


# By module name. The specification is the one that the module was loaded with when it was parsed.
_parsed_modules: dict[str, tuple[ModuleSpec | None, ModuleCode]] = {}


@cache
def read_baseline() -> dict[str, dict[str, Any]]:
    """Return this release's module hashes under `modules`, and its default settings under `defaults`."""
    return json.loads(BASELINE_PATH.read_bytes())


def hash_code(*root_modules: str) -> str:
    """Return a cache key for the code that `root_modules` and their imports execute."""
    return hash_json(ALGORITHM_VERSION, find_modified_modules(root_modules))


def find_modified_modules(root_modules: Iterable[str]) -> dict[str, str]:
    """Return the code hash, by name, of each module reachable from `root_modules` that is not in the baseline."""
    baseline_hashes = read_baseline()["modules"]
    modules = collect_modules(root_modules)
    return {
        name: code.code_hash
        for name, code in modules.items()
        if code.code_hash != baseline_hashes.get(name, EMPTY_MODULE_HASH)
    }


def collect_modules(root_modules: Iterable[str]) -> dict[str, ModuleCode]:
    """Return `root_modules` and the modules that they import, transitively, sorted by name. Nothing is imported."""
    pending_names = list(root_modules)
    for name in pending_names:
        if read_module_code(name) is None:
            raise SasError(f"The module '{name}' has no source file to version its results by. Move it to a .py file.")
    root_packages = {name.partition(".")[0] for name in pending_names}
    visited_names: set[str] = set()
    modules: dict[str, ModuleCode] = {}
    while pending_names:
        name = pending_names.pop()
        if name in visited_names or _is_ignored(name):
            continue
        visited_names.add(name)
        if "." in name:
            pending_names.append(name.rpartition(".")[0])  # importing a module executes its package
        if (code := read_module_code(name)) is None:
            continue
        modules[name] = code
        package = name.partition(".")[0]
        # The imports of an installed package would reach most of the environment, so they are followed inside it only.
        if package == "sas" or (package not in root_packages and code.path.is_relative_to(SITE_PACKAGES_PATH)):
            pending_names += [imported for imported in code.imported_names if imported.partition(".")[0] == package]
        else:
            pending_names += [*code.imported_names, *_list_referenced_modules(name)]
    return dict(sorted(modules.items()))


def read_module_code(name: str) -> ModuleCode | None:
    """Parse the module `name`, or return None if it has no file.

    A loaded module is parsed once per load, because the process executes the old code after an edit of the file.
    """
    module = sys.modules.get(name)
    loaded_spec = getattr(module, "__spec__", None)
    if module and name in _parsed_modules and _parsed_modules[name][0] is loaded_spec:
        return _parsed_modules[name][1]
    spec = loaded_spec if module else _find_module_spec(name)
    origin = getattr(module, "__file__", None) if module else spec and spec.has_location and spec.origin
    if not origin or not Path(origin).is_file():
        return None
    code = _parse_file(Path(origin), hash_file(Path(origin)), spec.parent if spec else None)
    if module:
        _parsed_modules[name] = loaded_spec, code
    return code


@cache
def _is_ignored(name: str) -> bool:
    package = name.partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in LIBRARY_PACKAGES
    return is_library or any(f"{name}.".startswith(f"{ignored}.") for ignored in IGNORED_MODULES)


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Locate a module without importing its package, which `importlib.util.find_spec` would do."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if "." not in name:
        return find_spec(name)
    package_spec = _find_module_spec(name.rpartition(".")[0])
    search_paths = package_spec and package_spec.submodule_search_locations
    return PathFinder.find_spec(name, list(search_paths)) if search_paths else None


def _list_referenced_modules(name: str) -> Iterator[str]:
    """Yield the modules that the globals of a loaded module come from. This covers `importlib.import_module`."""
    for value in list(vars(sys.modules[name]).values()) if name in sys.modules else []:
        if isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type | FunctionType) and value.__module__:
            yield value.__module__


@cache
def _parse_file(path: Path, content_hash: str, package: str | None) -> ModuleCode:
    """Hash the code without its comments, docstrings and formatting. Compiled modules are hashed by content."""
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError:
        return ModuleCode(path, content_hash[:16], frozenset())
    visitor = _CodeVisitor(package)
    code_hash = hashlib.sha256(ast.unparse(visitor.visit(tree)).encode()).hexdigest()[:16]
    return ModuleCode(path, code_hash, frozenset(visitor.imported_names))


class _CodeVisitor(ast.NodeTransformer):
    """Removes docstrings and `TYPE_CHECKING` blocks, and collects the names that the remaining code imports."""

    def __init__(self, package: str | None) -> None:
        self.package = package
        self.imported_names: set[str] = set()

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if ast.unparse(node.test) in ("TYPE_CHECKING", "typing.TYPE_CHECKING"):
            node.body = []
        return self.generic_visit(node)

    def visit_Import(self, node: ast.Import) -> ast.AST:
        self.imported_names.update(alias.name for alias in node.names)
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if self.package or not node.level:
            module_name = resolve_name("." * node.level + (node.module or ""), self.package)
            self.imported_names.update([module_name, *(f"{module_name}.{alias.name}" for alias in node.names)])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match node:
            case ast.Call(ast.Name("import_module") | ast.Attribute(attr="import_module"), [ast.Constant(str(name))]):
                self.imported_names.add(name)
        return self.generic_visit(node)
