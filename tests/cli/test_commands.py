import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from sas.cli.main import main


@pytest.fixture
def run_cli(monkeypatch, capsys):
    """Return a function that runs `sas` and gives its exit status and output. An error's status is its message."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["sas", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run_cli


@pytest.fixture
def model_overrides(model_directory):
    return [f"backbone={model_directory('siglip')}", f"pseudo.object_model={model_directory('dino')}"]


@pytest.fixture
def tiny_overrides(model_overrides, tmp_path):
    attribute_path = tmp_path / "supplied.yaml"
    attribute_path.write_text("apple: {spurious: [snow]}")
    overrides = [f"attributes={attribute_path}", "train.max_steps=3", "pseudo.gate=false", "shield.stand_down=false"]
    return model_overrides + overrides


def assert_run_fails(run_cli, data_path, run_path, overrides, cause, fix):
    """Assert that `sas run` exits with a short message that names `cause` and `fix`, and writes nothing."""
    message, _ = run_cli("run", data_path, "--out", run_path, *overrides)
    assert cause in message
    assert fix in message
    assert len(message) < 400
    assert not run_path.exists()


def test_stage_commands_write_their_outputs_in_order(run_cli, tiny_overrides, image_directory, tmp_path):
    run_path = tmp_path / "run"
    expected_output = f"Wrote {run_path / 'attributes.yaml'}\n"
    assert run_cli("probe", image_directory, "--out", run_path, *tiny_overrides) == (0, expected_output)
    for command, output_name, next_output_name in [
        ("pseudo", "pseudo", "model.safetensors"),
        ("train", "model.safetensors", "results.json"),
    ]:
        assert run_cli(command, run_path)[0] == 0
        assert (run_path / output_name).exists()
        assert not (run_path / next_output_name).exists()
    status, output = run_cli("eval", run_path)
    assert status == 0
    assert all(text in output for text in ("links apple with snow", "Zero-shot", "Counter group", "report.html"))


def test_predict_prints_same_prediction_as_json_and_text(run_cli, tiny_overrides, image_directory, tmp_path):
    run_path = tmp_path / "run"
    assert run_cli("train", image_directory, "--out", run_path, *tiny_overrides)[0] == 0
    image_path = image_directory / "test/leaf/0.png"
    (prediction,) = json.loads(run_cli("predict", run_path, image_path, "--classes", "leaf,tram", "--json")[1])
    assert list(prediction["probabilities"]) == ["leaf", "tram"]
    _, output = run_cli("predict", run_path, image_path, "--classes", "leaf", "--classes", "tram")
    assert output == f"{image_path}\t{prediction['name']}\t{prediction['probability']:.3f}\n"
    predictions = json.loads(run_cli("predict", run_path, image_path.parent, "--json")[1])
    assert [row["image"] for row in predictions] == sorted(map(str, image_path.parent.iterdir()))
    (tmp_path / "empty").mkdir()
    assert "contains no images" in run_cli("predict", run_path, tmp_path / "empty")[0]


def test_cache_info_lists_directory_and_entry_kinds(run_cli, cache_directory):
    _, output = run_cli("cache", "info")
    assert str(cache_directory) in output
    assert "embeddings" in output


@pytest.fixture
def injected_csv_path(run_cli, image_directory, tmp_path):
    assert run_cli("data", "plant", image_directory, "--out", tmp_path / "tagged", "--kind", "tag")[0] == 0
    return tmp_path / "tagged/swapped.csv"


def test_embed_writes_one_embedding_per_image(run_cli, injected_csv_path, model_directory, tmp_path):
    archive_path = tmp_path / "embeddings.npz"
    assert run_cli("embed", injected_csv_path, "--out", archive_path, f"backbone={model_directory('clip')}")[0] == 0
    assert np.load(archive_path)["embeddings"].shape == (30, 24)


def test_data_check_reports_missing_image(run_cli, injected_csv_path):
    assert run_cli("data", "check", injected_csv_path)[0] == 0
    next((injected_csv_path.parent / "train").iterdir()).unlink()
    message, output = run_cli("data", "check", injected_csv_path)
    assert "1 in all" in message
    assert "is missing" in output


def test_run_rejects_missing_dataset(run_cli, model_overrides, tmp_path):
    assert_run_fails(
        run_cli, tmp_path / "absent", tmp_path / "run", model_overrides, "does not exist", "Give a directory"
    )


def test_run_rejects_single_class(run_cli, model_overrides, image_directory, tmp_path):
    data_path = shutil.copytree(image_directory / "train/apple", tmp_path / "single/apple").parent
    fix = "one subdirectory of images per class"
    assert_run_fails(run_cli, data_path, tmp_path / "run", model_overrides, "only the class 'apple'", fix)


def test_run_rejects_corrupt_image(run_cli, model_overrides, image_directory, tmp_path):
    data_path = shutil.copytree(image_directory, tmp_path / "data")
    (data_path / "test/plum/0.png").write_text("corrupt")
    assert_run_fails(run_cli, data_path, tmp_path / "run", model_overrides, "plum/0.png", "Replace it")


@pytest.mark.parametrize(
    ("override", "cause", "fix"),
    [
        ("shotz=4", "Unknown key 'shotz'", "Did you mean 'shots'"),
        ("options.context_lenght=4", "Unknown key", "options.context_length"),
        ("backbone=./absent", "Cannot load the model './absent'", "set backbone="),
        ("mllm.model=./absent", "Cannot load the model './absent'", "set mllm.model="),
        ("pseudo.object_model=./absent", "Cannot load the model './absent'", "set pseudo.object_model="),
        ("method=absent.module:Mine", "Cannot import the method", "PYTHONPATH"),
    ],
)
def test_run_rejects_invalid_setting(override, cause, fix, run_cli, model_overrides, image_directory, tmp_path):
    assert_run_fails(run_cli, image_directory, tmp_path / "run", [*model_overrides, override], cause, fix)


def test_unavailable_model_exits_without_traceback(image_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "empty"))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    command = [sys.executable, "-m", "sas", "run", image_directory, "--out", tmp_path / "run"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert process.stderr.startswith("Error: Cannot load the model 'google/siglip-base-patch16-224'")
    assert len(process.stderr.splitlines()) == 1


@pytest.mark.parametrize("arguments", [["--help"], ["run", "data", "--out", "run", "shotz=4"]])
def test_help_and_usage_errors_import_no_model_library(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sas", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported_modules
    assert not imported_modules & {"torch", "numpy", "transformers"}


@pytest.mark.pretrained
def test_demo_finds_injected_shortcut(run_cli, tmp_path):
    overrides = [
        "shots=6",
        "precision=fp32",  # the same on every processor; with only two images, bf16 changes the extracted attributes
        "probe.images=2",
        "train.max_steps=8",
        "evaluation.images=12",
        "evaluation.saliency_classes=1",
    ]
    status, output = run_cli("demo", "--out", tmp_path, *overrides)
    assert status == 0
    assert "grass" in output
    assert "brick" in output or "wall" in output
    results = json.loads((tmp_path / "results.json").read_text())
    assert len(results["shield"]["refit_classes"]) == 2
    assert results["models"]["shielded"]["accuracy"] > 75


def test_out_of_memory_error_suggests_batch_size(run_cli, tiny_overrides, image_directory, tmp_path, monkeypatch):
    def raise_out_of_memory(*arguments, **keywords):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("sas.pipeline.weights.train_method", raise_out_of_memory)
    message, _ = run_cli("run", image_directory, "--out", tmp_path / "run", *tiny_overrides)
    assert "train.batch_size" in message


@pytest.mark.parametrize(
    ("user_environment", "expected_spin_count"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "5"}, "5"), ({"OMP_WAIT_POLICY": "ACTIVE"}, None)],
)
def test_main_limits_busy_waiting_unless_user_configured_it(
    user_environment, expected_spin_count, run_cli, monkeypatch
):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name} | user_environment
    monkeypatch.setattr(os, "environ", environment)
    run_cli("--help")
    assert environment.get("GOMP_SPINCOUNT") == expected_spin_count
