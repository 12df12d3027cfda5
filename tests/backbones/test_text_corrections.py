"""Runs and models from before the text corrections of SigLIP 2."""

import pytest
import torch

from sas.backbones.loading import load_backbone
from sas.data.dataset import get_views
from sas.pipeline.context import prepare_run
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.run import is_run_finished, run_pipeline
from sas.runs.loading import load_model
from sas.utils.tensors import read_tensors, write_tensors
from tests.backbones.model_families import save_family
from tests.conftest import CPU


@pytest.fixture(scope="module")
def siglip2(tmp_path_factory):
    return load_backbone(str(save_family(("SigLIP 2", "transformers"), tmp_path_factory.mktemp("siglip2"))), CPU)


@pytest.fixture
def build_context(dataset, tmp_path):
    def build_context(backbone):
        values = {"backbone": backbone.name, "precision": "fp32", "shots": 2, "train.max_steps": 1}
        values |= {"probe.skip": True, "shield.refit": False, "evaluation.saliency_classes": 0}
        return prepare_run(dataset, tmp_path / "run", load_config_overrides(None, values), lambda *_: backbone)

    return build_context


@pytest.mark.parametrize("name", ["clip", "siglip", "open_clip", "open_clip_siglip"])
def test_other_backbones_have_no_text_corrections(name, tiny_backbone):
    assert tiny_backbone(name).text.tokenizer.corrections == ()


def test_result_without_text_corrections_is_stale(siglip2, build_context):
    uncorrected_backbone = siglip2.with_text_corrections([])
    run_pipeline(build_context(uncorrected_backbone))
    assert is_run_finished(build_context(uncorrected_backbone))
    assert not is_run_finished(build_context(siglip2))
    assert uncorrected_backbone.fingerprint != siglip2.fingerprint


def test_load_model_applies_only_recorded_text_corrections(siglip2, build_context, dataset):
    context = build_context(siglip2)
    run_pipeline(context, "train")

    def compute_logits():
        model = load_model(context.directory.path)
        classes = model.resolve_class_names(["Oak", "Elm"])
        return model.classifier.predict_logits(get_views(dataset.test), classes), model.backbone

    corrected_logits, backbone = compute_logits()
    assert backbone.text.tokenizer.build_input_ids("Oak", 1) == siglip2.text.tokenizer.build_input_ids("oak", 1)

    tensor_groups, metadata = read_tensors(context.directory.model_path)
    del metadata["backbone"]["text_corrections"]  # as in format 1
    write_tensors(context.directory.model_path, tensor_groups, metadata)
    uncorrected_logits, backbone = compute_logits()
    assert backbone.text.tokenizer.encode("Oak", follows_context=True) == siglip2.text.tokenizer.encode_normalized(
        "Oak"
    )
    assert not torch.allclose(uncorrected_logits, corrected_logits)
