import json
import subprocess
import sys

import pytest
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

from sas.errors import SasError
from sas.training.trainer import Trainer


def read_scalars(run_path):
    """Return the values of each TensorBoard tag, in step order."""
    events = EventAccumulator(str(run_path / "logs/sas")).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


def test_tensorboard_receives_metrics_during_training(run, tmp_path, monkeypatch):
    logged_step_counts = []
    run_step = Trainer._run_step

    def count_logged_steps(trainer, *arguments):
        logged_step_counts.append(len(read_scalars(tmp_path / "run").get("baseline/accuracy", [])))
        return run_step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "_run_step", count_logged_steps)
    run({"tracker": "tensorboard", "train.learning_rate": 0.01}, until="train")
    assert logged_step_counts[:5] == [0, 1, 2, 3, 4]

    scalars = read_scalars(tmp_path / "run")
    assert scalars["shielded/learning_rate"] == pytest.approx([0.01, 0.009045, 0.006545, 0.003455, 0.000955], rel=1e-3)
    terms = zip(scalars["shielded/classification"], scalars["shielded/local"], strict=True)
    assert scalars["shielded/loss"] == pytest.approx(list(map(sum, terms)))
    correct_counts = [accuracy / 100 * 12 for accuracy in scalars["baseline/accuracy"]]  # a batch has 12 images
    assert correct_counts == pytest.approx([round(count) for count in correct_counts], abs=1e-4)
    assert 0 < max(correct_counts) <= 12


def test_tracker_logs_cached_curves_and_leaves_weights_unchanged(run, tmp_path, monkeypatch):
    run({"tracker": "tensorboard"}, out="trained", until="train")
    run({"tracker": "tensorboard"}, out="cached", until="train")
    expected = {tag: values for tag, values in read_scalars(tmp_path / "trained").items() if "accuracy" not in tag}
    assert read_scalars(tmp_path / "cached") == expected

    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "second_cache"))
    run(out="untracked", until="train")
    assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("trained", "untracked")))


def test_wandb_offline_receives_every_step_of_both_models(run, tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for variable in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "wandb"))
    try:
        run({"tracker": "wandb"}, until="train")
    finally:
        wandb.teardown()

    rows = []
    for path in (tmp_path / "run/logs/wandb").glob("offline-run-*/*.wandb"):
        command = [sys.executable, "-m", "wandb", "leet", "history", path, "--keys", "baseline/*,shielded/*"]
        rows += json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["rows"]
    for variant in ("baseline", "shielded"):
        for name in ("loss", "learning_rate", "accuracy"):
            assert [row["_step"] for row in rows if f"{variant}/{name}" in row] == [0, 1, 2, 3, 4]


def test_run_rejects_unknown_tracker(run):
    with pytest.raises(SasError, match="not installed"):
        run({"tracker": "tensorbored"})
