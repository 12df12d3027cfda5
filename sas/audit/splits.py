"""Split assignment, in which no validation sample is a copy of a test sample or shares its subject."""

from dataclasses import dataclass

import numpy as np

from sas.audit.dataset import TEST, TRAIN, UNKNOWN, VALIDATION, encode_pairs, sample_stratified_mask
from sas.audit.inputs import AuditInputs
from sas.data.copies import get_component_ids
from sas.data.dataset import SPLIT_TITLES
from sas.data.overlap import find_overlaps
from sas.errors import format_truncated_list

EXCLUDED = -1
TEST_FRACTION = 1 / 3
MIN_VALIDATION_FRACTION = 1 / 4
TEST_SPLIT_TITLES = {**SPLIT_TITLES, "val": "held-out validation", "test_and_val": "test and held-out validation"}


@dataclass(frozen=True)
class SplitAssignment:
    splits: np.ndarray  # TRAIN, VALIDATION, TEST or EXCLUDED for each sample
    test_origin: str  # a key of TEST_SPLIT_TITLES
    notes: list[str]
    cluster_ids: np.ndarray  # copies and samples of one subject have the same id


def assign_splits(inputs: AuditInputs, seed: int) -> SplitAssignment:
    """Complete the splits of `inputs`, and exclude the validation samples that overlap the test split."""
    cluster_ids = _get_cluster_ids(inputs)

    def exclude_leaks(splits: np.ndarray) -> np.ndarray:
        return np.where((splits == VALIDATION) & np.isin(cluster_ids, cluster_ids[splits == TEST]), EXCLUDED, splits)

    completed_splits = _complete_splits_by_cluster(inputs, inputs.splits, cluster_ids, seed)
    splits = exclude_leaks(completed_splits)
    if (splits == EXCLUDED).any():  # the exclusion may have emptied the validation split
        splits = exclude_leaks(_complete_splits_by_cluster(inputs, splits, cluster_ids, seed))

    origin: str = inputs.test_origin
    source_splits = inputs.splits[splits == TEST]
    if origin != "val" and (source_splits == VALIDATION).any():
        origin = "test_and_val" if (source_splits == TEST).any() else "val"
    elif origin == "test" and not (source_splits == TEST).any():
        origin = "holdout"

    test_title = TEST_SPLIT_TITLES[origin]
    notes = [f"The metrics are measured on {test_title} samples."] if origin in ("val", "test_and_val") else []
    notes += _describe_overlaps(inputs, completed_splits, test_title)
    if excluded_count := int((splits == EXCLUDED).sum()):
        notes.append(
            f"{excluded_count} samples that overlap the {test_title} samples are excluded from model selection."
        )
    return SplitAssignment(splits, origin, notes, cluster_ids)


def complete_splits(splits: np.ndarray, labels: np.ndarray, attributes: np.ndarray, seed: int) -> np.ndarray:
    """Move samples so that the validation and test splits are nonempty, and have attributes if any sample does.

    Samples move only into a split that lacks them, and never into the training split. All arrays, and the result,
    have shape (sample_count,).
    """
    splits = splits.copy()
    rng = np.random.default_rng(seed)
    eligible_mask = attributes != UNKNOWN if (attributes != UNKNOWN).any() else np.ones(len(labels), dtype=bool)
    for target, sources in (TEST, (VALIDATION, TRAIN)), (VALIDATION, (TRAIN, TEST)):
        source = next((source for source in sources if eligible_mask[splits == source].any()), None)
        if source is None or eligible_mask[splits == target].any():
            continue
        pool = np.flatnonzero(eligible_mask & (splits == source))
        fraction = TEST_FRACTION
        if target == VALIDATION and source == TRAIN:
            # Attribute labels are more useful in validation, as long as half of all samples remain for training.
            surplus_count = (splits == TRAIN).sum() - len(splits) / 2
            fraction = max(MIN_VALIDATION_FRACTION, min(1, surplus_count / len(pool)))
        move_mask = sample_stratified_mask(encode_pairs(labels[pool], attributes[pool]), fraction, rng)
        if fraction == 1:  # a group's last sample stays only if its class has no other training sample
            move_mask |= np.isin(labels[pool], labels[~eligible_mask & (splits == TRAIN)])
        splits[pool[move_mask]] = target
    return splits


def _get_cluster_ids(inputs: AuditInputs) -> np.ndarray:
    """Give the same id to samples that are connected through copies or subjects."""
    edges = [(index, index) for index in range(len(inputs.dataset))]
    for ids in (inputs.copy_ids, inputs.subjects):
        first_index_by_id: dict[object, int] = {}
        edges += [(index, first_index_by_id.setdefault(key, index)) for index, key in enumerate(ids) if key is not None]
    return get_component_ids(edges, len(inputs.dataset))


def _complete_splits_by_cluster(
    inputs: AuditInputs, splits: np.ndarray, cluster_ids: np.ndarray, seed: int
) -> np.ndarray:
    """Apply `complete_splits`, moving the samples that share a cluster and a split as one unit.

    A unit is stratified by its rarest group, preferring labeled attributes.
    """
    dataset = inputs.dataset
    unit_ids = encode_pairs(cluster_ids, splits)
    priority_order = np.lexsort((np.bincount(dataset.group_ids)[dataset.group_ids], ~dataset.has_attribute))
    representatives = np.sort(priority_order[np.unique(unit_ids[priority_order], return_index=True)[1]])
    unit_splits = np.empty(len(representatives), dtype=splits.dtype)
    unit_splits[unit_ids[representatives]] = complete_splits(
        splits[representatives], dataset.labels[representatives], dataset.attributes[representatives], seed
    )
    return unit_splits[unit_ids]


def _describe_overlaps(inputs: AuditInputs, splits: np.ndarray, test_title: str) -> list[str]:
    titles = {TRAIN: "training", VALIDATION: "validation", TEST: test_title}
    indices_by_title = {title: np.flatnonzero(splits == split).tolist() for split, title in titles.items()}
    notes = []
    for relation, ids in (("are copies of", inputs.copy_ids), ("share a subject with", inputs.subjects)):
        if not ids:
            continue
        ids_by_title = {title: [ids[index] for index in indices] for title, indices in indices_by_title.items()}
        for overlap in find_overlaps(ids_by_title):
            names = [inputs.sample_names[indices_by_title[overlap.second_split][index]] for index in overlap.matches]
            notes.append(
                f"{len(names)} {overlap.second_split} samples {relation} {overlap.first_split} samples: "
                f"{format_truncated_list(names)}."
            )
    return notes
