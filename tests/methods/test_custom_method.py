"""The `python -m sas.testing` command, the example methods, and a failing case for each conformance check."""

import inspect
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import typer
from torch import nn
from typer.testing import CliRunner

from examples.deep_prompts import DeepPrompts
from examples.own_method import TextAdapter
from sas.testing import checks
from sas.testing.__main__ import main
from sas.testing.fixture import MethodFixture
from sas.testing.tiny_models import save_clip


def run_command(*arguments):
    app = typer.Typer()
    app.command()(main)
    return CliRunner().invoke(app, arguments)


def test_text_adapter_example_passes_on_every_backbone():
    result = run_command("examples.own_method:TextAdapter", "--options", "{rank: 4}")
    assert result.exit_code == 0, result.stdout
    assert result.stdout.count("8 of 8 checks passed") == 5


def test_deep_prompts_example_passes_checks(tiny_backbone, fixture_images):
    fixture = MethodFixture(DeepPrompts, DeepPrompts.Options(), tiny_backbone(), fixture_images)
    for check in checks.CHECKS:
        check(fixture)


def test_manual_contains_deep_prompts_example():
    assert inspect.getsource(DeepPrompts) in (Path(__file__).parents[2] / "docs" / "extending.md").read_text()


class UnusedParameter(TextAdapter):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.unused = nn.Parameter(torch.zeros(1))


def test_command_reports_failed_check(monkeypatch):
    monkeypatch.setattr("sas.testing.__main__.BACKBONE_SAVERS", {"clip": save_clip})
    result = run_command(f"{__name__}:UnusedParameter")
    assert result.exit_code == 1
    assert "FAILED check_parameter_gradients: The method's loss has a zero gradient for unused." in result.stdout


def test_command_rejects_unknown_option():
    assert run_command("coop", "--options", "{context_lenght: 4}").exit_code == 1


class RegistersBackbone(TextAdapter):
    def __init__(self, backbone, *arguments):
        super().__init__(backbone, *arguments)
        self.tower = backbone.image


class NegatesGradients(TextAdapter):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        for parameter in self.parameters():
            parameter.register_hook(torch.neg)


class DetachesCandidates(TextAdapter):
    def forward(self, images, classes, candidates=None):
        scores = super().forward(images, classes, candidates)
        return scores if candidates is None else replace(scores, logits=scores.logits.detach())


class UnregisteredState(TextAdapter):
    logit_multiplier = 1.0

    def end_epoch(self, epoch, epochs):
        self.logit_multiplier += 1

    def forward(self, *arguments):
        scores = super().forward(*arguments)
        return replace(scores, logits=self.logit_multiplier * scores.logits)


class IgnoresUnseenNames(TextAdapter):
    def forward(self, images, classes, candidates=None):
        class_infos = (
            class_info if class_info.trained_index is not None else replace(class_info, name="x")
            for class_info in classes
        )
        return super().forward(images, replace(classes, categories=tuple(class_infos)), candidates)


class SortsCandidates(TextAdapter):
    def forward(self, images, classes, candidates=None):
        return super().forward(images, classes, None if candidates is None else candidates.sort().values)


@pytest.mark.parametrize(
    ("method_class", "check", "message"),
    [
        (RegistersBackbone, checks.check_backbone_frozen, "contains backbone parameters"),
        (NegatesGradients, checks.check_loss_decreases, "The loss did not decrease"),
        (DetachesCandidates, checks.check_local_loss_gradients, "depends on no trainable parameter"),
        (UnregisteredState, checks.check_state_dict_round_trip, "logits differ after load_state_dict"),
        (UnregisteredState, checks.check_checkpoint_resume, "Resuming from a checkpoint changed"),
        (IgnoresUnseenNames, checks.check_unseen_classes, "identical logits"),
        (SortsCandidates, checks.check_candidate_logits, "depend on other images or their candidates"),
    ],
)
def test_check_detects_faulty_method(method_class, check, message, tiny_backbone, fixture_images):
    with pytest.raises(AssertionError, match=message):
        check(MethodFixture(method_class, method_class.Options(), tiny_backbone(), fixture_images))
