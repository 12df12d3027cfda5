import json

import pytest

from sas.sweeps.config import expand_jobs, load_sweep_config
from sas.sweeps.directory import SweepDirectory


@pytest.fixture
def sweep_path(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def plan_sweep(settings, coop_root, sweep_path, tmp_path):
    """Return a function that gives the arguments of `run_sweep` for a tiny base-to-new sweep.

    Its positional arguments are `key=value` overrides, and its keyword arguments replace keys of the sweep file.
    """
    attribute_path = tmp_path / "attributes.yaml"
    attribute_path.write_text("apple: {spurious: [snow]}")
    content = {"datasets": ["dtd", "eurosat"], "methods": ["clip_adapter"], "seeds": [1, 2]}
    content["settings"] = settings | {"attributes": str(attribute_path), "protocol": "base_to_new"}

    def plan_sweep(*overrides, **file_keys):
        (tmp_path / "sweep.yaml").write_text(json.dumps(content | file_keys))
        sweep = load_sweep_config(str(tmp_path / "sweep.yaml"), None, overrides)
        return SweepDirectory(sweep_path), sweep, expand_jobs(sweep, coop_root)

    return plan_sweep
