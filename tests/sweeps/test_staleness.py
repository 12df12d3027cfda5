import shutil

import pytest

from sas.backbones.hardware import Hardware
from sas.sweeps.aggregation import build_table
from sas.sweeps.config import expand_jobs
from sas.sweeps.launcher import run_sweep
from tests.images import save_image
from tests.sweeps.helpers import read_table_rows


def get_seed_counts(sweep_path, verify=True):
    """Return the numbers of current and of stale runs on DTD."""
    row = next(row for (dataset, _), row in read_table_rows(sweep_path, verify).items() if dataset == "dtd")
    return int(row["seeds"]), int(row["stale"])


def test_changed_settings_use_new_directory_and_make_old_runs_stale(plan_sweep, sweep_path):
    run_sweep(*plan_sweep("seeds=1", "datasets=dtd"))
    run_sweep(*plan_sweep("seeds=1", "datasets=eurosat", "shots=2"))
    assert get_seed_counts(sweep_path) == (0, 1)
    run_sweep(*plan_sweep("seeds=1", "datasets=dtd", "shots=2"))
    assert len(list(sweep_path.glob("dtd/*/*/results.json"))) == 2


@pytest.mark.parametrize("second_dataset", ["dtd", "eurosat"])
def test_table_excludes_runs_of_earlier_variant_definition(second_dataset, plan_sweep, sweep_path):
    for learning_rate, overrides in [(0.01, ["datasets=dtd"]), (0.02, [f"datasets={second_dataset}", "seeds=3"])]:
        assert run_sweep(*plan_sweep(*overrides, variants={"tuned": {"train.learning_rate": learning_rate}})) == {}
    for verify in (True, False):
        assert get_seed_counts(sweep_path, verify) == (int(second_dataset == "dtd"), 2)


@pytest.mark.parametrize(("is_edited", "expected_counts"), [(True, (1, 1)), (False, (2, 0))])
def test_table_compares_earlier_seeds_with_latest_data(
    is_edited, expected_counts, plan_sweep, coop_root, sweep_path, tmp_path
):
    run_sweep(*plan_sweep("datasets=dtd", "seeds=1"))
    data_path = shutil.copytree(coop_root / "dtd", tmp_path / "copy/dtd")
    if is_edited:
        save_image(next(path for path in data_path.rglob("test*") if path.is_file()), seed=99)
    directory, sweep, _ = plan_sweep("datasets=dtd", "seeds=2", "mllm.timeout=5")
    run_sweep(directory, sweep, expand_jobs(sweep, data_path.parent))
    assert get_seed_counts(sweep_path) == expected_counts


def test_table_uses_recorded_precision_and_never_mixes_two(plan_sweep, sweep_path, monkeypatch):
    monkeypatch.setattr("sas.pipeline.context.select_hardware", lambda precision, device: Hardware(device, "bf16"))
    run_sweep(*plan_sweep("datasets=dtd", "seeds=1", "precision=auto"))
    monkeypatch.setattr("sas.pipeline.context.select_hardware", lambda precision, device: Hardware(device, "fp32"))
    assert get_seed_counts(sweep_path) == (1, 0)
    run_sweep(*plan_sweep("datasets=dtd", "seeds=1,2", "precision=auto"))
    assert get_seed_counts(sweep_path) == (1, 1)
    assert "another seed differs in precision" in " ".join(build_table([sweep_path]).warnings)
