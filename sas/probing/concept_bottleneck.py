"""The concept bottleneck: a linear classifier over image-attribute similarities."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
from torch import Tensor

from sas.backbones.backbone import Backbone, hash_tensor
from sas.cache import get_cache_directory
from sas.code_version import hash_code
from sas.config import ProbeConfig
from sas.data.attributes import Attribute, Attributes, ClassAttributes
from sas.data.classes import LabelSpace
from sas.data.dataset import Sample, get_views
from sas.probing.logistic_regression import fit_logistic_regression
from sas.utils.files import hash_json
from sas.utils.tensors import read_tensors, write_tensors

MIN_VARIANCE = 1e-12


def find_spurious_attributes(
    attributes: Attributes, classes: LabelSpace, shots: Sequence[Sample], backbone: Backbone, config: ProbeConfig
) -> Attributes:
    """Weight the attributes and flag the spurious ones. See `fill_missing_weights` for the arguments."""
    weighted_attributes = fill_missing_weights(attributes, classes, shots, backbone, config)
    return {
        class_id: flag_spurious_attributes(class_attributes, config)
        for class_id, class_attributes in weighted_attributes.items()
    }


def fill_missing_weights(
    attributes: Attributes, classes: LabelSpace, shots: Sequence[Sample], backbone: Backbone, config: ProbeConfig
) -> Attributes:
    """Compute the weight of every attribute that has none.

    Args:
        attributes: The attributes of each class in `classes`.
        classes: The training classes.
        shots: The training samples that the concept bottleneck is fitted on.
        backbone: The model that embeds the shots and the attributes.
        config: The regularization and scaling of the weights.

    Returns:
        The same attributes in the same roles. Existing weights are unchanged.
    """
    if all(
        attribute.weight is not None
        for class_attributes in attributes.values()
        for attribute in class_attributes.all_attributes
    ):
        return attributes
    weights_by_label = _compute_weights_by_label(attributes, classes, shots, backbone, config)
    weighted_attributes = {}
    for class_info, weights in zip(classes, weights_by_label, strict=True):
        class_attributes = attributes[class_info.id]
        weighted_attributes[class_info.id] = ClassAttributes(
            class_attributes.name,
            core=_apply_default_weights(class_attributes.core, weights),
            non_core=_apply_default_weights(class_attributes.non_core, weights),
            spurious=_apply_default_weights(class_attributes.spurious, weights),
        )
    return weighted_attributes


def flag_spurious_attributes(class_attributes: ClassAttributes, config: ProbeConfig) -> ClassAttributes:
    """Move the non-core attributes whose weight reaches the threshold to `spurious`, and sort each list by weight.

    The adaptive threshold is the minimum weight of the core attributes, or zero if there are none.
    """
    core = sorted(class_attributes.core, key=_get_weight, reverse=True)
    non_core = sorted(class_attributes.non_core, key=_get_weight, reverse=True)
    threshold = min(map(_get_weight, core), default=0.0) if config.threshold == "adaptive" else config.threshold
    if config.minimum_weight is not None:
        threshold = max(threshold, config.minimum_weight)
    spurious_count = sum(_get_weight(attribute) >= threshold for attribute in non_core)
    return ClassAttributes(
        class_attributes.name,
        core=tuple(core),
        non_core=tuple(non_core[spurious_count:]),
        spurious=tuple(non_core[:spurious_count]),
    )


def compute_attribute_weights(
    image_features: np.ndarray,
    labels: np.ndarray,
    attribute_features: np.ndarray,
    attribute_indices: Sequence[list[int]],
    config: ProbeConfig,
) -> list[np.ndarray]:
    """Fit the concept bottleneck and scale each class's weights to [-1, 1].

    With `config.steady`, each weight is multiplied by its signed AUC. This suppresses attributes that only a few shots
    show, or that only cancel noise in other attributes, to which a regression also assigns weight.

    Args:
        image_features: Shape (shot_count, dimension).
        labels: Shape (shot_count,), with every class present.
        attribute_features: Text features, shape (attribute_count, dimension).
        attribute_indices: For each label, the indices of that class's attributes in `attribute_features`.
        config: The regularization and scaling of the weights.

    Returns:
        For each label, the weights of its attributes, shape (len(attribute_indices[label]),).
    """
    from sklearn.preprocessing import normalize

    coefficients = fit_bottleneck(image_features, labels, attribute_features, config.regularisation)
    normalized_images = normalize(image_features)
    weights_by_label = []
    for label, indices in enumerate(attribute_indices):
        weights = coefficients[label, indices] / (np.abs(coefficients[label, indices]).max(initial=0) or 1)
        if config.steady:
            signed_auc = compute_signed_auc(attribute_features[indices] @ normalized_images.T, labels == label)
            weights *= (np.sign(weights) * signed_auc).clip(min=0)
        weights_by_label.append(weights + 0.0)  # converts -0.0 to 0.0 for the attribute file
    return weights_by_label


def compute_signed_auc(similarities: np.ndarray, class_mask: np.ndarray) -> np.ndarray:
    """Compute `2 * AUC - 1` of each attribute as a one-vs-rest score. Ties count as incorrectly ranked.

    Args:
        similarities: Cosine similarities, shape (attribute_count, shot_count).
        class_mask: True for the shots of the target class, shape (shot_count,).

    Returns:
        Values in [-1, 1], shape (attribute_count,).
    """
    mean_misranked_counts = [
        np.searchsorted(np.sort(scores[class_mask]), scores[~class_mask], side="right").mean()
        for scores in similarities
    ]
    return 1 - 2 * np.array(mean_misranked_counts) / class_mask.sum()


def fit_bottleneck(
    image_features: np.ndarray, labels: np.ndarray, attribute_features: np.ndarray, regularization: float
) -> np.ndarray:
    """Fit a logistic regression on the standardized cosine similarities between images and attributes.

    Args:
        image_features: Shape (shot_count, dimension).
        labels: Shape (shot_count,), with every class present.
        attribute_features: Text features, shape (attribute_count, dimension).
        regularization: The weight of the L2 penalty relative to the summed cross-entropy.

    Returns:
        The coefficients, shape (class_count, attribute_count).
    """
    from sklearn.preprocessing import normalize

    centered_images = normalize(image_features.astype(np.float64))
    centered_images -= centered_images.mean(axis=0)
    covariance = centered_images.T @ centered_images / len(centered_images)
    directions = normalize(attribute_features.astype(np.float64))
    variances = np.einsum("ad,ad->a", directions @ covariance, directions)
    directions /= np.sqrt(np.maximum(variances, MIN_VARIANCE))[:, None]
    # The similarities have rank at most `dimension`, and the L2 penalty is invariant to rotation. A fit in this basis
    # is therefore equivalent, and its cost does not grow with the number of attributes.
    basis, coordinates = np.linalg.qr(directions)
    return fit_logistic_regression(centered_images @ coordinates.T, labels, regularization) @ basis.T


def _compute_weights_by_label(
    attributes: Attributes, classes: LabelSpace, shots: Sequence[Sample], backbone: Backbone, config: ProbeConfig
) -> list[dict[str, float]]:
    """Return, for each label, the weights of that class's attributes by text."""
    texts_by_label = [
        [attribute.text for attribute in attributes[class_info.id].all_attributes] for class_info in classes
    ]
    all_texts = sorted(
        {attribute.text for class_attributes in attributes.values() for attribute in class_attributes.all_attributes}
    )
    indices_by_text = {text: index for index, text in enumerate(all_texts)}
    weights_by_label = _load_or_compute_weights(
        backbone.embed_images(get_views(shots)).cpu(),
        [shot.label for shot in shots],
        backbone.embed_attributes(all_texts).cpu(),
        [[indices_by_text[text] for text in texts] for texts in texts_by_label],
        config,
    )
    return [
        dict(zip(texts, weights, strict=True)) for texts, weights in zip(texts_by_label, weights_by_label, strict=True)
    ]


