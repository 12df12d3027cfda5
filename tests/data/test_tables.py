import csv
import json
import unicodedata

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook
from pyarrow import parquet

from sas.data.loading import load_dataset
from sas.data.table_files import read_table
from sas.errors import SasError
from tests.datasets import count_samples, create_files, list_samples, load_with_settings


def load_table(directory, text, *overrides):
    (directory / "t.csv").write_text(text)
    return load_with_settings(directory / "t.csv", *overrides)


def format_split_table(column, cells):
    rows = [f"{index}.png,{('cat', 'dog')[index % 2]},{cell}" for index, cell in enumerate(cells.split())]
    return "\n".join([f"path,label,{column}", *rows])


CLEAN_TABLE = "path,label,split,group\nx/a.png,007,train,NA\nx/b.png,no,train,\nx/c.png,no,test,1e-3\n"


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_TABLE,
        CLEAN_TABLE.replace(",", ";"),
        CLEAN_TABLE.replace(",", "\t"),
        "\ufeff" + CLEAN_TABLE.replace("\n", "\r\n"),
        CLEAN_TABLE.replace("path,label", " Path , LABEL ").replace(",train", ", Train"),
        "Survey of 2026, second visit\n\n" + CLEAN_TABLE.replace("\n", "\n,,,\n\n"),
        CLEAN_TABLE.replace("/", "\\"),
    ],
)
def test_table_is_invariant_to_dialect(text, tmp_path):
    (tmp_path / "t.csv").write_bytes(text.encode())
    dataset = load_dataset(tmp_path / "t.csv")
    assert list_samples(dataset) == [("x/a.png", "007", "NA"), ("x/b.png", "no", None)]
    assert list_samples(dataset, "test") == [("x/c.png", "no", "1e-3")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"id,breed\na,pug", "Its columns are: id, breed.*data.path_column"),
        (b"path,label\na.png,cat\nb.png,", "Line 3 .* has no label"),
        (b"path,label\na.png,cat, tabby", "Line 2 .* more cells"),
        (b"path,label,split\na.png,cat,3", "split '3'"),
        (b"path,label\na.png,1\nb.png,1.0", "classes '1' and '1.0'"),
        (b'path,label\na.png,cat\nb.png,"dog', "Line 3 .* opens a quote"),
        (b"path,class,category\na.png,cat,pet", "several possible label columns"),
        (b"path,label,split\na.png,cat,0\nb.png,dog,x", "Line 3 .* split 'x'"),
        (b"path,label,split\na.png,cat,train\nb.png,dog,", "Line 3 .* no value in the split column"),
        (b"", "Its columns are: none"),
        (b"path,label\na.png,cat\na.png,dog", "Line 3 .* another class than line 2"),
        (b"path,label\na.png,sea lion\nb.png,sea_lion", "Spell them one way"),
        (b"path,label,group\na.png,cat,Snow\nb.png,dog,snow", "groups 'Snow' and 'snow'"),
        (b"path,label,Label\na.png,cat,dog", "more than one column"),
        (b"path,label\na.png,caf\xe9", "CSV UTF-8"),
    ],
)
def test_table_rejects_invalid_content(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(SasError, match=message):
        load_dataset(tmp_path / "t.csv")


LABELS = st.text(st.characters(categories=["L", "N", "P", "S"]), min_size=1).map(
    lambda text: unicodedata.normalize("NFC", text)
)


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.lists(LABELS, min_size=2, max_size=5, unique=True), st.sampled_from(",;\t"))
def test_table_round_trips_any_label(tmp_path_factory, labels, delimiter):
    path = tmp_path_factory.mktemp("table") / "t.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(
            [("label", "path"), *((label, f"{index}.png") for index, label in enumerate(labels))]
        )
    assert read_table(path, {"path": None, "label": None}).columns["label"] == labels


@pytest.mark.parametrize("row_count", [20, 20_000])  # the larger table exceeds the csv module's field size limit
@pytest.mark.parametrize("later_cell", ["fine", '"dark', '12"', '"a, b"'])
def test_unclosed_quote_names_its_line(row_count, later_cell, tmp_path):
    notes = {3: '"blurry', 9: later_cell}
    rows = [f"{index}.png,{index % 2},{notes.get(index, '')}" for index in range(row_count)]
    with pytest.raises(SasError, match=r"Line 5 of .* opens a quote"):
        load_table(tmp_path, "\n".join(["path,label,note", *rows]))


