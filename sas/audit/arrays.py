"""Validation and encoding of user-supplied arrays."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sas.audit.dataset import UNKNOWN, EmbeddingDataset
from sas.errors import SasError, get_error_summary

MAX_CLASS_COUNT = 10_000
MAX_ATTRIBUTE_VALUE_COUNT = 1_000


def validate_embeddings(values: ArrayLike, name: str) -> np.ndarray:
    """Return a float32 copy of `values`, shape (sample_count, dimension). Errors refer to it as `name`."""
    try:
        with np.errstate(over="ignore"):
            embeddings = np.asarray(values).astype(np.float32, casting="same_kind", order="C")
    except (TypeError, ValueError) as error:
        raise SasError(f"'{name}' must be a 2D array of real numbers ({get_error_summary(error)}).") from error
    if embeddings.ndim != 2 or not embeddings.size:
        raise SasError(f"'{name}' has shape {embeddings.shape}. It must be (sample_count, dimension), and not empty.")
    invalid_indices = np.flatnonzero(~np.isfinite(embeddings).all(1))
    if invalid_indices.size:
        raise SasError(
            f"'{name}' has NaN or infinite values in {invalid_indices.size} samples, first at index "
            f"{invalid_indices[0]}. Remove those samples."
        )
    return embeddings


def validate_column(values: ArrayLike, name: str, sample_count: int) -> np.ndarray:
    """Return `values` as integers or stripped strings, shape (sample_count,). Errors refer to it as `name`."""
    column = np.asarray(values)
    if column.shape not in ((sample_count,), (sample_count, 1)):
        raise SasError(
            f"'{name}' has shape {column.shape}, but there are {sample_count} embeddings. Give one value per embedding."
        )
    column = column.ravel()
    if column.dtype.kind == "O":  # pandas stores strings as objects, and missing strings as None or NaN
        column = np.array(["" if value is None or value != value else value for value in column])
    if column.dtype.kind == "S":
        return np.strings.strip(np.strings.decode(column, errors="replace"))
    if column.dtype.kind == "U":
        return np.strings.strip(column)
    if column.dtype.kind not in "biuf" or not np.isfinite(column).all() or (column % 1).any():
        raise SasError(f"'{name}' must contain integers or strings, and no NaN. Mark an unknown group with -1.")
    return column.astype(np.int64)


def encode_values(columns: Sequence[np.ndarray], name: str, max_count: int) -> tuple[np.ndarray, list[np.ndarray]]:
    """Encode validated columns as indices into their shared, sorted values.

    Args:
        columns: Results of `validate_column`. The values -1 and "" become UNKNOWN.
        name: The array name for error messages.
        max_count: The maximum number of distinct values.

    Returns:
        The distinct values, and one index array per column.
    """
    joined = np.concatenate(columns)
    has_value = ~np.isin(joined, ["", "-1"] if joined.dtype.kind == "U" else [UNKNOWN])
    indices = np.full(len(joined), UNKNOWN)
    values, indices[has_value] = np.unique(joined[has_value], return_inverse=True)
    if len(values) > max_count:
        raise SasError(f"'{name}' has {len(values)} distinct values, and the limit is {max_count}. Merge some values.")
    return values, np.split(indices, np.cumsum([len(column) for column in columns])[:-1])


def validate_arrays(*splits: dict[str, ArrayLike | None]) -> tuple[list[EmbeddingDataset], np.ndarray, np.ndarray]:
    """Validate the arrays of each split, and encode labels and attributes consistently across splits.

    Each split has three entries, in this order: embeddings, labels and attributes (or None). Error messages use their
    keys. Returns one dataset per split, the class values and the attribute values.
    """
    features = []
    labels = []
    attributes = []
    for split in splits:
        (embedding_key, embeddings), (label_key, raw_labels), (attribute_key, raw_attributes) = split.items()
        features.append(validate_embeddings(np.empty(0) if embeddings is None else embeddings, embedding_key))
        sample_count, dimension = features[-1].shape
        if dimension != features[0].shape[1]:
            raise SasError(
                f"'{embedding_key}' has {dimension} columns, expected {features[0].shape[1]}. "
                "Embed all samples with the same model."
            )
        labels.append(validate_column(() if raw_labels is None else raw_labels, label_key, sample_count))
        if raw_attributes is None:
            raw_attributes = np.full(sample_count, UNKNOWN)
        attributes.append(validate_column(raw_attributes, attribute_key, sample_count))
    classes, labels = encode_values(labels, label_key, MAX_CLASS_COUNT)
    attribute_values, attributes = encode_values(attributes, attribute_key, MAX_ATTRIBUTE_VALUE_COUNT)
    if any(UNKNOWN in column for column in labels):
        raise SasError("Some samples have the label -1 or an empty label. Remove them, or number the classes from 0.")
    if len(classes) < 2:
        raise SasError(f"All samples have the label {classes[0]}. A classifier requires at least two classes.")
    datasets = [EmbeddingDataset(*arrays) for arrays in zip(features, labels, attributes, strict=True)]
    return datasets, classes, attribute_values


def encode_predictions(classes: np.ndarray, predictions: np.ndarray, name: str) -> np.ndarray:
    """Convert a validated column of predicted labels to indices into the sorted `classes`."""
    if predictions.dtype.kind != classes.dtype.kind or not np.isin(predictions, classes).all():
        raise SasError(f"'{name}' contains values that are not labels. Give the predicted class of each sample.")
    return np.searchsorted(classes, predictions)


def check_class_coverage(train: EmbeddingDataset, classes: Sequence[object]) -> None:
    """Raise `SasError` unless every class has a training sample."""
    missing_labels = np.setdiff1d(np.arange(len(classes)), train.labels)
    if missing_labels.size:
        raise SasError(f"Class '{classes[missing_labels[0]]}' has no training samples. Add some, or remove the class.")