def _load_or_compute_weights(
    image_features: Tensor,
    labels: list[int],
    attribute_features: Tensor,
    attribute_indices: list[list[int]],
    config: ProbeConfig,
) -> list[list[float]]:
    """Return rounded `compute_attribute_weights` through the cache, since a sweep repeats the fit for each method."""
    feature_hashes = hash_tensor(image_features), hash_tensor(attribute_features)
    key = hash_json(feature_hashes, labels, attribute_indices, config.model_dump(mode="json"), hash_code(__name__))
    cache_path = get_cache_directory() / "probes" / f"{key[:32]}.safetensors"
    if content := read_tensors(cache_path):
        return content[1]["weights"]
    weights_by_label = compute_attribute_weights(
        image_features.numpy(), np.array(labels), attribute_features.numpy(), attribute_indices, config
    )
    rounded_weights = [weights.round(4).tolist() for weights in weights_by_label]
    with suppress(OSError):  # the cache may be read-only
        write_tensors(cache_path, {}, {"weights": rounded_weights})
    return rounded_weights


def _apply_default_weights(attributes: Sequence[Attribute], weights: Mapping[str, float]) -> tuple[Attribute, ...]:
    return tuple(
        Attribute(attribute.text, weights[attribute.text]) if attribute.weight is None else attribute
        for attribute in attributes
    )


def _get_weight(attribute: Attribute) -> float:
    return attribute.weight or 0.0
