"""The background swap and the refit, on a classifier whose reliance on backgrounds is known."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import v2

import sas
from sas.config import RunConfig
from sas.pipeline import intervention
from sas.pipeline.dependencies import get_pseudo_model_revisions
from sas.pseudo.paired_swaps import PairedSwaps
from sas.pseudo.segmentation import ForegroundSegmenter

CLASS_NAMES = ["apple", "plum"]
TRANSFORM = v2.Compose([v2.Resize((32, 32)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
# The foreground's red level and the background's green level both encode the class.
FOREGROUND_WEIGHT = [1.0, 0.0, 0.0]
BACKGROUND_WEIGHT = [0.0, 1.0, 0.0]


@pytest.fixture(scope="module")
def biased_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("biased")
    rng = np.random.default_rng(0)
    for split, count in (("train", 8), ("test", 12)):
        for label, name in enumerate(CLASS_NAMES):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = np.full((32, 32, 3), [128, 68 + 120 * label, 40])
                pixels[8:24, 8:24] = [28 + 200 * label, 128, 220]
                pixels += rng.integers(-8, 9, pixels.shape)
                Image.fromarray(pixels.astype(np.uint8)).save(root / split / name / f"{index}.png")
    return root


@pytest.fixture
def run_classifier(settings, biased_directory, tmp_path, monkeypatch):
    """Return a function that runs a linear classifier of the mean color, with a centered square as every mask."""

    def run_with_weight(weight, mask_margin=8, **overrides):
        mask = Image.fromarray(np.pad(np.ones((32 - 2 * mask_margin,) * 2, dtype=bool), mask_margin))
        monkeypatch.setattr(
            ForegroundSegmenter, "predict_masks", lambda _, images: [np.asarray(mask.resize(i.size)) for i in images]
        )
        head = nn.Linear(3, 2)
        head.weight.data = 20 * torch.tensor(weight) * torch.tensor([[-1], [1]])
        head.bias.data = -0.5 * head.weight.data.sum(1)
        module = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
        arguments = settings | {"shots": 8, "shield.stand_down": True} | overrides
        run = sas.run(
            biased_directory,
            tmp_path / "run",
            classifier=module,
            transform=TRANSFORM,
            class_names=CLASS_NAMES,
            **arguments,
        )
        return run.results, (tmp_path / "run" / "report.html").read_text()

    return run_with_weight


def test_swap_detects_background_reliance_that_refit_removes_without_attributes(run_classifier, tmp_path, monkeypatch):
    monkeypatch.setattr("sas.pipeline.intervention.MAX_FOREGROUND_COUNT", 20)
    results, report = run_classifier(BACKGROUND_WEIGHT, attributes=None, probe={"skip": True})
    baseline, shielded = (results.background_swap.models[variant] for variant in ("baseline", "shielded"))
    assert (baseline.aligned_accuracy, baseline.conflicting_accuracy) == pytest.approx((100, 0))
    assert (shielded.aligned_accuracy, shielded.conflicting_accuracy) == pytest.approx((100, 100))
    assert baseline.reliance.interval[0] > 50
    assert "Moving 20 held-out foregrounds" in results.finding
    # Every test image has its class's background, so both models classify all of them correctly.
    assert "from 100.0% to 100.0% (24 images; +0.0 points" in results.finding
    assert "no evidence of a gain" in results.finding
    assert report.count('alt="apple on a background of another class"') == 2
    assert sas.load_run(tmp_path / "run").results.background_swap == results.background_swap


def test_classifier_that_ignores_backgrounds_is_unchanged_despite_attributes(run_classifier):
    results, report = run_classifier(FOREGROUND_WEIGHT)
    assert results.background_swap.models["baseline"].reliance.value == 0
    assert not results.shield.parts
    assert "keeps the baseline: swapping the backgrounds" in results.finding
    assert "no evidence of reliance" in results.finding
    assert "on a background of another class" not in report


def test_swap_is_skipped_with_note_on_scenes(run_classifier):
    results, _ = run_classifier(BACKGROUND_WEIGHT, mask_margin=0)
    assert results.background_swap is None
    assert not results.shield.parts
    assert any("not tested with swapped backgrounds" in note for note in results.notes)


@pytest.mark.parametrize(("error_count", "expected"), [(32, True), (6, False)])
def test_reliance_of_single_class_among_many_suffices(error_count, expected, monkeypatch):
    labels = np.repeat(np.arange(20), 32)
    predictions = np.stack([labels, np.where(np.arange(640) < error_count, 1, labels)])
    monkeypatch.setattr(intervention, "build_method", Mock())
    monkeypatch.setattr(intervention, "_predict_swaps", lambda *arguments: predictions)
    paired_swaps = PairedSwaps(labels=labels, swaps=[], background_indices=np.tile(np.arange(640), (2, 1)))
    assert intervention.relies_on_backgrounds(Mock(), paired_swaps) is expected


@pytest.mark.parametrize(("classifier", "expected_roles"), [("resnet", ["segmenter"]), (None, [])])
def test_background_swap_depends_on_segmenter_without_refit(classifier, expected_roles, model_directory):
    pseudo = {"object_model": str(model_directory("dino"))}
    config = RunConfig(classifier=classifier, shield={"refit": False}, pseudo=pseudo)
    assert list(get_pseudo_model_revisions(config)) == expected_roles
