import pytest

from sas.data.benchmarks.registry import BENCHMARKS
from sas.methods.building import fill_default_options
from sas.pipeline.recipes import load_config_overrides, resolve_config
from sas.runs.results import RunResults
from sas.sweeps.config import expand_jobs, load_sweep_config
from sas.sweeps.directory import SweepDirectory
from sas.sweeps.launcher import run_sweep
from sas.sweeps.published import AVERAGED_DATASETS, PublishedResults
from tests.sweeps.helpers import read_table_rows


def test_zero_shot_sweep_shows_published_accuracy_without_mllm(coop_root, model_directory, tmp_path, monkeypatch):
    backbone = str(model_directory("clip"))
    monkeypatch.setattr("sas.sweeps.published.PUBLISHED_BACKBONES", [backbone])
    monkeypatch.setattr("sas.data.protocols.has_published_counts", lambda dataset: True)
    sweep = load_sweep_config("zero_shot", None, [f"backbone={backbone}", "datasets=dtd", "mllm.model=./absent"])
    assert run_sweep(SweepDirectory(tmp_path), sweep, expand_jobs(sweep, coop_root)) == {}
    assert read_table_rows(tmp_path)["dtd", "New"]["published_baseline"] == "59.9"


@pytest.mark.parametrize(
    ("overrides", "is_complete_dataset", "expected"),
    [
        ([], True, (73.10, 74.02)),
        (["shield.share=1"], True, (73.10, 74.21)),
        (["shield.refit=true"], True, (73.10, None)),
        (["shots=8"], True, (None, None)),
        (["train.epochs=2"], True, (None, None)),
        (["backbone=google/siglip-base-patch16-224"], True, (None, None)),
        ([], False, (None, None)),
    ],
)
def test_get_accuracy_requires_published_setting(overrides, is_complete_dataset, expected):
    overrides = ["method=cocoop", "protocol=base_to_new", "mllm.base_url=http://127.0.0.1/v1", *overrides]
    config = fill_default_options(resolve_config(load_config_overrides("paper", overrides), "ImageNet"))
    run = RunResults.model_construct(config=config, dataset="ImageNet", published_data=is_complete_dataset)
    assert PublishedResults("base_to_new").get_accuracy([run], "harmonic_mean") == expected


@pytest.mark.parametrize(
    ("sweep_name", "overrides", "expected"),
    [
        ("table5", [], (74.01, 75.46)),
        ("table5", ["train.epochs=20"], (None, None)),
        ("figure3_base_to_new", [], (74.01, None)),
    ],
)
def test_promptsrc_with_sas_is_compared_at_50_epochs_only(sweep_name, overrides, expected, tmp_path):
    overrides = ["methods=promptsrc", "datasets=imagenet", "mllm.base_url=http://127.0.0.1/v1", *overrides]
    sweep = load_sweep_config(sweep_name, None, overrides)
    config = fill_default_options(resolve_config(expand_jobs(sweep, tmp_path)[0].overrides, "ImageNet"))
    run = RunResults.model_construct(config=config, dataset="ImageNet", published_data=True)
    assert PublishedResults(sweep.published).get_accuracy([run], "harmonic_mean") == expected


def test_averaged_datasets_are_registered_benchmarks():
    assert len(AVERAGED_DATASETS & {benchmark.name for benchmark in BENCHMARKS}) == 11