def test_quoted_line_break_is_one_row(tmp_path):
    dataset = load_table(tmp_path, 'path,label,note\na.png,cat,"dark,\nblurry" \nb.png,dog,12" wide\n')
    assert count_samples(dataset) == (2, 0, 0)


@pytest.mark.parametrize(
    ("column", "cells", "expected_sizes"),
    [
        ("set", "train train test", (2, 0, 1)),
        ("Usage", "Training Training PublicTest", (2, 0, 1)),
        ("anything", "train valid test", (1, 1, 1)),
        ("split", "0 1 2 2", (1, 1, 2)),
        ("partition", "0.0 0.0 1.0", (2, 1, 0)),
        ("is_training_image", "1 1 0", (2, 0, 1)),
        ("is_valid", "False False True", (2, 1, 0)),
        ("vehicle", "train bus car", (3, 0, 0)),
    ],
)
def test_split_column_is_recognized(column, cells, expected_sizes, tmp_path):
    assert count_samples(load_table(tmp_path, format_split_table(column, cells))) == expected_sizes


@pytest.mark.parametrize(
    ("column", "cells"),
    [
        ("fold", "0 1 2"),
        ("subset", "A B"),
        ("split", "1 1 0"),
        ("split", "1 2 3"),
        ("is_valid", "1 1 0"),
        ("kind", "test extra"),
    ],
)
def test_ambiguous_split_column_is_refused(column, cells, tmp_path):
    table = format_split_table(column, cells)
    with pytest.raises(SasError, match=f"column '{column}'.*data.split_column=none"):
        load_table(tmp_path, table)
    assert count_samples(load_table(tmp_path, table, "split_column=none")) == (len(cells.split()), 0, 0)


def test_splits_setting_assigns_folds(tmp_path):
    table = format_split_table("fold", "0 1 2 3")
    assert count_samples(load_table(tmp_path, table, "splits.train=1,2", "splits.test=0", "splits.unused=3")) == (
        2,
        0,
        1,
    )
    with pytest.raises(SasError, match="split '1'"):
        load_table(tmp_path, table, "splits.test=0")


def test_unlabeled_test_rows_are_set_aside(tmp_path):
    dataset = load_table(tmp_path, "path,label,split\na.png,cat,train\nb.png,dog,train\nc.png,,test")
    assert dataset.report.warnings == ["1 rows of t.csv are unused, because they are test rows without labels."]


@pytest.mark.parametrize("header", ["filename,class", "File Name,Category", "image,labels", "image_id,target"])
def test_usual_column_names_need_no_setting(header, tmp_path):
    assert load_table(tmp_path, f"{header}\na.png,cat\nb.png,dog").classes.names == ["cat", "dog"]


def test_column_settings_select_columns(tmp_path):
    create_files(tmp_path, "train/a.jpg", "train/b.PNG", "other/a.jpg")
    overrides = ["path_column=ID", "label_column=breed", "group_column=site", "image_directory=train"]
    dataset = load_table(tmp_path, "ID,breed,site,patient_id\na,pug,x,p1\nb,beagle,y,p2", *overrides)
    assert list_samples(dataset) == [("train/a.jpg", "pug", "x"), ("train/b.PNG", "beagle", "y")]
    assert [sample.subject for sample in dataset.train] == ["p1", "p2"]


def test_image_directory_is_found_per_split(tmp_path):
    create_files(tmp_path, "train/0.png", "train/1.png", "test/0.png")
    dataset = load_table(tmp_path, "file,label,split\n0.png,cat,train\n1.png,dog,train\n0.png,dog,test")
    assert list_samples(dataset, "test") == [("test/0.png", "dog", None)]


def test_ambiguous_image_directory_is_refused(tmp_path):
    create_files(tmp_path, "images/0.png", "masks/0.png")
    with pytest.raises(SasError, match=r"images, masks\. Set data\.image_directory"):
        load_table(tmp_path, "file,label\n0.png,cat\n1.png,dog")


