"""The wheel's content and the declared dependencies."""

import ast
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Not imported by sas, but needed by a library for a feature that sas uses.
INDIRECT_REQUIREMENTS = {
    "onnx",  # torch.onnx needs this and onnxscript
    "onnxscript",
    "protobuf",  # transformers converts SigLIP's SentencePiece tokenizer with it
}
BUNDLED_DISTRIBUTIONS = {"pydantic-core": "pydantic"}


def normalize_distribution_name(requirement):
    name = re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")
    return BUNDLED_DISTRIBUTIONS.get(name, name)


def list_imported_packages():
    nodes = [node for path in (ROOT / "sas").rglob("*.py") for node in ast.walk(ast.parse(path.read_bytes()))]
    module_names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    module_names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    return {name.partition(".")[0] for name in module_names} - sys.stdlib_module_names - {"sas"}


def test_wheel_contains_every_package_file(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    wheel_names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    package_paths = [path for path in (ROOT / "sas").rglob("*") if path.is_file() and path.suffix != ".pyc"]
    expected_names = {path.relative_to(ROOT).as_posix() for path in package_paths}
    assert {"sas/py.typed", "sas/baseline.json", "sas/runs/results.py"} <= expected_names <= wheel_names


def test_declared_dependencies_equal_imported_distributions():
    distributions = packages_distributions()
    imported_names = {normalize_distribution_name(distributions[package][0]) for package in list_imported_packages()}
    user_extras = [requirements for name, requirements in PROJECT["optional-dependencies"].items() if name != "dev"]
    requirements = [*PROJECT["dependencies"], *(requirement for extra in user_extras for requirement in extra)]
    assert {
        normalize_distribution_name(requirement) for requirement in requirements
    } == imported_names | INDIRECT_REQUIREMENTS
    assert not any("@" in requirement for requirement in requirements)
