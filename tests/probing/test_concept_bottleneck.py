import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize, scale

from sas.config import ProbeConfig
from sas.data.attributes import Attribute, ClassAttributes
from sas.probing.concept_bottleneck import (
    compute_attribute_weights,
    compute_signed_auc,
    fill_missing_weights,
    fit_bottleneck,
    flag_spurious_attributes,
)


def build_attributes(**weights):
    return tuple(Attribute(text, weight) for text, weight in weights.items())


@pytest.mark.parametrize("attribute_count", [5, 40])
def test_fit_bottleneck_equals_regression_on_standardized_similarities(attribute_count):
    rng = np.random.default_rng(0)
    image_features = rng.normal(size=(60, 12))
    attribute_features = rng.normal(size=(attribute_count, 12))
    labels = np.arange(60) % 3
    similarities = normalize(image_features) @ normalize(attribute_features).T
    expected = LogisticRegression(alpha=10, tol=1e-8).fit(scale(similarities), labels).coef_
    np.testing.assert_allclose(fit_bottleneck(image_features, labels, attribute_features, 10), expected, atol=2e-3)


def test_fit_bottleneck_returns_one_row_per_class_for_two_classes():
    labels = np.arange(40) % 2
    image_features = np.eye(3)[labels] + np.random.default_rng(0).normal(0, 0.1, (40, 3))
    weights = fit_bottleneck(image_features, labels, np.eye(3), 10)
    assert weights.argmax(axis=1).tolist() == [0, 1]
    assert weights[0, 1] < 0 < weights[0, 0]


def test_signed_auc_counts_ranked_pairs():
    similarities = np.array([[5, 4, 1, 0], [5, 0, 1, 2], [0, 1, 2, 3]])
    assert compute_signed_auc(similarities, np.array([True, True, False, False])).tolist() == [1, 0, -1]


def test_steady_suppresses_attribute_that_few_shots_show():
    labels = np.arange(32) // 16
    image_features = np.random.default_rng(0).normal(0, 0.02, (32, 4)) + np.eye(4)[3]
    image_features[:, 0] += 0.03 * (labels == 0)  # weak in all 16 shots of class 0
    image_features[:16, 1] += np.where(np.arange(16) < 6, 0.5, -0.03)  # strong in 6 shots and absent from the others
    raw_weights, steady_weights = (
        compute_attribute_weights(image_features, labels, np.eye(4), [[0, 1], []], ProbeConfig(steady=steady))[0]
        for steady in (False, True)
    )
    assert raw_weights.min() > 0.5
    assert steady_weights[1] < 0.1 < steady_weights[0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"minimum_weight": None}, ["reeds", "sky", "dust", "road"]),
        ({}, ["reeds", "sky"]),
        ({"threshold": 0.5}, ["reeds"]),
    ],
)
def test_flag_spurious_attributes_applies_thresholds(settings, expected):
    core = build_attributes(beak=1, legs=-0.3)
    non_core = build_attributes(sky=0.2, road=-0.3, reeds=0.8, dust=0.01, sofa=-0.9)
    flagged = flag_spurious_attributes(ClassAttributes("heron", core, non_core), ProbeConfig(**settings))
    assert flagged.spurious_texts == expected
    assert len(flagged.non_core) == 5 - len(expected)


def test_scr_ignores_negative_weights():
    core = build_attributes(beak=0.6, legs=-5)
    mixed = ClassAttributes("heron", core, build_attributes(dust=0.2), build_attributes(sky=0.2, road=-1))
    assert mixed.scr == pytest.approx(0.2)
    assert ClassAttributes("heron", build_attributes(beak=-1), spurious=build_attributes(sky=-0.5)).scr == 0


def test_fill_missing_weights_fits_again_only_if_its_inputs_change(tiny_backbone, dataset, monkeypatch):
    attributes = {
        class_info.id: ClassAttributes(class_info.name, non_core=(Attribute("snow"), Attribute("moss")))
        for class_info in dataset.classes
    }
    fit_arguments = []
    monkeypatch.setattr(
        "sas.probing.concept_bottleneck.fit_bottleneck",
        lambda *arguments: fit_arguments.append(arguments) or fit_bottleneck(*arguments),
    )

    def fill_weights(shots, **settings):
        return fill_missing_weights(attributes, dataset.classes, shots, tiny_backbone(), ProbeConfig(**settings))

    assert fill_weights(dataset.train) == fill_weights(dataset.train)
    assert len(fit_arguments) == 1
    fill_weights(dataset.train[1:])
    fill_weights(dataset.train, regularisation=1)
    assert len(fit_arguments) == 3
