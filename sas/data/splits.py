"""The automatic test split of a dataset that has none."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from sas.data.copies import get_component_ids
from sas.data.dataset import Sample, group_by_label
from sas.data.duplicates import find_matching_pairs, load_thumbnails
from sas.utils.files import hash_file

TEST_FRACTION = 0.3


def split_train_test(samples: Sequence[Sample]) -> tuple[tuple[Sample, ...], tuple[Sample, ...]]:
    """Return training and test samples, stratified by (class, group). The unknown group is a separate stratum.

    The split depends on file content only, so it is invariant to the run's seed and to renaming or moving files.
    """
    clusters = sorted(_cluster_samples(samples), key=lambda cluster: min(hash_file(sample.path) for sample in cluster))
    test_samples: set[Sample] = set()

    def fill_strata(get_stratum: Callable[[Sample], Hashable]) -> None:
        """Add clusters to `test_samples` for the strata that have none. Each stratum keeps a training sample."""
        total_counts = Counter(map(get_stratum, samples))
        test_counts = Counter(map(get_stratum, test_samples))
        quotas = {
            stratum: 0 if test_counts[stratum] else max(1, round(TEST_FRACTION * total_count))
            for stratum, total_count in total_counts.items()
        }
        for cluster in clusters:
            cluster_counts = Counter(map(get_stratum, cluster))
            is_needed = any(test_counts[stratum] < quotas[stratum] for stratum in cluster_counts)
            leaves_training_samples = all(
                test_counts[stratum] + count < total_counts[stratum] for stratum, count in cluster_counts.items()
            )
            if is_needed and leaves_training_samples:
                test_counts.update(cluster_counts)
                test_samples.update(cluster)

    fill_strata(lambda sample: (sample.label, sample.group))
    fill_strata(lambda sample: sample.label)  # for a class none of whose groups can be divided
    train = tuple(sample for sample in samples if sample not in test_samples)
    return train, tuple(sample for sample in samples if sample in test_samples)


def _cluster_samples(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group the samples that must stay in one split: near-duplicates, and images of one subject."""
    edges = []
    index_by_sample = {sample: index for index, sample in enumerate(samples)}
    for class_samples in group_by_label(samples).values():
        thumbnails = load_thumbnails([sample.path for sample in class_samples])
        for first, second in find_matching_pairs(thumbnails, match_low_contrast=True):
            edges.append((index_by_sample[class_samples[first]], index_by_sample[class_samples[second]]))
    first_index_by_key: dict[tuple[str, str], int] = {}
    for index, sample in enumerate(samples):
        edges.append((index, first_index_by_key.setdefault(("file", hash_file(sample.path)), index)))
        if sample.subject:
            edges.append((index, first_index_by_key.setdefault(("subject", sample.subject), index)))
    clusters: dict[int, list[Sample]] = {}
    for sample, component_id in zip(samples, get_component_ids(edges, len(samples)), strict=True):
        clusters.setdefault(component_id, []).append(sample)
    return list(clusters.values())
