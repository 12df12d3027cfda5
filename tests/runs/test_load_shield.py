import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageOps
from torch.nn.functional import cross_entropy
from torch.testing import assert_close
from torchvision.transforms import Compose, RandomResizedCrop, ToTensor

import sas
from tests.chat_server import find_free_port

EXAMPLE_PATH = Path(__file__).parents[2] / "examples" / "own_loop.py"
PREPROCESS = Compose([RandomResizedCrop(8), ToTensor()])
CLASS_NAMES = ["plum", "leaf", "apple"]  # not the run's order


@pytest.fixture
def run_directory(run, tmp_path):
    run(until="pseudo")
    return tmp_path / "run"


def test_shield_split_returns_real_logits_and_local_loss(run_directory):
    shield = sas.load_shield(run_directory, CLASS_NAMES, PREPROCESS, weight=2)
    assert shield.names == ["snow", "table"]
    pixels, labels, rng_state = torch.rand(3, 3, 8, 8), torch.tensor([1, 0, 1]), torch.get_rng_state()
    extended_pixels = shield.extend(pixels, labels)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert (len(extended_pixels), torch.equal(extended_pixels[:3], pixels)) == (4, True)
    logits = torch.randn(4, 5)
    real_logits, loss = shield.split(logits)
    assert torch.equal(real_logits, logits[:3, :3])
    assert_close(loss, 2 * cross_entropy(logits[[1, 3]][:, [0, 3]], torch.tensor([0, 1]), reduction="sum") / 3)


def test_shield_with_zero_weight_changes_nothing(run_directory):
    shield, pixels, logits = (
        sas.load_shield(run_directory, CLASS_NAMES, PREPROCESS, weight=0),
        torch.rand(2, 3, 8, 8),
        torch.rand(2, 3),
    )
    assert shield.extend(pixels, torch.tensor([0, 2])) is pixels
    real_logits, loss = shield.split(logits)
    assert (shield.prompts, torch.equal(real_logits, logits), loss.item()) == ([], True, 0)


def test_shield_swaps_use_the_callers_labels(run_directory):
    swaps = sas.load_shield(run_directory, CLASS_NAMES, ToTensor()).swaps
    assert swaps
    for swap in swaps:  # apples are red, leaves green and plums blue
        assert ToTensor()(swap.original_view.load()).mean(dim=(1, 2)).argmax() == 2 - swap.label


def test_load_shield_reports_invalid_use(run_directory):
    shield = sas.load_shield(run_directory, CLASS_NAMES, PREPROCESS)
    shield.extend(torch.rand(1, 3, 8, 8), torch.tensor([0]))
    with pytest.raises(sas.SasError, match=r"shape \(2, 5\)"):
        shield.split(torch.rand(2, 3))
    with pytest.raises(sas.SasError, match="Did you mean 'plum'"):
        sas.load_shield(run_directory, ["plumb", "leaf"], PREPROCESS)
    (run_directory / "attributes.yaml").write_text("leaf: {spurious: [mud]}")
    with pytest.raises(sas.SasError, match="was edited"):
        sas.load_shield(run_directory, CLASS_NAMES, PREPROCESS)


def test_example_loop_adds_five_lines_and_runs_under_ddp(run, image_directory, model_directory, tmp_path):
    image_directory, run_directory = shutil.copytree(image_directory, tmp_path / "objects"), tmp_path / "run"
    for path in image_directory.rglob("*.png"):  # the refit removes a color that fills the frame
        ImageOps.expand(Image.open(path), 12, "gray").save(path)
    run(data=image_directory, until="pseudo")
    assert len(re.findall(r"  # SAS$", EXAMPLE_PATH.read_text(), re.MULTILINE)) == 5
    launch_arguments = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        find_free_port(),
    ]
    command = [sys.executable, *launch_arguments, EXAMPLE_PATH, image_directory, run_directory, model_directory("clip")]
    process = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    )
    assert process.returncode == 0, process.stderr
    first_accuracy, second_accuracy = map(float, re.findall(r"Accuracy: ([\d.]+)%", process.stdout))
    assert first_accuracy == second_accuracy > 60


def test_load_shield_accepts_new_classes_and_leaves_their_logits_unchanged(run, coop_root, tmp_path):
    (tmp_path / "mine.yaml").write_text("apple: {spurious: [snow]}")
    run({"protocol": "base_to_new"}, data=coop_root / "eurosat", until="pseudo")
    base_split, new_split = sas.load_splits(tmp_path / "run").evaluation.values()
    shield = sas.load_shield(tmp_path / "run", new_split.class_names + base_split.class_names, PREPROCESS)
    assert shield.attributes == {2 + base_split.class_names.index("apple"): ["snow"]}

    def compute_outputs(pixels):
        return pixels.flatten(1)[:, :4], pixels.flatten(1)

    pixels = torch.rand(4, 3, 8, 8)
    logits, features = compute_outputs(pixels)
    refitted_logits = shield.refit(compute_outputs, [(pixels, torch.tensor([2, 3, 2, 3]))])(logits, features)
    assert_close(refitted_logits[:, :2], logits[:, :2])
    assert not torch.allclose(refitted_logits[:, 2:], logits[:, 2:])
    with pytest.raises(sas.SasError, match="Did you mean 'apple'"):
        sas.load_shield(tmp_path / "run", ["aple", *new_split.class_names], PREPROCESS)
