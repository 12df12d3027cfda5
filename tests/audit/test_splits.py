import numpy as np
import pytest

from sas.audit.dataset import TEST, TRAIN, UNKNOWN, VALIDATION
from sas.audit.splits import complete_splits


@pytest.mark.parametrize(
    ("labeled_count", "expected_sizes"), [(1200, [600, 200, 400]), (240, [960, 160, 80]), (0, [600, 200, 400])]
)
def test_complete_splits_holds_out_samples_with_attributes(labeled_count, expected_sizes):
    indices = np.arange(1200)
    attributes = np.where(indices < labeled_count, indices // 2 % 2, UNKNOWN)
    splits = complete_splits(np.full(1200, TRAIN), indices % 2, attributes, 0)
    assert np.bincount(splits).tolist() == expected_sizes
    assert not labeled_count or (attributes[splits != TRAIN] != UNKNOWN).all()


def test_complete_splits_preserves_supplied_splits():
    splits = np.repeat([TRAIN, VALIDATION, TEST], 10)
    zeros = np.zeros(30, int)
    assert (complete_splits(splits, zeros, zeros, 0) == splits).all()
