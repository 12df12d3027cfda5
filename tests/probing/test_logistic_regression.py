import numpy as np
from sklearn.linear_model import LogisticRegression

from sas.probing.logistic_regression import MAX_SKLEARN_CLASS_COUNT, fit_logistic_regression


def generate_samples(class_count):
    """Return centered features with very unequal variances and a constant column, and imbalanced labels."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(class_count), rng.integers(1, 6, class_count))
    features = (rng.normal(size=(class_count, 5))[labels] + rng.normal(size=(len(labels), 5))) * [9, 3, 1, 0.3, 0]
    return features - features.mean(axis=0), labels


def test_fit_with_many_classes_reaches_minimum_without_sklearn(monkeypatch):
    features, labels = generate_samples(MAX_SKLEARN_CLASS_COUNT + 1)
    reference = LogisticRegression(alpha=10, class_weight="balanced", solver="newton-cg", tol=1e-8)
    expected = reference.fit(features, labels).coef_
    monkeypatch.delattr(LogisticRegression, "fit")
    np.testing.assert_allclose(fit_logistic_regression(features, labels, 10), expected, atol=1e-2)
