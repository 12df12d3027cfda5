"""`make test-cuda` runs these on a GPU. Elsewhere they are skipped."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from sas.backbones.hardware import Hardware
from sas.backbones.loading import load_backbone
from sas.config import TrainConfig
from sas.errors import SasError
from sas.methods.coop import CoOp
from sas.methods.registry import METHODS, get_method_class
from sas.pipeline.context import prepare_run
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.run import run_pipeline
from sas.runs.loading import load_model
from sas.testing.fixture import TRAINING_CLASSES, MethodFixture, generate_fixture_images
from sas.training.trainer import Trainer, train_method

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
TRAIN_CONFIG = TrainConfig(optimiser="sgd", batch_size=6, max_steps=8, learning_rate=1e-3, views=None)


@pytest.fixture(scope="module")
def fixture_images(tmp_path_factory):
    return generate_fixture_images(tmp_path_factory.mktemp("fixture_images"))


@pytest.fixture(scope="module")
def build(model_directory, fixture_images):
    @cache
    def load_cached_backbone(name, device, precision):
        return load_backbone(str(model_directory(name)), Hardware(torch.device(device), precision))

    def build(method_class, device="cuda", precision="fp32", name="clip"):
        return (
            MethodFixture(
                method_class, method_class.Options(), load_cached_backbone(name, device, precision), fixture_images
            )
            .build()
            .to(device)
        )

    return build


def train(method, fixture_images, **overrides):
    losses = train_method(
        method,
        TRAINING_CLASSES,
        fixture_images.shots,
        TRAIN_CONFIG.model_copy(update=overrides),
        1,
        fixture_images.pseudo,
    )
    return losses, method.state_dict()


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize(("backbone", "precision"), [("clip", "fp32"), ("siglip", "bf16")])
def test_train_method_supports_every_method_on_gpu(name, backbone, precision, build, fixture_images):
    losses, state = train(build(get_method_class(name), "cuda", precision, backbone), fixture_images)
    assert len(losses) == (0 if name in ("zero_shot", "tip_adapter") else 8)
    assert all(tensor.isfinite().all() for tensor in state.values())


@pytest.mark.parametrize("name", ["clip", "open_clip"])
@pytest.mark.parametrize("method", ["coop", "cocoop", "maple", "promptsrc"])
def test_gpu_logits_match_cpu(name, method, build, fixture_images):
    logits = []
    for device in ("cpu", "cuda"):
        model = build(get_method_class(method), device, name=name)
        fixture = MethodFixture(type(model), model.options, model.backbone, fixture_images)
        logits.append(fixture.evaluate(model, TRAINING_CLASSES).logits.cpu())
    assert_close(*logits, atol=1e-2, rtol=0)  # convolutions are in TF32


@pytest.mark.parametrize("name", ["coop", "cocoop", "maple", "promptsrc"])
def test_training_steps_do_not_synchronize_with_gpu(name, build, fixture_images):
    pseudo = fixture_images.pseudo
    config = TRAIN_CONFIG.model_copy(update={"max_steps": 20})
    trainer = Trainer(
        build(get_method_class(name), precision="bf16"), TRAINING_CLASSES, fixture_images.shots * 20, config, 1, pseudo
    )
    step_iterator = trainer.iterate_steps(range(12))
    for _ in range(6):
        next(step_iterator)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(step_iterator)) == 6
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", ["coop", "cocoop", "maple", "promptsrc"])
def test_compiled_steps_match_eager_steps_on_gpu(name, build, fixture_images):
    results = [train(build(get_method_class(name)), fixture_images, compile=compiled) for compiled in (False, True)]
    assert_close(*results, atol=1e-2, rtol=1e-2)


def test_train_method_reports_step_of_nonfinite_loss(build, fixture_images):
    class Diverging(CoOp):
        def forward(self, *arguments):
            return replace(super().forward(*arguments), losses={"anchor": self.context.sum() * torch.nan})

    with pytest.raises(SasError, match="'anchor' loss is nan at step 1"):
        train(build(Diverging), fixture_images)


@pytest.mark.parametrize(("method", "precision"), [("coop", "auto"), ("maple", "fp16"), ("tip_adapter_f", "fp32")])
def test_pipeline_finishes_and_model_loads_on_gpu(method, precision, model_directory, dataset, tmp_path):
    (tmp_path / "attributes.yaml").write_text("apple: {spurious: [snow]}\nplum: {spurious: [moss]}\n")
    overrides = {"backbone": model_directory("clip"), "pseudo.object_model": model_directory("dino"), "shots": 4}
    overrides |= {
        "attributes": tmp_path / "attributes.yaml",
        "method": method,
        "precision": precision,
        "train.max_steps": 6,
    }
    overrides |= {"pseudo.gate": False, "shield.stand_down": False, "shield.weight": 1}
    results = run_pipeline(prepare_run(dataset, tmp_path / "run", load_config_overrides(None, overrides)))
    assert results.shield.parts == ["local loss", "neutral refit"]
    model = load_model(tmp_path / "run")
    logits = model.classifier.predict_logits([sample.view for sample in dataset.test], model.classes)
    assert model.backbone.device.type == "cuda"
    assert logits.isfinite().all()
