import json
from xml.etree import ElementTree

import numpy as np
import pytest

from sas.pipeline.run import run_pipeline
from sas.sweeps.aggregation import build_table
from sas.sweeps.launcher import run_sweep
from sas.sweeps.output import write_tables
from tests.sweeps.helpers import read_table_rows


class PipelineSpy:
    """Records the (dataset, seed) of each executed run, and raises for those in `failing_runs`."""

    def __init__(self):
        self.executed_runs = []
        self.failing_runs = set()

    def __call__(self, context):
        self.executed_runs.append((context.task.dataset.name, context.config.seed))
        if self.executed_runs[-1] in self.failing_runs:
            raise ZeroDivisionError("a bug in the method")
        return run_pipeline(context)


@pytest.fixture
def pipeline_spy(monkeypatch):
    spy = PipelineSpy()
    monkeypatch.setattr("sas.pipeline.run.run_pipeline", spy)
    return spy


def test_run_sweep_continues_after_failure_and_retries_only_that_job(plan_sweep, pipeline_spy, sweep_path):
    pipeline_spy.failing_runs.add(("EuroSAT", 1))
    assert run_sweep(*plan_sweep()) == {"eurosat clip_adapter seed 1": "a bug in the method"}
    rows = read_table_rows(sweep_path)
    counts = [(rows[name, "New"]["seeds"], rows[name, "New"]["missing"]) for name in ("dtd", "eurosat", "Average")]
    assert counts == [("2", "0"), ("1", "1"), ("1", "1")]

    pipeline_spy.failing_runs.clear()
    assert run_sweep(*plan_sweep()) == {}
    assert pipeline_spy.executed_runs[4:] == [("EuroSAT", 1)]
    runs = [json.loads(path.read_text()) for path in sweep_path.glob("*/*/*/results.json")]
    expected = np.mean([run["models"]["shielded"]["splits"]["new"]["accuracy"] for run in runs])
    assert float(read_table_rows(sweep_path)["Average", "New"]["shielded"]) == pytest.approx(expected)


def test_run_sweep_repeats_job_after_attribute_edit(plan_sweep, pipeline_spy, sweep_path, tmp_path):
    run_sweep(*plan_sweep("datasets=dtd", "seeds=1"))
    write_tables(build_table([sweep_path]), sweep_path)
    assert "clip_adapter" in ElementTree.parse(sweep_path / "frontier.svg").getroot().itertext()

    (tmp_path / "attributes.yaml").write_text("apple: {spurious: [sand]}")
    assert read_table_rows(sweep_path, verify=False)["dtd", "New"]["seeds"] == "1"
    write_tables(build_table([sweep_path]), sweep_path)
    assert "0 (1 stale)" in (sweep_path / "table.md").read_text()
    assert not (sweep_path / "frontier.svg").exists()
    assert run_sweep(*plan_sweep("datasets=dtd", "seeds=1")) == {}
    assert pipeline_spy.executed_runs == [("DescribableTextures", 1)] * 2


def test_changed_method_settings_repeat_only_that_method(plan_sweep, pipeline_spy, sweep_path):
    def run_with_rate(learning_rate, *overrides):
        method_settings = {"coop": {"train": {"learning_rate": learning_rate}}}
        file_keys = {"datasets": ["dtd"], "methods": ["coop", "clip_adapter"], "method_settings": method_settings}
        assert run_sweep(*plan_sweep("shield.weight=0", *overrides, **file_keys)) == {}
        return {row.method: (len(row.values_by_seed), row.stale_count) for row in build_table([sweep_path]).rows}

    assert run_with_rate(0.011) == {"coop": (2, 0), "clip_adapter": (2, 0)}
    assert run_with_rate(0.022, "seeds=1") == {"coop": (1, 1), "clip_adapter": (2, 0)}
    assert run_with_rate(0.022, "methods=clip_adapter") == {"coop": (1, 1), "clip_adapter": (2, 0)}
    assert run_with_rate(0.022) == {"coop": (2, 0), "clip_adapter": (2, 0)}
    assert len(pipeline_spy.executed_runs) == 6
    runs = [json.loads(path.read_text()) for path in sweep_path.glob("dtd/coop/*/results.json")]
    assert sorted(run["config"]["train"]["learning_rate"] for run in runs) == [0.011, 0.011, 0.022, 0.022]