@pytest.mark.parametrize(("table_form", "disk_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_paths_match_across_unicode_forms(table_form, disk_form, tmp_path):
    create_files(tmp_path, unicodedata.normalize(disk_form, "crêpe/é.jpg"), "tea/a.jpg")
    dataset = load_table(tmp_path, unicodedata.normalize(table_form, "path,label\ncrêpe/é.jpg,crêpe\ntea/a.jpg,tea"))
    assert [sample.path.is_file() for sample in dataset.train] == [True, True]


@pytest.mark.parametrize(
    ("labels", "is_multi_label"),
    [
        (["street", "street|night"], True),
        (["a;x", "b;x"], True),
        (["rust", "scab", "rust scab"], True),
        (["street", "street,night", "harbor,night"], True),
        (["church, indoor", "church, outdoor", "hot dog", "dog"], False),
    ],
)
def test_multi_label_cells_are_reported(labels, is_multi_label, tmp_path):
    rows = [f'{index}.png,"{label}"' for index, label in enumerate(labels)]
    warnings = load_table(tmp_path, "\n".join(["path,label", *rows])).report.warnings
    assert any("multi-label" in warning for warning in warnings) == is_multi_label


RECORDS = [
    {"file_name": "a.png", "label": 1.0, "species": "nettle", "split": 0, "group": None},
    {"file_name": "b.png", "label": 2.0, "species": "thistle", "split": 2, "group": "NA"},
]


def save_xlsx(path):
    workbook = Workbook()
    for row in [["Survey"], list(RECORDS[0]), *(list(record.values()) for record in RECORDS)]:
        workbook.active.append(row)
    workbook.create_sheet("notes", 0)
    workbook.save(path)


TABLE_WRITERS = {
    "t.xlsx": save_xlsx,
    "t.parquet": lambda path: parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
    "t.jsonl": lambda path: path.write_text("\n\n".join(map(json.dumps, RECORDS))),
}


@pytest.mark.parametrize("name", TABLE_WRITERS)
def test_typed_formats_are_read(name, tmp_path):
    TABLE_WRITERS[name](tmp_path / name)
    dataset = load_dataset(tmp_path / name)
    assert list_samples(dataset) + list_samples(dataset, "test") == [("a.png", "1", None), ("b.png", "2", "NA")]
    assert dataset.classes.names == ["nettle", "thistle"]


@pytest.mark.parametrize(
    ("name", "message"), [("t.xlsx", "not a valid xlsx"), ("t.parquet", "not a valid Parquet"), ("t.jsonl", "Line 2 ")]
)
def test_corrupt_typed_formats_are_rejected(name, message, tmp_path):
    (tmp_path / name).write_text('{"path": "a.png"}\n{"path": ')
    with pytest.raises(SasError, match=message):
        load_dataset(tmp_path / name)


def test_split_tables_define_splits(tmp_path):
    create_files(tmp_path, "images/a.jpg", "images/b.jpg", "images/c.jpg", "images/d.jpg")
    (tmp_path / "train.csv").write_text("image,class\na,cat\nb,dog")
    (tmp_path / "val.csv").write_text("image,class\nc,dog")
    (tmp_path / "test.csv").write_text("image\nd")
    dataset = load_dataset(tmp_path)
    assert (count_samples(dataset), list_samples(dataset, "val")) == ((2, 1, 0), [("images/c.jpg", "dog", None)])
    assert "test.csv are unused" in dataset.report.warnings[0]


def test_metadata_without_labels_is_named_unless_directories_are_classes(tmp_path):
    create_files(tmp_path, "flat/train/a.jpg", "flat/test/a.jpg", "nested/train/cat/a.jpg", "nested/train/dog/a.jpg")
    for name in ("flat", "nested"):
        (tmp_path / name / "train/metadata.csv").write_text("file_name,text\na.jpg,a caption")
    with pytest.raises(SasError, match=r"metadata\.csv has no column 'label'\. Its columns are: file_name, text"):
        load_dataset(tmp_path / "flat")
    assert load_dataset(tmp_path / "nested").classes.names == ["cat", "dog"]


def test_path_directories_are_splits_without_split_column(tmp_path):
    table = "path,label\n/dev_set/train/a.png,cat\n/dev_set/train/b.png,dog\n/dev_set/test/c.png,dog"
    assert count_samples(load_table(tmp_path, table)) == (2, 0, 1)
    assert count_samples(load_table(tmp_path, table, "split_column=none")) == (3, 0, 0)
    assert count_samples(load_table(tmp_path, "path,label\ntrain/a.png,train\ntest/b.png,test")) == (2, 0, 0)
    with pytest.raises(SasError, match=r"Line 5 .* split directories test, train"):
        load_table(tmp_path, table + "\n/dev_set/extra/d.png,cat")
