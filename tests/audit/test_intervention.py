from dataclasses import replace

import numpy as np
import pytest

from sas.audit.config import AuditConfig
from sas.audit.dataset import TEST, TRAIN, UNKNOWN, VALIDATION, EmbeddingDataset
from sas.audit.inputs import AuditInputs, ImageAccessor
from sas.audit.prompts import PromptEmbeddings
from sas.audit.report import render_audit_report
from sas.audit.runner import AuditRunner
from sas.evaluation.estimates import estimate_swap_effect

CONFIG = AuditConfig(
    steps=60, mitigations=["plain", "background_swap"], pixels={"heatmaps": 0, "failures": 2, "grid": 4}
)
SPLITS = np.repeat([TRAIN, VALIDATION, TEST], [80, 40, 80])
LABELS = np.arange(200) % 2
FOREGROUND_MASK = np.pad(np.ones((8, 8), dtype=bool), 4)
AXES = np.eye(3, dtype=np.float32)
PROMPTS = PromptEmbeddings(
    classes=np.stack([-AXES[0], AXES[0]]),
    neutral=AXES[2],
    concept_names=("night", "<i>day", "fog"),
    concepts=np.stack([-AXES[1], AXES[1], AXES[2]]),
    spurious_mask=np.array([[True, False, False], [False, True, True]]),
    core_mask=np.zeros((2, 3), dtype=bool),
    pairs=np.zeros((2, 0, 3)),
)


def embed_images(images):
    """Embed the red level of the foreground, the green level of the top rows, and a constant."""
    foreground = images[:, 6:10, 6:10, 0].mean((1, 2))
    background = images[:, :2, :, 1].mean((1, 2))
    return np.c_[foreground - 128, background - 128, np.full(len(images), 10)].astype(np.float32)


def create_inputs(has_shortcut, foreground_noise, mask=FOREGROUND_MASK):
    """Create images without groups. With `has_shortcut`, the background follows the class in training only."""
    rng = np.random.default_rng(0)
    backgrounds = np.where(has_shortcut & (SPLITS == TRAIN), LABELS, rng.integers(2, size=200))
    images = np.zeros((200, 16, 16, 3), dtype=np.uint8)
    images[..., 1] = (68 + 120 * backgrounds + rng.integers(-9, 10, 200))[:, None, None]
    images[:, 4:12, 4:12] = 128
    images[:, 4:12, 4:12, 0] = rng.normal(108 + 40 * LABELS, foreground_noise)[:, None, None]
    return AuditInputs(
        name="images",
        dataset=EmbeddingDataset(embed_images(images), LABELS, np.full(200, UNKNOWN)),
        splits=SPLITS,
        class_names=["owl", "lark"],
        value_names=[],
        sample_names=[f"{index}.png" for index in range(200)],
        prompts=PROMPTS,
        images=ImageAccessor(
            load=images.__getitem__,
            embed=embed_images,
            predict_foreground_masks=lambda indices: np.stack([mask] * len(indices)),
        ),
    )


@pytest.fixture(scope="module")
def shortcut_outputs():
    return AuditRunner(create_inputs(has_shortcut=True, foreground_noise=14), CONFIG).run()


def test_intervention_detects_background_reliance_on_balanced_test_split(shortcut_outputs):
    results = shortcut_outputs.results
    assert (results.verdict, results.reliance.evidence, results.reliance.sample_count) == (
        "detected",
        "background_swap",
        80,
    )
    assert results.reliance.reliance > 0.5


def test_intervention_verifies_only_cues_of_class_backgrounds(shortcut_outputs):
    cues = {cue.text: cue.verified for result in shortcut_outputs.results.background_swap for cue in result.cues}
    assert cues == {"night": True, "<i>day": True, "fog": False}


def test_recommendation_without_groups_is_selected_on_swapped_validation_images(shortcut_outputs):
    results = shortcut_outputs.results
    assert results.recommendation.mitigation == "background_swap"
    assert results.mitigations["background_swap"].swap_accuracy > results.model.swap_accuracy + 30


def test_report_shows_swapped_failures_with_heatmaps(shortcut_outputs):
    report = render_audit_report(shortcut_outputs.results, shortcut_outputs.failures)
    assert report.count('alt="evidence for the wrong class"') == 2
    assert "<i>day" not in report
    for failure in shortcut_outputs.results.failures:
        assert failure.label != failure.predicted


def test_intervention_clears_model_that_ignores_backgrounds():
    results = AuditRunner(create_inputs(has_shortcut=False, foreground_noise=3), CONFIG).run().results
    assert (results.verdict, results.recommendation) == ("not_detected", None)
    assert results.next_step.startswith("Keep the model")


def test_intervention_tests_supplied_classifier_instead_of_erm_head():
    inputs = create_inputs(has_shortcut=True, foreground_noise=3)
    accessor = replace(inputs.images, classify=lambda images: embed_images(images)[:, 1:2] * [-1, 1])
    inputs = replace(inputs, images=accessor, predictions=LABELS, prompts=None)
    assert AuditRunner(
        inputs, CONFIG.model_copy(update={"mitigations": []})
    ).run().results.reliance.reliance == pytest.approx(1)


def test_intervention_gives_no_verdict_on_scenes():
    inputs = create_inputs(has_shortcut=True, foreground_noise=3, mask=np.ones((16, 16), dtype=bool))
    results = AuditRunner(inputs, CONFIG).run().results
    assert results.verdict == "unknown"
    assert "scenes or textures" in results.reliance.reason


def test_swap_interval_widens_when_backgrounds_repeat():
    correct_masks = np.stack([np.ones(80, dtype=bool), np.arange(80) % 4 > 0])
    labels = np.zeros(80, dtype=int)
    distinct = estimate_swap_effect(correct_masks, labels, np.tile(np.arange(80), (2, 1)))
    repeated = estimate_swap_effect(correct_masks, labels, np.tile(np.arange(80) % 4, (2, 1)))
    assert distinct.value == repeated.value == pytest.approx(0.25)
    assert repeated.standard_error > 3 * distinct.standard_error
