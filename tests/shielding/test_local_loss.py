import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sas.shielding.local_loss import local_contrastive_loss, select_classes


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(st.lists(st.lists(st.floats(-120, 120, width=32), min_size=1, max_size=5), min_size=1, max_size=6), st.randoms())
def test_local_contrastive_loss_matches_per_image_loop(rows, rng):
    targets = [rng.randrange(len(row)) for row in rows]
    expected = sum(math.log(sum(map(math.exp, row))) - row[target] for row, target in zip(rows, targets, strict=True))
    logits = torch.tensor([row + [99.0] * (5 - len(row)) for row in rows], requires_grad=True)
    valid = torch.tensor([[index < len(row) for index in range(5)] for row in rows])
    loss = local_contrastive_loss(logits, torch.tensor(targets), valid)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert logits.grad.isfinite().all()
    assert not logits.grad[~valid].any()


@pytest.mark.parametrize(
    ("class_count", "fraction", "expected"),
    [(4, 0.1, [7]), (20, 0.1, [2, 7]), (20, 1.0, [0, 2, 5, 7]), (30, 0.1, [2, 5, 7])],
)
def test_select_classes_returns_top_fraction_by_ratio(class_count, fraction, expected):
    assert select_classes({0: 0.1, 2: 0.5, 5: 0.5, 7: 0.9}, class_count, fraction) == expected
