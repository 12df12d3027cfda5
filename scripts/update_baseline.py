"""Write sas/baseline.json: declare that the current source computes the numbers of `ALGORITHM_VERSION`.

Run it through `make baseline`, which first checks that claim with tests/test_algorithm_version.py.
"""

from pathlib import Path

from sas.code_version import BASELINE_PATH, read_module_code
from sas.config import RunConfig
from sas.settings import flatten_dict
from sas.utils.files import write_json


def build_baseline() -> dict[str, dict]:
    package_directory = BASELINE_PATH.parent
    module_paths = [path.relative_to(package_directory.parent) for path in package_directory.rglob("*.py")]
    module_names = sorted(_get_module_name(path) for path in module_paths)
    return {
        "modules": {name: read_module_code(name).code_hash for name in module_names},
        "defaults": flatten_dict(RunConfig().model_dump(mode="json")),
    }


def _get_module_name(path: Path) -> str:
    return ".".join(path.with_suffix("").parts).removesuffix(".__init__")


if __name__ == "__main__":
    write_json(BASELINE_PATH, build_baseline())
