import csv
import json
import re

import pytest
from typer.testing import CliRunner

from sas.cli.main import app
from sas.sweeps.aggregation import build_table
from sas.sweeps.directory import SweepDirectory
from sas.sweeps.launcher import run_sweep
from sas.sweeps.output import format_table
from sas.sweeps.table import BASE_METRIC, MetricPair, ResultRow, ResultTable


def build_row(method, baseline, shielded, **fields):
    fields = {"variant": "", "dataset": "dtd", "metric": BASE_METRIC, "shield": "local loss"} | fields
    return ResultRow(method=method, values_by_seed={1: MetricPair(baseline, shielded)}, **fields)


def format_rows(rows, output_format="markdown"):
    return re.sub(" +", " ", format_table(ResultTable("T", rows), "paper", output_format))


def test_paper_table_names_shields_and_marks_best_and_incomplete_values():
    rows = [
        build_row("maple", 80, 82.5),
        build_row("mine.py:My_Method", 82.499, 81, shield="local loss + neutral refit", missing_count=1),
        build_row("zero_shot", 50, 50, shield="none"),
    ]
    assert format_rows(rows).splitlines()[4:10] == [
        "| MaPLe | 80.00 |",
        "| + SAS | **82.50** |",
        "| My_Method | **82.50**† |",
        "| + SAS + refit | 81.00† |",
        "| Zero-shot | 50.00 |",
        "",
    ]
    assert r"\quad + SAS & \textbf{82.50} \\" in format_rows(rows, "latex")
    assert r"My\_Method & \textbf{82.50}\rlap{$^\dagger$} \\" in format_rows(rows, "latex")


def test_paper_table_shares_equal_baselines_between_variants():
    rows = [build_row("coop", 80, 81, variant="weak"), build_row("coop", 80, 82, variant="strong")]
    assert format_rows(rows, "csv").splitlines()[1:] == [
        "CoOp,80.0",
        "CoOp + SAS (weak),81.0",
        "CoOp + SAS (strong),82.0",
    ]


def test_paper_table_omits_average_over_fewer_datasets():
    rows = [build_row("coop", 70, 70, dataset=name) for name in ("a", "b", "c", "Average")]
    rows += [build_row("maple", 90, 90, dataset=name) for name in ("a", "b", "Average")]
    assert "| MaPLe | n/a | **90.00** | **90.00** | n/a |" in format_rows(rows)


@pytest.mark.parametrize(("method_count", "expected_page_count"), [(4, 1), (11, 3)])
def test_paper_latex_splits_long_table_into_pages(method_count, expected_page_count):
    rows = [
        build_row(f"method{method_index}", 70, 71, dataset=f"dataset{dataset_index}")
        for method_index in range(method_count)
        for dataset_index in range(36)
    ]
    latex = format_rows(rows, "latex")
    assert (latex.count(r"\begin{table*}"), latex.count(r"\begin{tabular}")) == (expected_page_count, 3)


def test_table_merges_sweeps_only_where_settings_are_equal(plan_sweep, tmp_path):
    overrides_by_sweep = {
        "first": ["datasets=dtd", "seeds=1"],
        "second": ["datasets=eurosat", "seeds=1", "mllm.timeout=5"],
        "third": ["datasets=dtd", "seeds=2", "train.max_steps=2"],
    }
    for name, overrides in overrides_by_sweep.items():
        _, sweep, jobs = plan_sweep("shield.refit=false", *overrides)
        assert run_sweep(SweepDirectory(tmp_path / name), sweep, jobs) == {}

    arguments = ["table", tmp_path / "first", tmp_path / "second", "--out", tmp_path / "tables"]
    output = CliRunner().invoke(app, [*map(str, arguments), "--layout", "paper", "--format", "csv"]).stdout
    baseline_row = next(csv.DictReader(output.splitlines()))
    datasets = ("Average", "DescribableTextures", "EuroSAT")
    assert list(baseline_row)[1:] == [f"{dataset} {metric}" for dataset in datasets for metric in ("Base", "New", "HM")]
    runs = [json.loads(next((tmp_path / name).rglob("results.json")).read_text()) for name in ("first", "second")]
    base, new = (
        sum(run["models"]["baseline"]["splits"][key]["accuracy"] for run in runs) / 2 for key in ("base", "new")
    )
    assert float(baseline_row["Average HM"]) == pytest.approx(2 * base * new / (base + new), abs=0.006)
    assert str(tmp_path.parent) not in (tmp_path / "tables/paper_table.tex").read_text()

    rows = build_table([tmp_path / "first", tmp_path / "third"]).rows
    assert {(row.variant, *row.values_by_seed) for row in rows} == {("first", 1), ("third", 2)}
