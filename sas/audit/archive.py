"""Audit inputs from an .npz archive of embeddings."""

import hashlib
import zlib
from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from numpy.typing import ArrayLike

from sas.audit.arrays import MAX_CLASS_COUNT, encode_predictions, encode_values, validate_arrays, validate_column
from sas.audit.dataset import TRAIN
from sas.audit.inputs import AuditInputs
from sas.data.copies import get_component_ids
from sas.data.dataset import SPLIT_BY_CODE, SPLIT_BY_NAME
from sas.errors import SasError, format_suggestion, format_truncated_list, get_error_summary
from sas.utils.progress import logger

REQUIRED_KEYS = ("embeddings", "labels")
DATASET_KEYS = (*REQUIRED_KEYS, "groups")
COLUMN_KEYS = ("splits", "predictions", "environments", "paths", "subjects", "copy_ids")
ARCHIVE_KEYS = (*DATASET_KEYS, *COLUMN_KEYS, "class_names", "group_names")


def read_archive(path: Path) -> AuditInputs:
    """Read the .npz at `path`. Pickled arrays are rejected."""
    advice = "Write it with numpy.savez(file, embeddings=..., labels=..., groups=...)."
    if not path.is_file():
        raise SasError(f"There is no file {path}. Check the path.")
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            if missing_keys := [key for key in REQUIRED_KEYS if key not in archive]:
                present_keys = format_truncated_list(archive.files)
                raise SasError(f"{path} has no '{missing_keys[0]}', only: {present_keys}. {advice}")
            if ignored_keys := format_truncated_list([key for key in archive if key not in ARCHIVE_KEYS]):
                logger.info(f"Ignoring {ignored_keys} in {path}. An audit reads {', '.join(ARCHIVE_KEYS)}.")
            arrays = {key: _read_array(archive, key, path) for key in ARCHIVE_KEYS if key in archive}
    except (BadZipFile, EOFError, zlib.error) as error:
        raise SasError(f"{path} is not an .npz, or is corrupt ({get_error_summary(error)}). {advice}") from error
    return parse_arrays(arrays, path.name)


def parse_arrays(arrays: Mapping[str, ArrayLike], name: str) -> AuditInputs:
    """Validate `arrays`, whose keys are among `ARCHIVE_KEYS`. `name` identifies them in errors and in the report."""
    if unknown_keys := [key for key in arrays if key not in ARCHIVE_KEYS]:
        raise SasError(f"Unknown array '{unknown_keys[0]}'. {format_suggestion(unknown_keys[0], ARCHIVE_KEYS)}")
    if missing_keys := [key for key in REQUIRED_KEYS if key not in arrays]:
        raise SasError(f"The array '{missing_keys[0]}' is required. Got: {format_truncated_list(list(arrays))}.")
    (dataset,), classes, values = validate_arrays({key: arrays.get(key) for key in DATASET_KEYS})
    columns = {key: validate_column(arrays[key], key, len(dataset)) for key in COLUMN_KEYS if key in arrays}
    splits = _parse_splits(columns["splits"], name) if "splits" in columns else np.full(len(dataset), TRAIN)
    predictions = columns.get("predictions")
    if predictions is not None:
        held_out = dataset[splits != TRAIN]
        if held_out and dataset.has_attribute.any() and not held_out.has_attribute.any():
            raise SasError(
                f"Only training samples in {name} have a group, so 'predictions' would be evaluated on the model's own "
                "training data. Give 'groups' for some validation or test samples, or omit 'groups'."
            )
        predictions = encode_predictions(classes, predictions, "predictions")
    environments = columns.get("environments")
    if environments is not None:
        _, (environments,) = encode_values([environments], "environments", MAX_CLASS_COUNT)
    return AuditInputs(
        name=name,
        dataset=dataset,
        splits=splits,
        class_names=_get_display_names(classes, arrays.get("class_names"), "class_names"),
        value_names=_get_display_names(values, arrays.get("group_names"), "group_names"),
        sample_names=columns.get("paths", np.arange(len(dataset))).astype(str).tolist(),
        model_title=AuditInputs.model_title if predictions is None else "the supplied predictions",
        predictions=predictions,
        environments=environments,
        copy_ids=_get_copy_ids(dataset.features, columns.get("copy_ids")),
        subjects=_parse_ids(columns.get("subjects")),
    )


def _read_array(archive: np.lib.npyio.NpzFile, key: str, path: Path) -> np.ndarray:
    try:
        return archive[key]
    except ValueError as error:
        raise SasError(
            f"Cannot read '{key}' in {path} ({get_error_summary(error)}). "
            "Save it as numbers, or as strings with .astype(str)."
        ) from error


def _parse_splits(column: np.ndarray, name: str) -> np.ndarray:
    codes = {alias: split.code for alias, split in (SPLIT_BY_NAME | SPLIT_BY_CODE).items()}
    aliases = np.strings.lower(column.astype(str)).tolist()
    if invalid_aliases := sorted(set(aliases) - set(codes)):
        raise SasError(f"'splits' in {name} contains '{invalid_aliases[0]}'. Use train, val and test, or 0, 1 and 2.")
    return np.array([codes[alias] for alias in aliases])


def _parse_ids(column: np.ndarray | None) -> list[str | None]:
    """Convert a column of ids to strings, with None for -1 and ""."""
    return [] if column is None else [None if value in ("", "-1") else value for value in column.astype(str).tolist()]


def _get_copy_ids(embeddings: np.ndarray, declared_ids: np.ndarray | None) -> list[int]:
    """Give the same id to samples with identical embeddings or with the same id in `declared_ids`."""
    digests = [hashlib.sha256(embedding.tobytes()).digest() for embedding in embeddings]
    keys = [*enumerate(digests), *enumerate(_parse_ids(declared_ids))]
    first_index_by_key: dict[object, int] = {}
    edges = [(index, first_index_by_key.setdefault(key, index)) for index, key in keys if key is not None]
    return get_component_ids(edges, len(embeddings)).tolist()


def _get_display_names(values: np.ndarray, names: ArrayLike | None, key: str) -> list[str]:
    """Look up integer `values` in `names`. String values are their own names."""
    if names is None or values.dtype.kind == "U":
        return values.astype(str).tolist()
    names = np.asarray(names)
    if names.ndim != 1 or values.min(initial=0) < 0 or values.max(initial=-1) >= len(names):
        raise SasError(f"'{key}' has shape {names.shape}. It must list a name for each index, counting from 0.")
    return validate_column(names, key, len(names))[values].astype(str).tolist()
