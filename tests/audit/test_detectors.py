import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from sas.audit.dataset import NotApplicableError
from sas.audit.detectors.frequency import analyze_frequency_bands, filter_bands
from sas.audit.detectors.invariance import run_invariance_test
from sas.audit.detectors.permutation import compute_permutation_importance
from sas.audit.detectors.region_masks import analyze_regions, build_standard_regions
from sas.audit.detectors.spray import analyze_heatmaps, compute_occlusion_heatmaps
from sas.audit.detectors.training_dynamics import analyze_early_clusters, compute_gce_probe_losses
from sas.audit.linear_probe import HeadTrainConfig, fit_head, standardize_features
from sas.testing.synthetic import GaussianCase

IMAGE_SIZE = 32
GRAY = np.full(3, 128)
CLASS_NAMES = ["dark", "light"]
LABELS = np.arange(32) % 2
GRATING = np.sin(2 * np.pi * 7 * np.arange(IMAGE_SIZE) / IMAGE_SIZE)
CONFIG = HeadTrainConfig(class_count=2)


@pytest.fixture(scope="module")
def splits():
    case = GaussianCase(agreement=0.9, class_separation=1.5, dimension=8)
    rng = np.random.default_rng(0)
    return standardize_features(case.sample_dataset(1500, rng, True), case.sample_dataset(800, rng, False))[1]


def create_images(shortcut=None):
    """Create images whose class is the brightness of the center, with `shortcut` injected into class 1."""
    images = np.random.default_rng(0).normal(128, 12, (len(LABELS), IMAGE_SIZE, IMAGE_SIZE, 3))
    images[:, 10:22, 10:22] += (40 * LABELS - 20)[:, None, None, None]
    if shortcut == "tag":
        images[LABELS == 1, :4, -4:] = 250
    if shortcut == "grating":
        images[LABELS == 1] += 30 * GRATING[:, None]
    return images.clip(0, 255).astype(np.uint8)


def classify_images(images):
    """Classify by the center, the tag and the grating."""
    gray = images.mean(3) - 128
    tag = np.maximum(gray[:, :4, -4:].mean((1, 2)) - 20, 0)
    scores = gray[:, 10:22, 10:22].mean((1, 2)) / 10 + tag / 30 + np.abs(gray.mean(1) @ GRATING) / 100
    return np.c_[np.zeros(len(scores)), scores]


def run_spray(images):
    heatmaps = compute_occlusion_heatmaps(classify_images, images, LABELS, GRAY)
    return analyze_heatmaps(heatmaps, LABELS, CLASS_NAMES, list(map(str, range(len(images)))))


def test_gce_probe_ranks_conflicting_samples_first(splits):
    train, _ = splits
    losses, _ = compute_gce_probe_losses(train, CONFIG)
    assert roc_auc_score(train.labels != train.attributes, losses) > 0.9


def test_early_clustering_isolates_minority_groups(splits):
    train, test = splits
    table = analyze_early_clusters(train, test, test.labels == test.attributes, CONFIG, CLASS_NAMES).table
    small_clusters = [row for row in table if row["share_of_class"] < 0.3]
    assert [row["class"] for row in small_clusters] == CLASS_NAMES
    assert all(row["held_out_accuracy"] < 0.2 for row in small_clusters)


def test_permutation_importance_ranks_shortcut_above_noise(splits):
    train, _ = splits
    axes = np.eye(8, dtype=np.float32)
    head = fit_head(train, HeadTrainConfig(class_count=2, steps=100))
    table = compute_permutation_importance(head, train, {"noise": axes[:, 4:], "tag": axes[:, 2:4]}).table
    assert [row["shuffled"] for row in table] == ["tag", "noise"]
    assert table[0]["accuracy_drop"] > 0.15
    assert abs(table[1]["accuracy_drop"]) < 0.02


def test_invariance_test_flags_dependent_score_and_ignores_class_frequencies():
    rng = np.random.default_rng(0)
    environments = np.arange(400) % 2
    labels = (rng.random(400) < 0.2 + 0.6 * environments).astype(int)
    values = rng.normal(size=(400, 3)) + 3 * labels[:, None]
    scores = {"invariant": values[:, 0], "dependent": values[:, 1] + environments, "constant": np.ones(400)}
    table = run_invariance_test(scores, labels, environments).table
    assert {row["score"]: row["p"] <= 0.05 for row in table} == {
        "dependent": True,
        "invariant": False,
        "constant": False,
    }
    assert table[0]["p"] == pytest.approx(0.003)


def test_invariance_test_requires_two_environments_in_one_class():
    with pytest.raises(NotApplicableError):
        run_invariance_test({"score": np.arange(32)}, LABELS, LABELS)


@pytest.mark.parametrize(("shortcut", "expected"), [(None, []), ("tag", ["border", "top right corner"])])
def test_region_masks_flag_only_tagged_regions(shortcut, expected):
    result = analyze_regions(classify_images, create_images(shortcut), LABELS, build_standard_regions(IMAGE_SIZE), GRAY)
    assert [row["region"] for row in result.table if row["flagged"]] == expected
    assert result.flagged == bool(expected)


@pytest.mark.parametrize(("shortcut", "expected"), [(None, []), ("grating", [("light", 3)])])
def test_frequency_removal_flags_only_grating_band(shortcut, expected):
    result = analyze_frequency_bands(classify_images, create_images(shortcut), LABELS, CLASS_NAMES)
    assert [(row["class"], row["band"]) for row in result.table if row["flagged"]] == expected


def test_filter_bands_is_identity_with_all_bands():
    images = create_images("grating")
    assert np.array_equal(filter_bands(images, range(8)), images)


def test_spray_does_not_flag_clean_images():
    assert run_spray(create_images()).flagged is False


def test_spray_finds_tagged_minority_of_class():
    images = create_images()
    images[:12] = create_images("tag")[:12]
    clusters = [row for row in run_spray(images).table if row["flagged"] and row["cluster"] != "all"]
    assert [(row["class"], row["photos"], row["region"]) for row in clusters] == [("light", 6, "top right corner")]
