"""Conformance checks for `Method` subclasses. A check that fails raises `AssertionError`."""

import random
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from safetensors.torch import load, save
from torch import Tensor

from sas.data.classes import LabelSpace
from sas.errors import format_truncated_list
from sas.methods.method import Method
from sas.testing.fixture import TRAIN_CONFIG, TRAINING_CLASSES, UNSEEN_CLASSES, MethodFixture
from sas.training import trainer
from sas.training.objective import LocalLossInputs, Objective, TrainingBatch
from sas.training.trainer import is_trainable

ABSOLUTE_TOLERANCE = 1e-3  # between forward passes that batch the same inputs differently


def check_backbone_frozen(fixture: MethodFixture) -> None:
    """Check that training neither changes nor saves the backbone, and leaves its embedding cache valid."""
    method = fixture.shielded
    backbone = fixture.backbone
    backbone_parameters = [*backbone.text.parameters(), *backbone.image.parameters()]
    is_frozen = not any(parameter.requires_grad for parameter in backbone_parameters)
    _require(is_frozen, "Backbone parameters have requires_grad=True. Use AdaptedTowers.")
    initial_state = fixture.initial_backbone_state
    _require_equal_states(fixture.capture_backbone_state(), initial_state, "Training changed the backbone's")
    backbone_pointers = {parameter.data_ptr() for parameter in backbone_parameters}
    saved_names = [name for name, tensor in method.state_dict().items() if tensor.data_ptr() in backbone_pointers]
    _require(not saved_names, f"The state_dict contains backbone parameters: {format_truncated_list(saved_names)}.")
    cached_features = {
        "image features": backbone.embed_images(fixture.views),
        "text features": backbone.embed_texts(TRAINING_CLASSES.prompts),
    }
    for name, features in cached_features.items():
        _require(_is_close(features, initial_state[name]), f"The cache contains {name} of an adapted model.")


def check_parameter_gradients(fixture: MethodFixture) -> None:
    """Check that the loss depends on every parameter, which DistributedDataParallel requires."""
    losses = _compute_losses(fixture, fixture.baseline)
    losses.pop("local")
    _require_gradients(fixture.baseline, sum(losses.values(), torch.zeros(())), "The method's loss")


def check_loss_decreases(fixture: MethodFixture) -> None:
    """Check that training reduces the loss, with and without the local loss. Training-free methods pass."""
    untrained_method = fixture.build()
    untrained_method.prepare(fixture.images.shots, TRAINING_CLASSES)
    if not is_trainable(untrained_method):
        return
    initial_losses = _compute_losses(fixture, untrained_method)
    for method, excluded_term in ((fixture.baseline, "local"), (fixture.shielded, None)):
        final_losses = _compute_losses(fixture, method)
        initial_loss = sum(loss.item() for name, loss in initial_losses.items() if name != excluded_term)
        final_loss = sum(loss.item() for name, loss in final_losses.items() if name != excluded_term)
        _require(
            final_loss < initial_loss,
            f"The loss did not decrease in {TRAIN_CONFIG.max_steps} steps: {initial_loss:.4f} to {final_loss:.4f}.",
        )


def check_local_loss_gradients(fixture: MethodFixture) -> None:
    """Check that the local loss depends on every parameter, and changes the trained model."""
    method = fixture.shielded
    # Unequal attribute counts make the sampler pad the candidates.
    local_loss_inputs = replace(fixture.images.pseudo, attributes={0: ["snow", "coal"], 2: ["coal"]})
    _require_gradients(method, _compute_losses(fixture, method, local_loss_inputs)["local"], "The local loss")
    if is_trainable(method):
        shielded_logits = fixture.evaluate(method, TRAINING_CLASSES).logits
        baseline_logits = fixture.evaluate(fixture.baseline, TRAINING_CLASSES).logits
        _require(not torch.equal(shielded_logits, baseline_logits), "The local loss has no effect on the logits.")


def check_state_dict_round_trip(fixture: MethodFixture) -> None:
    """Check loading as in `sas predict`: into an instance with another seed, without a call of `prepare`."""
    method = fixture.shielded
    loaded_method = fixture.build(seed=1)
    state_dict = {name: tensor.contiguous().clone() for name, tensor in method.state_dict().items()}
    loaded_method.load_state_dict(load(save(state_dict)))
    for classes in (TRAINING_CLASSES, UNSEEN_CLASSES):
        _require(
            _is_close(fixture.evaluate(loaded_method, classes).logits, fixture.evaluate(method, classes).logits),
            "The logits differ after load_state_dict. Store all learned state in parameters or buffers.",
        )


def check_checkpoint_resume(fixture: MethodFixture) -> None:
    """Check that training that is interrupted and resumed ends with the weights of uninterrupted training."""
    interrupted_method = fixture.build()
    expected_state = fixture.baseline.state_dict()
    end_epoch = interrupted_method.end_epoch

    def interrupt_at_midpoint(epoch: int, epochs: int) -> None:
        if 2 * epoch == TRAIN_CONFIG.max_steps:  # an epoch is one step
            raise InterruptedError
        end_epoch(epoch, epochs)

    with TemporaryDirectory() as temporary_directory:
        checkpoint_path = Path(temporary_directory) / "checkpoint.safetensors"
        with (
            patch.object(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0),
            patch.object(interrupted_method, "end_epoch", interrupt_at_midpoint),
            suppress(InterruptedError),
        ):
            fixture.fit(interrupted_method, use_local_loss=False, checkpoint_path=checkpoint_path)
        resumed_method = fixture.fit(fixture.build(), use_local_loss=False, checkpoint_path=checkpoint_path)
    _require_equal_states(resumed_method.state_dict(), expected_state, "Resuming from a checkpoint changed")


