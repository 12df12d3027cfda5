from collections import Counter

import numpy as np
import pytest

from sas.data.demo import create_demo_dataset
from sas.data.loading import load_dataset
from sas.data.shortcut_injection import inject_shortcut
from sas.data.shortcuts import SHORTCUT_KINDS, build_shortcut
from sas.errors import SasError
from sas.utils.files import hash_file


@pytest.mark.parametrize("kind", SHORTCUT_KINDS)
def test_inject_shortcut_follows_rate_and_is_deterministic(kind, dataset, tmp_path):
    shortcut = build_shortcut(kind)
    balanced, same, clean, swapped = map(load_dataset, inject_shortcut(dataset, tmp_path / "a", shortcut, 0.8, 1, None))
    aligned_value, conflicting_value = shortcut.values[:2]

    def count_groups(samples):
        return Counter(sample.group for sample in samples if sample.label == 0)

    assert balanced.train == same.train == clean.train == swapped.train
    assert count_groups(same.train) == {aligned_value: 5, conflicting_value: 1}
    tests = [count_groups(table.test) for table in (balanced, same, clean, swapped)]
    assert tests == [
        {aligned_value: 4, conflicting_value: 4},
        {aligned_value: 3, conflicting_value: 1},
        {"none": 4},
        {conflicting_value: 4},
    ]
    aligned, conflicting, unmodified = (
        np.asarray(sample.view.load(), int) for sample in (*balanced.test[:2], clean.test[0])
    )
    assert min(np.abs(aligned - conflicting).max(), np.abs(aligned - unmodified).max()) > 40

    repeated = load_dataset(inject_shortcut(dataset, tmp_path / "b", shortcut, 0.8, 1, None)[0])
    assert [hash_file(sample.path) for sample in repeated.test] == [hash_file(sample.path) for sample in balanced.test]


def test_inject_shortcut_rejects_nonempty_output_directory(dataset, tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(SasError, match="not empty"):
        inject_shortcut(dataset, tmp_path, build_shortcut("tag"), 0.9, 1, None)


def test_demo_dataset_is_biased_in_training_only(tmp_path):
    demo = load_dataset(create_demo_dataset(tmp_path))
    train, test = (Counter((sample.label, sample.group) for sample in split) for split in (demo.train, demo.test))
    assert sorted(train.values()) == [1, 1, 11, 11]
    assert list(test.values()) == [15] * 4
