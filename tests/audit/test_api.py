import json

import numpy as np
import pytest

import sas
from sas.audit.cross_fitting import predict_out_of_fold
from sas.audit.dataset import EmbeddingDataset, concatenate_datasets
from sas.audit.linear_probe import HeadTrainConfig
from sas.testing.synthetic import GaussianCase

FAST_SETTINGS = {"steps": 60, "ssa": {"T": 40, "lr": 0.01}, "mitigations": ["plain", "group_balanced", "dfr"]}
SPLITS = np.repeat(["train", "val", "test"], [1000, 400, 400])
TEST_MASK = SPLITS == "test"


@pytest.fixture(scope="module")
def arrays():
    case = GaussianCase(agreement=0.95, dimension=6)
    rng = np.random.default_rng(0)
    dataset = concatenate_datasets(case.sample_dataset(1000, rng, True), case.sample_dataset(800, rng, False))
    return {
        "embeddings": 0.01 * dataset.features + 1,
        "labels": np.array(["cat", "dog"])[dataset.labels],
        "groups": np.array(["indoor", "outdoor"])[dataset.attributes],
        "splits": SPLITS,
    }


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("audit")


@pytest.fixture(scope="module")
def results(arrays, output_directory):
    return sas.run_audit(arrays, str(output_directory), **FAST_SETTINGS)


def test_run_audit_returns_content_of_audit_json(results, output_directory):
    assert isinstance(results, sas.AuditResults)
    assert results.to_json() == json.loads((output_directory / "audit.json").read_text())


def test_report_names_values_next_step_and_failures(results, output_directory):
    report = (output_directory / "report.html").read_text()
    assert "'cat' with 'indoor', 'dog' with 'outdoor'" in results.reliance.reason
    assert f"Use {results.mitigations[results.recommendation.mitigation].title}" in report
    assert {(failure.label, failure.group) for failure in results.failures} == {("cat", "outdoor"), ("dog", "indoor")}
    assert f"sample {results.failures[0].sample}<" in report


def test_saved_head_reproduces_recommended_test_accuracy(results, arrays, output_directory):
    head = np.load(output_directory / "head.npz")
    predictions = head["class_names"][(arrays["embeddings"] @ head["weight"].T + head["bias"]).argmax(1)]
    recommended = results.mitigations[results.recommendation.mitigation]
    assert 100 * (predictions == arrays["labels"])[TEST_MASK].mean() == pytest.approx(recommended.accuracy)
    assert recommended.worst_group > results.model.worst_group + 20


def test_recommendation_is_independent_of_test_split(results, arrays, tmp_path):
    labels = arrays["labels"].copy()
    labels[TEST_MASK] = labels[TEST_MASK][::-1]
    assert (
        sas.run_audit(arrays | {"labels": labels}, tmp_path, **FAST_SETTINGS).recommendation == results.recommendation
    )


def test_audit_names_missing_validation_conflicts_and_removes_stale_head(arrays, tmp_path):
    sas.run_audit(arrays, tmp_path, **FAST_SETTINGS | {"mitigations": ["plain"]})
    assert (tmp_path / "head.npz").is_file()
    is_conflicting = (arrays["labels"] == "cat") != (arrays["groups"] == "indoor")
    subset = {key: array[~(is_conflicting & (SPLITS == "val"))] for key, array in arrays.items()}
    results = sas.run_audit(subset, tmp_path, **FAST_SETTINGS)
    assert (results.verdict, results.recommendation) == ("detected", None)
    assert "conflicting validation samples" in results.skipped["dfr"].reason
    assert "permutation_importance" in results.detectors
    assert "No class has validation samples with two attribute values" in results.next_step
    assert not (tmp_path / "head.npz").exists()


@pytest.mark.parametrize("labeled_fraction", [0.3, 1])
def test_verdict_uses_every_labeled_sample_of_unsplit_table(tmp_path, labeled_fraction):
    case = GaussianCase(class_probabilities=(0.6, 0.3, 0.1), value_count=3, agreement=0.95, dimension=6)
    rng = np.random.default_rng(0)
    dataset = case.sample_dataset(3000, rng, is_training=True)
    groups = np.where(rng.random(3000) < labeled_fraction, dataset.attributes, -1)
    arrays = {"embeddings": dataset.features, "labels": dataset.labels, "groups": groups}
    results = sas.run_audit(arrays, tmp_path, sas.AuditConfig(**FAST_SETTINGS), mitigations=[])
    assert min(group.count for group in results.model.groups) < 5
    assert (results.verdict, results.reliance.sample_count) == ("detected", (groups >= 0).sum())


def test_out_of_fold_predictions_do_not_see_copies():
    cluster_ids = np.arange(200) // 2
    features = np.random.default_rng(0).standard_normal((100, 300), dtype=np.float32)[cluster_ids]
    dataset = EmbeddingDataset(features, cluster_ids % 2, np.zeros(200, dtype=int))
    predictions = predict_out_of_fold(dataset, cluster_ids, HeadTrainConfig(class_count=2, steps=30))
    assert 0.3 < np.mean(predictions == dataset.labels) < 0.7  # the features are noise, which a head can memorize


@pytest.mark.parametrize(
    ("overrides", "settings", "message"),
    [({"group": [0]}, {}, "Did you mean 'groups'"), ({}, {"mitigation": []}, "Did you mean 'mitigations'")],
)
def test_run_audit_rejects_misspelled_key(arrays, tmp_path, overrides, settings, message):
    with pytest.raises(sas.SasError, match=message):
        sas.run_audit(arrays | overrides, tmp_path, **settings)
