import pytest
import torch
from torch.testing import assert_close

from sas.data.dataset import get_views
from sas.methods.building import build_method
from scripts.benchmark.reference import compute_base_loss, load_reference_backbone
from tests.conftest import CPU


@pytest.mark.parametrize(("name", "batch_size"), [("coop", 6), ("cocoop", 1), ("maple", 6), ("promptsrc", 6)])
def test_backbone_matches_reference_loss_and_gradients(name, batch_size, tiny_backbone, model_directory, dataset):
    shots = dataset.train[::3][:batch_size]
    results = []
    for backbone in (tiny_backbone(), load_reference_backbone(str(model_directory("clip")), CPU)):
        method = build_method(name, {}, backbone, dataset.classes).train()
        labels = torch.tensor([shot.label for shot in shots])
        loss = compute_base_loss(method, backbone.load_pixel_values(get_views(shots)), labels, dataset.classes)
        results.append((loss, torch.autograd.grad(loss, list(method.parameters()))))
    assert_close(*results, atol=1e-4, rtol=1e-3)
