"""Comparison with the outputs of each method's official code. docs/results/methods.md lists the commits."""

import json
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from sas.backbones.loading import load_backbone
from tests.conftest import CPU
from tests.methods import seeded

OFFICIAL_OUTPUTS = json.loads(Path(__file__).with_name("official_outputs.json").read_text())
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def seeded_backbone(tmp_path_factory):
    return load_backbone(str(seeded.save_clip(tmp_path_factory.mktemp("seeded_clip"))), CPU)


@pytest.fixture(scope="module")
def seeded_samples(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("seeded_images")
    sample_counts = {"shot": 6, "validation": 12, "batch": 4}
    return {prefix: seeded.save_samples(output_directory, prefix, count) for prefix, count in sample_counts.items()}


@pytest.mark.parametrize("name", seeded.OPTIONS)
def test_method_matches_official_logits_loss_and_gradients(name, seeded_backbone, seeded_samples):
    method = seeded.build_seeded_method(name, seeded_backbone, seeded_samples["shot"], seeded_samples["validation"])
    outputs = seeded.compute_outputs(method, seeded_samples["batch"])
    expected_outputs = OFFICIAL_OUTPUTS[name]
    assert outputs.keys() == expected_outputs.keys()
    gradients = outputs.pop("gradients", {})
    for key, value in outputs.items():
        assert_close(value, torch.tensor(expected_outputs[key]), atol=TOLERANCE, rtol=0)
    assert gradients.keys() == expected_outputs.get("gradients", {}).keys()
    for parameter_name, gradient in gradients.items():
        expected_norm, expected_projection = expected_outputs["gradients"][parameter_name]
        expected_summary = pytest.approx([expected_norm, expected_projection], abs=TOLERANCE * expected_norm)
        assert seeded.summarize_gradient(parameter_name, gradient) == expected_summary, parameter_name