def check_unseen_classes(fixture: MethodFixture) -> None:
    """Check the outputs for unseen classes, alone and mixed with training classes."""
    mixed_classes = LabelSpace(
        (UNSEEN_CLASSES[1], TRAINING_CLASSES[2], UNSEEN_CLASSES[0], TRAINING_CLASSES[0]), source_domain=False
    )
    image_count = len(fixture.views)
    for classes in (UNSEEN_CLASSES, mixed_classes):
        scores = fixture.evaluate(fixture.shielded, classes)
        _require_shape(scores.logits, (image_count, len(classes)), "(image_count, class_count)")
        _require(scores.logits.isfinite().all(), "The logits of unseen classes are not finite.")
        _require(len(scores.logits.T.unique(dim=0)) == len(classes), "Two different classes have identical logits.")
        feature_norms = scores.image_features.norm(dim=1)
        _require(_is_close(feature_norms, torch.ones(image_count)), "Scores.image_features is not L2-normalized.")


def check_candidate_logits(fixture: MethodFixture) -> None:
    """Check that each image's candidate logits equal those of a forward pass with only that image and those classes."""
    method = fixture.shielded
    candidates = torch.tensor([[2, 0, 1], [1, 2, 1], [0, 1, 0]])  # a repeated label is padding
    views = fixture.views[: len(candidates)]
    logits = fixture.evaluate(method, TRAINING_CLASSES, candidates, views).logits
    _require_shape(logits, tuple(candidates.shape), "(image_count, candidate_count)")
    for view, labels, image_logits in zip(views, candidates.tolist(), logits, strict=True):
        classes = LabelSpace(tuple(TRAINING_CLASSES[label] for label in dict.fromkeys(labels)))
        expected_logits = fixture.evaluate(method, classes, views=[view]).logits[0]
        _require(
            _is_close(image_logits[: len(classes)], expected_logits),
            "An image's logits depend on other images or their candidates.",
        )


CHECKS: tuple[Callable[[MethodFixture], None], ...] = (
    check_backbone_frozen,
    check_parameter_gradients,
    check_loss_decreases,
    check_local_loss_gradients,
    check_state_dict_round_trip,
    check_checkpoint_resume,
    check_unseen_classes,
    check_candidate_logits,
)


def _compute_losses(
    fixture: MethodFixture, method: Method, local_loss_inputs: LocalLossInputs | None = None
) -> dict[str, Tensor]:
    """Compute the loss terms of one training step on all shots, with fixed seeds."""
    torch.manual_seed(0)
    inputs = local_loss_inputs or fixture.images.pseudo
    labels = fixture.labels.tolist()
    pseudo_indices = inputs.sampler.sample_pseudo_images(labels, random.Random(0))
    pseudo_views = [inputs.images[index.attribute][index.image] for index in pseudo_indices if index]
    pseudo_images = fixture.load_batch(method, pseudo_views)
    local_batch = inputs.sampler.build_batch(labels, pseudo_indices, fixture.backbone.device)
    batch = TrainingBatch(fixture.load_batch(method), fixture.labels, 1.0, len(labels), local_batch, pseudo_images)
    return Objective(method, TRAINING_CLASSES, inputs.weight).train()(batch)


def _require_gradients(method: Method, loss: Tensor, loss_description: str) -> None:
    """Require a finite, nonzero gradient for every trainable parameter.

    `method` must be trained, because one factor of a zero-initialized low-rank product starts with a zero gradient.
    """
    parameters = {name: parameter for name, parameter in method.named_parameters() if parameter.requires_grad}
    if not parameters:
        return
    _require(loss.requires_grad, f"{loss_description} depends on no trainable parameter.")
    gradients = torch.autograd.grad(loss, list(parameters.values()), materialize_grads=True)
    unused_names = [name for name, gradient in zip(parameters, gradients, strict=True) if not gradient.any()]
    _require(not unused_names, f"{loss_description} has a zero gradient for {format_truncated_list(unused_names)}.")
    is_finite = all(gradient.isfinite().all() for gradient in gradients)
    _require(is_finite, f"{loss_description} has a gradient that is not finite.")


def _require_equal_states(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], message_prefix: str) -> None:
    changed_names = [
        name for name in expected if name not in actual or not torch.allclose(actual[name], expected[name])
    ]
    _require(not changed_names, f"{message_prefix} {format_truncated_list(changed_names)}.")


def _require_shape(logits: Tensor, expected_shape: tuple[int, ...], axis_names: str) -> None:
    shape = tuple(logits.shape)
    _require(shape == expected_shape, f"Scores.logits has shape {shape}. Expected {axis_names} = {expected_shape}.")


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    return torch.allclose(actual, expected, rtol=0, atol=ABSOLUTE_TOLERANCE)


def _require(condition: object, message: str) -> None:
    """Raise `AssertionError` if `condition` is false. Unlike `assert`, this also runs under `python -O`."""
    if not condition:
        raise AssertionError(message)
