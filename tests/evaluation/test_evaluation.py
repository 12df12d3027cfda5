from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sas.backbones.backbone import ImageBatch
from sas.data.attributes import Attribute, ClassAttributes
from sas.data.classes import build_label_space
from sas.data.dataset import Sample
from sas.evaluation.classifier import Classifier
from sas.evaluation.metrics import compute_accuracy, compute_counter_group_mask, compute_metrics
from sas.evaluation.saliency import compute_saliency_map
from sas.methods.coop import CoOp

CLASSES = build_label_space([("a", "cow"), ("b", "camel")])


def build_samples(*groups):
    return [Sample(Path(), label, group) for label, group, count in groups for _ in range(count)]


def test_compute_metrics_matches_worked_example():
    test = build_samples((0, "grass", 4), (0, "sand", 2), (1, "sand", 2), (1, None, 2))
    train = build_samples((0, "grass", 6), (0, "sand", 1), (1, "sand", 3))
    predictions = np.array([0, 0, 0, 1, 0, 1, 1, 1, 0, 0])
    metrics = compute_metrics(predictions, test, CLASSES, np.arange(10) >= 7, train)
    assert (metrics["accuracy"], metrics["count"], metrics["worst_group"], metrics["group_mean"]) == (60, 10, 50, 75)
    assert metrics["train_weighted"] == pytest.approx(0.6 * 75 + 0.1 * 50 + 0.3 * 100)
    assert (metrics["counter_accuracy"], metrics["counter_count"]) == (pytest.approx(100 / 3), 3)
    assert metrics["per_class"]["b"]["accuracy"] == 50
    assert compute_accuracy([True] * 6 + [False] * 4)["interval"] == pytest.approx([31.27, 83.18], abs=0.01)


def test_compute_metrics_returns_none_for_unmeasured_values():
    test = build_samples((0, "grass", 1), (1, "sand", 1))
    metrics = compute_metrics(np.array([0, 1]), test, CLASSES, np.zeros(2, bool), build_samples((1, "grass", 1)))
    assert metrics["counter_accuracy"] is metrics["train_weighted"] is None
    assert "worst_group" not in compute_metrics(
        np.array([0]), build_samples((0, None, 1)), CLASSES, np.zeros(1, bool), []
    )


def test_counter_group_contains_images_without_class_attribute():
    # Each sample's path is its cosine similarity to the attribute.
    backbone = SimpleNamespace(
        embed_images=lambda views: torch.tensor([[view.path, (1 - view.path**2) ** 0.5] for view in views]),
        embed_attributes=lambda texts: torch.tensor([[1.0, 0.0]]),
    )
    shots = [Sample(0.8, 0), Sample(0.6, 0), Sample(0.1, 1)]
    test = [Sample(0.9, 0), Sample(0.41, 0), Sample(0.39, 0), Sample(0.0, 1)]
    attributes = {"a": ClassAttributes("cow", spurious=(Attribute("grass"),)), "b": ClassAttributes("camel")}
    counter_mask = compute_counter_group_mask(test, shots, CLASSES, attributes, backbone, 0.5)
    assert counter_mask.tolist() == [False, False, True, False]


@pytest.mark.parametrize(("name", "grid_size"), [("clip", 4), ("siglip", 4), ("open_clip_resnet", 14)])
def test_saliency_map_depends_on_label_and_restores_gradients(name, grid_size, tiny_backbone, dataset):
    backbone = tiny_backbone(name)
    view = dataset.test[0].view
    classifier = Classifier(CoOp(backbone, dataset.classes, CoOp.Options()))
    first, second = (compute_saliency_map(classifier, view, dataset.classes, label) for label in (0, 1))
    assert first.shape == (grid_size, grid_size)
    assert first.min() >= 0
    assert max(first.max(), second.max()) == 1
    assert not np.allclose(first, second)
    assert classifier(ImageBatch(backbone.load_pixel_values([view])), dataset.classes).requires_grad
