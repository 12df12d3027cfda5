import json
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from sas.audit.dataset import EmbeddingDataset
from sas.audit.pseudo_labels import select_confident_samples
from sas.audit.ssa import SSAConfig, SSADetector
from sas.errors import SasError
from sas.testing.synthetic import GaussianCase

FAST_CONFIG = SSAConfig(T=100, threshold_update_every=50, lr=0.01)
SHORTCUT_CASE = GaussianCase(agreement=0.95)
IMBALANCED_CASE = GaussianCase(class_probabilities=(0.77, 0.23), unit_length=True)


def create_arrays(case, last_group_size=None):
    rng = np.random.default_rng(0)
    train = case.sample_dataset(4800, rng, is_training=True)
    labeled = case.sample_dataset(1200, rng, is_training=False)
    if last_group_size is not None:
        last_group_mask = labeled.group_ids == 3
        labeled = labeled[~last_group_mask | (np.cumsum(last_group_mask) <= last_group_size)]
    return {
        "du_embeddings": train.features,
        "du_labels": train.labels,
        "dl_embeddings": labeled.features,
        "dl_labels": labeled.labels,
        "dl_spurious": labeled.attributes,
    }


ARRAYS = create_arrays(SHORTCUT_CASE)


@pytest.mark.parametrize(
    ("arrays", "expected_detected", "expected_risk"),
    [
        (ARRAYS, True, "moderate"),
        (create_arrays(GaussianCase()), False, "low"),
        (create_arrays(GaussianCase(class_separation=3.5, hard_separation=0.7)), False, "low"),
        (create_arrays(replace(IMBALANCED_CASE, agreement=0.95)), True, "moderate"),
        (create_arrays(IMBALANCED_CASE), False, "low"),
        (create_arrays(GaussianCase(), last_group_size=0), None, "unknown"),
        (create_arrays(SHORTCUT_CASE, last_group_size=0), None, "unknown"),
        (create_arrays(replace(SHORTCUT_CASE, agreement=0.99), last_group_size=12), True, "moderate"),
    ],
    ids=[
        "shortcut",
        "independent",
        "hard",
        "imbalanced shortcut",
        "imbalanced",
        "absent group",
        "shortcut with absent group",
        "shortcut with tiny group",
    ],
)
def test_ssa_detector_reports_expected_verdict(arrays, expected_detected, expected_risk):
    report = SSADetector(FAST_CONFIG).fit(**arrays).get_report()
    assert (report["shortcut_detected"], report["risk_level"]) == (expected_detected, expected_risk)
    json.dumps(report, allow_nan=False)


def test_ssa_detector_defaults_recover_attribute_and_improve_worst_group():
    detector = SSADetector().fit(**ARRAYS)
    train = SHORTCUT_CASE.sample_dataset(4800, np.random.default_rng(0), is_training=True)
    metrics = detector.get_report()["metrics"]
    assert np.mean(detector.pseudo_attributes_ == train.attributes) > 0.99
    assert (metrics["n_labeled"], metrics["n_unlabeled"]) == (1200, 4800)
    assert metrics["worst_group_acc_before"] < 0.6 < 0.8 < metrics["worst_group_acc"]
    # A verdict based on the residual gap would miss this shortcut.
    assert metrics["gap"] == metrics["avg_acc"] - metrics["worst_group_acc"] < 0.1
    assert detector.shortcut_detected_


def test_ssa_detector_is_deterministic_with_string_labels_and_custom_config():
    names = np.array(["cat", "dog"], dtype=object)
    arrays = ARRAYS | {key: names[ARRAYS[key]] for key in ("du_labels", "dl_labels")}
    config = SSAConfig(T=100, lr=0.05, hidden_dim=8, dropout=0.1, ssa_gap_threshold=0.8)
    detector = clone(SSADetector(config)).fit(**arrays)
    assert detector.shortcut_detected_ is False
    assert detector.reliance_.aligned == {"cat": "0", "dog": "1"}
    assert np.mean(detector.predict(arrays["dl_embeddings"]) == arrays["dl_labels"]) > 0.8
    assert clone(detector).fit(**arrays).get_report() == detector.get_report()


def test_ssa_detector_audits_supplied_predictions():
    assert SSADetector(FAST_CONFIG).fit(**ARRAYS, dl_predictions=ARRAYS["dl_labels"]).shortcut_detected_ is False


def test_select_confident_samples_equalizes_group_sizes():
    pseudo_labeled = EmbeddingDataset(np.zeros((7, 1)), np.zeros(7, int), np.array([0, 0, 0, 0, 0, 1, 1]))
    confidences = np.array([0.96, 1.0, 1.0, 1.0, 0.97, 0.99, 0.6])
    # The second group has 3 labeled samples and 1 confident one, so the first adds 2 to its 2, despite the tie.
    assert select_confident_samples(pseudo_labeled, confidences, np.array([[2, 3]]), 0.95).tolist() == [1, 2, 5]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"du_embeddings": np.where(np.eye(4800, 32), np.nan, 1)}, "'du_embeddings' has NaN"),
        ({"dl_embeddings": np.full((1200, 32), 1e300)}, "infinite"),
        ({"dl_spurious": np.full(1200, np.nan)}, "no NaN"),
        ({"dl_labels": ARRAYS["dl_labels"][1:]}, "1200 embeddings"),
        ({"dl_embeddings": ARRAYS["dl_embeddings"][:, 1:]}, "31 columns"),
        ({"du_embeddings": np.empty((0, 32))}, "not empty"),
        ({"du_labels": np.zeros(4800), "dl_labels": np.zeros(1200)}, "two classes"),
        ({"du_labels": np.zeros(4800)}, "no training samples"),
        ({"du_labels": ARRAYS["du_labels"] - 1}, "label -1"),
        ({"dl_spurious": ARRAYS["dl_spurious"] - 1}, "unknown for some samples"),
        ({"dl_predictions": np.full(1200, 7)}, "not labels"),
        ({"dl_spurious": np.arange(1200) // 2, "dl_labels": np.arange(1200) % 2}, "No group has 2 samples"),
    ],
)
def test_ssa_detector_rejects_invalid_input(overrides, message):
    with pytest.raises(SasError, match=message):
        SSADetector(FAST_CONFIG).fit(**ARRAYS | overrides)


def test_ssa_detector_gives_no_verdict_for_single_attribute_value():
    assert SSADetector(FAST_CONFIG).fit(**ARRAYS | {"dl_spurious": np.ones(1200)}).shortcut_detected_ is None


def test_ssa_report_requires_fit():
    with pytest.raises(NotFittedError):
        SSADetector().get_report()


def test_ssa_config_rejects_single_fold():
    with pytest.raises(ValidationError):
        SSAConfig(K=1)
