import math
import random
import sys
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from sas.backbones.backbone import ImageBatch
from sas.backbones.edits import Edit
from sas.backbones.step_text_cache import StepTextFeatureCache
from sas.config import TrainConfig
from sas.data.classes import LabelSpace, build_pseudo_category
from sas.data.dataset import get_views
from sas.data.images import View
from sas.errors import SasError
from sas.methods.building import build_method
from sas.methods.coop import CoOp
from sas.methods.registry import METHODS, get_method_class
from sas.testing.fixture import TRAINING_CLASSES, generate_fixture_images
from sas.training import trainer
from sas.training.dataloader import BatchLoader
from sas.training.objective import LocalLossInputs, Objective, TrainingBatch
from sas.training.schedule import Schedule
from sas.training.trainer import train_method
from sas.utils.tensors import read_tensors
from tests.images import save_image

TRAIN_CONFIG = TrainConfig(batch_size=8, max_steps=6, learning_rate=0.01)


@pytest.fixture(scope="module")
def pseudo(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pseudo")
    images = {
        attribute: [View(save_image(directory / f"{attribute}{index}.png", (shade,) * 3, index)) for index in range(3)]
        for attribute, shade in [("snow", 230), ("coal", 20)]
    }
    return LocalLossInputs(2.0, {0: ["snow", "coal"], 2: ["coal"]}, images)


@pytest.fixture
def train(tiny_backbone, dataset):
    def train(method_class=CoOp, config=TRAIN_CONFIG, **arguments):
        torch.manual_seed(0)
        method = method_class(tiny_backbone(), dataset.classes, method_class.Options())
        losses = train_method(method, dataset.classes, dataset.train, config, seed=1, **arguments)
        return method.state_dict(), losses

    return train


@pytest.mark.parametrize("name", ["coop", "clip_adapter"])
def test_train_method_reduces_both_loss_terms(name, train, pseudo):
    _, losses = train(get_method_class(name), TrainConfig(max_steps=40, learning_rate=0.02), pseudo=pseudo)
    for term in ("classification", "local"):
        assert losses[-1][term] < 0.9 * losses[0][term]


@pytest.mark.parametrize("views", [3, None])
def test_train_method_with_zero_weight_equals_baseline(views, train, pseudo):
    config = TRAIN_CONFIG.model_copy(update={"views": views})
    baseline, losses = train(config=config)
    assert_close(train(config=config, pseudo=replace(pseudo, weight=0.0))[0], baseline, atol=0, rtol=0)
    # With a vanishing weight pseudo images are sampled, which must not change the real images.
    assert_close(train(config=config, pseudo=replace(pseudo, weight=1e-20))[0], baseline)
    shielded, shielded_losses = train(config=config, pseudo=pseudo)
    assert shielded_losses[0]["classification"] == losses[0]["classification"]
    assert not torch.allclose(shielded["context"], baseline["context"])


def test_objective_computes_equation_3_over_global_batch(tiny_backbone, dataset, pseudo):
    backbone = tiny_backbone()
    classes = dataset.classes
    shots = dataset.train[::2]
    method = CoOp(backbone, classes, CoOp.Options())
    labels = [shot.label for shot in shots]
    draws = pseudo.sampler.sample_pseudo_images(labels, random.Random(0))

    def embed_views(views):
        return ImageBatch(features=backbone.embed_images(views))

    expected = 0
    for shot, draw in zip(shots, draws, strict=True):
        assert (draw is None) == (shot.label == 1)
        if draw:
            attributes = pseudo.attributes[shot.label]
            local_set = LabelSpace((classes[shot.label], *map(build_pseudo_category, attributes)))
            logits = method(embed_views([shot.view, pseudo.images[draw.attribute][draw.image]]), local_set).logits
            expected += cross_entropy(logits, torch.tensor([0, 1 + attributes.index(draw.attribute)]), reduction="sum")

    pseudo_images = embed_views([pseudo.images[draw.attribute][draw.image] for draw in draws if draw])
    local = pseudo.sampler.build_batch(labels, draws, backbone.device)
    batch = TrainingBatch(
        embed_views(get_views(shots)), torch.tensor(labels), 0.5, 2 * len(shots), local, pseudo_images
    )
    assert_close(Objective(method, classes, 2.0)(batch)["local"], 2.0 * expected / (2 * len(shots)))


def build_pixel_batch(backbone, shots, pseudo):
    labels = [shot.label for shot in shots]
    draws = pseudo.sampler.sample_pseudo_images(labels, random.Random(0))
    pseudo_images = ImageBatch(
        backbone.load_pixel_values([pseudo.images[draw.attribute][draw.image] for draw in draws if draw])
    )
    local = pseudo.sampler.build_batch(labels, draws, backbone.device)
    return TrainingBatch(
        ImageBatch(backbone.load_pixel_values(get_views(shots))),
        torch.tensor(labels),
        1,
        len(shots),
        local,
        pseudo_images,
    )


@pytest.mark.parametrize("name", ["coop", "cocoop", "maple", "promptsrc", "lasp", "tcp"])
def test_objective_feature_reuse_preserves_losses_and_gradients(name, tiny_backbone, dataset, pseudo, monkeypatch):
    backbone = tiny_backbone()
    method_class = get_method_class(name)
    method = method_class(backbone, dataset.classes, method_class.Options()).eval()
    batch = build_pixel_batch(backbone, dataset.train[::2], pseudo)

    def compute_gradients():
        terms = Objective(method, dataset.classes, 2.0)(batch)
        losses = terms["local"], sum(terms.values())
        return terms, [torch.autograd.grad(loss, list(method.parameters()), retain_graph=True) for loss in losses]

    with_reuse = compute_gradients()
    monkeypatch.setattr(ImageBatch, "encode", lambda images, tower: tower(images.pixels))
    monkeypatch.setattr(StepTextFeatureCache, "encode", lambda _, encode, texts, *others: encode(texts))
    assert_close(with_reuse, compute_gradients(), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("name", ["coop", "maple", "promptsrc", "lasp"])
def test_objective_encodes_each_text_once_per_step(name, tiny_backbone, dataset, pseudo):
    backbone = tiny_backbone()
    method_class = get_method_class(name)
    counts = []
    objective = Objective(method_class(backbone, dataset.classes, method_class.Options()).eval(), dataset.classes, 2.0)
    batch = build_pixel_batch(backbone, dataset.train[::2], pseudo)
    with backbone.text.register_forward_pre_hook(lambda _, arguments: counts.append(len(arguments[0]))):
        objective(batch)
        objective(batch)
    assert counts == [len(dataset.classes), len(pseudo.images)] * 2


def test_step_text_cache_distinguishes_prompts(tiny_backbone):
    backbone = tiny_backbone()
    texts = ["apple", "plum"]
    first, second = (torch.nn.Parameter(torch.randn(2, backbone.text.width)) for _ in range(2))
    per_text_context = torch.nn.Parameter(torch.randn(2, 2, backbone.text.width))
    calls = [
        (texts, first),
        (texts, second),
        (["fig", "plum", "fig"], first),
        (texts, per_text_context),
        (texts[::-1], per_text_context),
    ]
    calls += [(texts, first, [edit]) for edit in (Edit(1, second), Edit(1, first), Edit(1, first, keep=0.5))]

    def encode_all():
        return [backbone.encode_texts(*call).mul_(2) for call in calls]

    assert_close(backbone.step_text_cache.enable()(encode_all)(), encode_all())


def test_batch_loader_workers_return_same_batches(tiny_backbone, dataset, pseudo):
    schedule = Schedule(TRAIN_CONFIG.model_copy(update={"views": None}), len(dataset.train), seed=1)
    batch_loader = BatchLoader(
        build_method("maple", {}, tiny_backbone(), dataset.classes),
        len(dataset.classes),
        dataset.train,
        pseudo,
        schedule,
        slice(None),
    )
    pixels = []
    for batch_loader.worker_count in (0, 2):
        pixels.append(
            [(batch.images.pixels, batch.pseudo_images.pixels) for batch in batch_loader.iterate_batches(range(1, 4))]
        )
    assert_close(*pixels, atol=0, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="there are no workers elsewhere")
def test_batch_loader_forks_workers(tiny_backbone, dataset):
    class Unpicklable(list):
        pass

    schedule = Schedule(TRAIN_CONFIG, len(dataset.train), seed=1)
    batch_loader = BatchLoader(
        build_method("maple", {}, tiny_backbone(), dataset.classes),
        len(dataset.classes),
        Unpicklable(dataset.train),
        None,
        schedule,
        slice(None),
    )
    batch_loader.worker_count = 1
    assert len(list(batch_loader.iterate_batches(range(2)))) == 2


def test_cached_views_match_pixel_training(train):
    class FromPixels(CoOp):
        needs_pixels = True

    assert_close(train(FromPixels)[0], train()[0], atol=1e-4, rtol=0)


def test_train_method_resumes_to_same_weights(train, pseudo, tmp_path, monkeypatch):
    class Interrupted(CoOp):
        def end_epoch(self, epoch, epochs):
            if epoch == 1:
                raise KeyboardInterrupt

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    path = tmp_path / "checkpoint.safetensors"
    with pytest.raises(KeyboardInterrupt):
        train(Interrupted, pseudo=pseudo, checkpoint_path=path)
    assert len(read_tensors(path)[1]["losses"]) == 3
    assert_close(train(pseudo=pseudo, checkpoint_path=path), train(pseudo=pseudo), atol=0, rtol=0)


def test_train_method_reports_step_and_term_of_nonfinite_loss(train):
    class Diverging(CoOp):
        def forward(self, *arguments):
            return replace(super().forward(*arguments), losses={"anchor": self.context.sum() * math.nan})

    with pytest.raises(SasError, match="'anchor' loss is nan at step 1"):
        train(Diverging)


def test_schedule_warms_up_then_decays_over_all_epochs():
    config = TrainConfig(epochs=4, max_steps=None, warmup_epochs=1, decay_every="epoch", batch_size=4)
    schedule = Schedule(config, shot_count=10, seed=1)
    rates = [schedule.get_learning_rate(step) for step in range(schedule.steps)]
    assert rates == pytest.approx([rate for rate in (1e-5, 0.002, 0.00170711, 0.001) for _ in range(2)], rel=1e-5)
    assert len({*schedule.get_batch_indices(0), *schedule.get_batch_indices(1)}) == 8
    assert schedule.get_batch_indices(0) != schedule.get_batch_indices(2)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("zero_shot", "tip_adapter")])
def test_static_local_batch_has_same_losses_and_gradients(name, tiny_backbone, tmp_path):
    images = generate_fixture_images(tmp_path)
    method = build_method(name, {}, tiny_backbone(), TRAINING_CLASSES).eval()  # without dropout
    method.prepare(images.shots, TRAINING_CLASSES)
    results = []
    for is_static in (False, True):
        schedule = Schedule(TrainConfig(batch_size=6, compile=is_static), len(images.shots), seed=1)
        loader = BatchLoader(method, len(TRAINING_CLASSES), images.shots, images.pseudo, schedule, slice(None))
        batch = next(loader.iterate_batches(range(1)))
        assert len(batch.local_batch.targets) == (12 if is_static else 8)
        terms = Objective(method, TRAINING_CLASSES, 2.0)(batch)
        parameters = [parameter for parameter in method.parameters() if parameter.requires_grad]
        results.append((terms, torch.autograd.grad(sum(terms.values()), parameters, materialize_grads=True)))
    assert_close(*results, atol=1e-3, rtol=1e-3)
