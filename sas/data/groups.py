"""Coverage of a dataset's (class, group) pairs by the evaluated samples."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence

from sas.data.classes import LabelSpace
from sas.data.dataset import Sample, group_by_label, sample_few_shot
from sas.errors import format_truncated_list

Pair = tuple[int, str]  # (label, group)
MAX_LISTED_PAIR_COUNT = 10


def get_pairs(*splits: Iterable[Sample]) -> frozenset[Pair]:
    """Return the (label, group) pairs that occur in `splits`, ignoring samples of unknown group."""
    return frozenset((sample.label, sample.group) for split in splits for sample in split if sample.group is not None)


def limit_per_class(samples: Sequence[Sample], max_count: int) -> tuple[Sample, ...]:
    """Select at most `max_count` samples per class, deterministically, covering as many groups as possible.

    A group that the random selection misses replaces one sample of the class's most frequent group.
    """
    rng = random.Random(0)
    selected_by_label = group_by_label(sample_few_shot(samples, max_count, rng))
    for label, class_samples in group_by_label(samples).items():
        selected = selected_by_label[label]
        for _, missing_group in sorted(get_pairs(class_samples) - get_pairs(selected)):
            group_counts = Counter(sample.group for sample in selected)
            replaceable_indices = [
                index for index, sample in enumerate(selected) if sample.group is None or group_counts[sample.group] > 1
            ]
            if replaceable_indices:
                index = max(replaceable_indices, key=lambda index: group_counts[selected[index].group])
                selected[index] = rng.choice([sample for sample in class_samples if sample.group == missing_group])
    return tuple(sample for selected in selected_by_label.values() for sample in selected)


def describe_coverage(missing_pairs: Sequence[tuple[str, str]], unknown_count: int, noun: str) -> list[str]:
    """Return warnings about what worst-group accuracy omits.

    Args:
        missing_pairs: The (class name, group) pairs that have no evaluated sample.
        unknown_count: The number of evaluated samples whose group is unknown.
        noun: The evaluated samples' name in the messages, such as "test images".
    """
    messages = []
    if missing_pairs:
        names = format_truncated_list([f"({name}, {group})" for name, group in missing_pairs], MAX_LISTED_PAIR_COUNT)
        messages.append(
            f"Worst-group accuracy omits {len(missing_pairs)} (class, group) pairs with no {noun}: {names}."
        )
    if unknown_count:
        messages.append(f"Worst-group accuracy omits {unknown_count} {noun} whose group is unknown.")
    return messages


def describe_sample_coverage(
    samples: Sequence[Sample], dataset_pairs: frozenset[Pair], classes: LabelSpace, noun: str
) -> list[str]:
    """Return the warnings of `describe_coverage` for the evaluated `samples` of a dataset that has `dataset_pairs`."""
    missing_pairs = [(classes[label].name, group) for label, group in sorted(dataset_pairs - get_pairs(samples))]
    unknown_count = sum(sample.group is None for sample in samples) if dataset_pairs else 0
    return describe_coverage(missing_pairs, unknown_count, noun)
