"""Copies and shared subjects between splits."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from sas.data.copies import get_copy_ids
from sas.data.dataset import Sample
from sas.errors import format_truncated_list

Splits = Mapping[str, Sequence[Sample]]  # keyed by title, such as "training"


@dataclass(frozen=True)
class Overlap:
    """The samples that two splits have in common."""

    first_split: str
    second_split: str
    matches: dict[int, int]  # from an index in `second_split` to an index in `first_split` with the same id


def find_overlaps(ids_by_split: Mapping[str, Sequence[Hashable]]) -> Iterator[Overlap]:
    """Yield an overlap for each pair of splits that share an id other than None."""
    for (first_split, first_ids), (second_split, second_ids) in combinations(ids_by_split.items(), 2):
        index_by_id = {value: index for index, value in enumerate(first_ids) if value is not None}
        if matches := {index: index_by_id[value] for index, value in enumerate(second_ids) if value in index_by_id}:
            yield Overlap(first_split, second_split, matches)


def find_copies(splits: Splits, compare_pixels: bool = True) -> Iterator[Overlap]:
    """Yield the copies between each pair of splits. Without `compare_pixels`, only identical files are copies."""
    paths_by_split = {title: [sample.path for sample in samples] for title, samples in splits.items() if samples}
    if len(paths_by_split) > 1:
        copy_ids = get_copy_ids(list(paths_by_split.values()), compare_pixels)
        yield from find_overlaps(dict(zip(paths_by_split, copy_ids, strict=True)))


def describe_copies(splits: Splits, compare_pixels: bool = True) -> list[str]:
    """Return one warning per pair of splits that contain copies of the same image."""
    return [
        f"{len(overlap.matches)} {overlap.second_split} images are copies of {overlap.first_split} images: "
        f"{format_truncated_list([splits[overlap.second_split][index].path.name for index in overlap.matches])}."
        for overlap in find_copies(splits, compare_pixels)
    ]


def describe_shared_subjects(splits: Splits) -> list[str]:
    """Return one warning per pair of splits that share a subject."""
    subjects_by_split = {title: [sample.subject for sample in samples] for title, samples in splits.items()}
    messages = []
    for overlap in find_overlaps(subjects_by_split):
        subjects = sorted({str(splits[overlap.second_split][index].subject) for index in overlap.matches})
        messages.append(
            f"{len(overlap.matches)} {overlap.second_split} images share a subject with {overlap.first_split} images: "
            f"{format_truncated_list(subjects)}."
        )
    return messages


def exclude_overlap(samples: Sequence[Sample], evaluated: Sequence[Sequence[Sample]]) -> tuple[Sample, ...]:
    """Return `samples` without those that are a copy of a sample in `evaluated`, or share its subject."""
    if not samples:
        return ()
    copy_ids, *evaluated_ids = get_copy_ids([[sample.path for sample in split] for split in (samples, *evaluated)])
    excluded_ids = set().union(*evaluated_ids)
    excluded_subjects = {sample.subject for split in evaluated for sample in split if sample.subject}
    return tuple(
        sample
        for sample, copy_id in zip(samples, copy_ids, strict=True)
        if copy_id not in excluded_ids and sample.subject not in excluded_subjects
    )
