import csv
import random
from collections import Counter
from pathlib import Path

import pytest

from sas.data import copies, duplicates
from sas.data.checks import check_data
from sas.data.copies import get_copy_ids
from sas.data.dataset import Sample, group_by_label, sample_few_shot
from sas.data.groups import get_pairs, limit_per_class
from sas.data.loading import ensure_train_test_split, load_dataset
from sas.data.shortcut_injection import inject_shortcut
from sas.data.shortcuts import build_shortcut
from sas.data.splits import split_train_test
from sas.utils.files import hash_file
from tests.images import save_image
from tests.tables import save_resized_copy, save_table


def save_samples(directory, groups, seed):
    return [
        Sample(save_image(directory / f"{label}-{index}.png", seed=(seed, label, index), size=(8, 8)), label, group)
        for label in range(2)
        for index, group in enumerate(groups)
    ]


@pytest.mark.parametrize("seed", range(5))
def test_automatic_split_is_stratified_by_class_and_group(tmp_path, seed):
    _, test = split_train_test(save_samples(tmp_path, ["common"] * 47 + ["rare"] * 3 + [None] * 10, seed))
    expected = {
        (label, group): count for label in range(2) for group, count in [("common", 14), ("rare", 1), (None, 3)]
    }
    assert Counter((sample.label, sample.group) for sample in test) == expected


@pytest.mark.parametrize("groups", [[None] * 10, list("abcdefghij")])
def test_automatic_split_holds_out_lowest_hashes_without_divisible_groups(tmp_path, groups):
    samples = save_samples(tmp_path, groups, 0)
    ordered = group_by_label(sorted(samples, key=lambda sample: hash_file(sample.path)))
    assert set(split_train_test(samples)[1]) == {
        sample for class_samples in ordered.values() for sample in class_samples[:3]
    }


def test_limit_per_class_covers_every_pair():
    groups = ["common"] * 97 + ["rare", "rarer", None]
    samples = [
        Sample(Path(f"{label}-{index}"), label, group) for label in range(3) for index, group in enumerate(groups)
    ]
    limited = limit_per_class(samples, 3)
    assert (len(limited), get_pairs(limited)) == (9, get_pairs(samples))
    assert len(limit_per_class(samples, 2)) == 6
    ungrouped = [Sample(sample.path, sample.label) for sample in samples]
    assert limit_per_class(ungrouped, 5) == sample_few_shot(ungrouped, 5, random.Random(0))


def test_copy_search_reads_cache_and_recomputes_corrupt_entry(tmp_path, cache_directory, monkeypatch):
    paths = [save_image(tmp_path / f"{index}.png", seed=index) for index in range(3)]
    save_resized_copy(paths[0], paths[2])
    assert get_copy_ids([paths], compare_pixels=False) == [[0, 1, 2]]
    assert get_copy_ids([paths]) == [[0, 1, 0]]
    with monkeypatch.context() as patch:
        patch.setattr(copies, "load_thumbnail", None)
        assert get_copy_ids([paths]) == [[0, 1, 0]]
    (entry,) = (cache_directory / "thumbnails").iterdir()
    content = entry.read_bytes()
    entry.write_bytes(content[:300] + bytes(700) + content[1000:])
    duplicates.load_thumbnail.cache_clear()
    assert get_copy_ids([paths]) == [[0, 1, 0]]


def test_data_check_reports_overlap_and_unmeasured_pairs(tmp_path):
    changes = {"train-apple-0": {"subject": "p1", "group": "rare"}, "val-plum-1": {"subject": "p1"}}
    table = save_table(tmp_path, changes=changes)
    save_resized_copy(tmp_path / "val-apple-0.png", tmp_path / "test-plum-0.png")
    (report,) = check_data(table)
    assert report.problems == [
        "1 validation images share a subject with training images: p1.",
        f"The test image {tmp_path}/test-plum-0.png is a copy of the validation image {tmp_path}/val-apple-0.png.",
    ]
    assert "Worst-group accuracy omits 1 (class, group) pairs with no test images: (apple, rare)." in report.notes


def test_inject_shortcut_preserves_validation_split_and_subjects(tmp_path, caplog):
    changes = {"train-apple-0": {"subject": "p1"}, "val-plum-1": {"subject": "p1"}}
    dataset = ensure_train_test_split(load_dataset(save_table(tmp_path / "data", ("train", "val"), changes)))
    table = inject_shortcut(dataset, tmp_path / "planted", build_shortcut("tag", None), 0.9, 1, None)[0]
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert {row["split"] for row in rows} == {row["path"].split("/")[0] for row in rows} == {"train", "val"}
    assert {row["split"] for row in rows if row["subject"] == "p1"} == {"train", "val"}
    assert "1 validation images share a subject with training images: p1." in caplog.text
