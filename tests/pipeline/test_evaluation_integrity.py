import json

import numpy as np
import pytest

from sas.audit.api import load_audit_inputs, run_audit
from sas.audit.config import AuditConfig
from sas.audit.dataset import TEST, TRAIN, VALIDATION
from sas.audit.runner import AuditRunner
from sas.cli.common import print_results
from sas.config import RunConfig
from sas.data.loading import load_dataset
from sas.data.protocols import build_task
from sas.errors import SasError
from sas.methods.building import selects_on_validation
from sas.methods.tip_adapter import TipAdapter
from sas.pipeline.data_warnings import collect_data_warnings
from sas.pipeline.embed import embed_dataset
from sas.runs.results import RunResults
from tests.tables import save_resized_copy, save_table

NO_SHIELD = {"shield.weight": 0, "shield.refit": False, "evaluation.saliency_classes": 0}
AUDIT = AuditConfig(steps=4, ssa={"T": 4}, mitigations=[], pixels={"classes": 0})
SHARED_SUBJECT = {"val-plum-1": {"subject": "p1"}, "test-plum-2": {"subject": "p1"}}


def test_run_names_validation_images_and_omitted_pairs(run, tmp_path, capsys):
    changes = {"train-apple-0": {"group": "rare"}, "val-plum-0": {"group": ""}}
    results = run(NO_SHIELD | {"shots": 1}, data=save_table(tmp_path / "data", ("train", "val"), changes))
    assert results["evaluated_on"] == "val"
    assert results["models"]["baseline"]["unmeasured_groups"] == [{"class": "apple", "group": "rare"}]
    assert results["models"]["baseline"]["unknown_group"]["count"] == 1
    assert results["notes"] == [
        "data: The metrics are measured on validation images (it has no test split).",
        "data: Worst-group accuracy omits 1 (class, group) pairs with no validation images: (apple, rare).",
        "data: Worst-group accuracy omits 1 validation images whose group is unknown.",
    ]
    assert "test:test" in json.loads((tmp_path / "run/inputs.json").read_text())["samples"]
    print_results(RunResults.model_validate(results), tmp_path)
    audit = run_audit(tmp_path / "run", tmp_path / "audit", AUDIT).to_json()
    assert "test" not in audit["rows"]
    assert audit["model"]["unmeasured_groups"] == [{"class": "apple", "group": "rare"}]
    pages = [(tmp_path / name / "report.html").read_text() for name in ("run", "audit")]
    for text in [capsys.readouterr().out, *pages]:
        assert "Worst group (4 of 5 pairs)" in text
        assert not any(f"test {noun}" in text.lower() for noun in ("image", "photo", "row", "sample"))


def test_each_transfer_split_records_its_origin(tmp_path):
    targets = [save_table(tmp_path / split, (split,)) for split in ("test", "val", "train")]
    config = RunConfig(protocol="transfer", targets=targets, evaluation={"split": "val"}, shots=4)
    task = build_task(load_dataset(save_table(tmp_path / "data")), config, False)
    assert [split.origin for split in task.splits.values()] == ["val", "test", "val", "train"]
    assert [note.split(":")[0] for note in collect_data_warnings(task, config)] == ["data", "val", "train"]


def test_tip_adapter_never_selects_on_a_copy_or_subject_of_a_test_image(run, tmp_path, monkeypatch):
    table = save_table(tmp_path / "data", changes=SHARED_SUBJECT)
    save_resized_copy(tmp_path / "data/val-apple-0.png", tmp_path / "data/test-apple-3.png")
    searched = []
    monkeypatch.setattr(
        TipAdapter, "search_hyperparameters", lambda self, samples, *_: searched.extend(s.path.stem for s in samples)
    )
    results = run(NO_SHIELD | {"method": "tip_adapter"}, data=table)
    assert set(searched) == {"val-apple-1", "val-apple-2", "val-apple-3", "val-plum-0", "val-plum-2", "val-plum-3"}
    assert results["notes"][:2] == [
        "data: 1 test images are copies of validation images: test-apple-3.png.",
        "data: 1 test images share a subject with validation images: p1.",
    ]
    coop, tip = (
        build_task(load_dataset(table), RunConfig(method=name, shots=4), selects_on_validation(name))
        for name in ("coop", "tip_adapter")
    )
    assert (coop.training.shots, len(coop.training.validation)) == (tip.training.shots, 8)


@pytest.mark.parametrize("is_archive", [False, True])
def test_audit_excludes_leaked_validation_rows(tmp_path, tiny_backbone, model_directory, is_archive):
    source = save_table(tmp_path / "data", changes=SHARED_SUBJECT)
    save_resized_copy(tmp_path / "data/val-apple-0.png", tmp_path / "data/test-apple-3.png")
    settings = AUDIT.model_copy(update={"backbone": str(model_directory("clip"))})
    if is_archive:
        np.savez(tmp_path / "rows.npz", **embed_dataset(load_dataset(source), tiny_backbone()))
        source, settings = tmp_path / "rows.npz", AUDIT
    audit = AuditRunner(load_audit_inputs(source, settings), settings)
    assert len(audit.context.validation) == 6
    assert audit.assignment.notes == [
        "1 test samples are copies of validation samples: test-apple-3.png.",
        "1 test samples share a subject with validation samples: test-plum-2.png.",
        "2 samples that overlap the test samples are excluded from model selection.",
    ]


@pytest.mark.parametrize(("splits", "origin"), [([0] * 120, "holdout"), ([0] * 60 + [1] * 60, "val")])
def test_audit_splits_keep_identical_embeddings_together(tmp_path, splits, origin):
    image_ids = np.arange(120) // 2
    embeddings = np.random.default_rng(0).normal(size=(60, 4))[image_ids]
    np.savez(tmp_path / "rows.npz", embeddings=embeddings, labels=image_ids % 2, splits=splits)
    assignment = AuditRunner(load_audit_inputs(tmp_path / "rows.npz", AUDIT), AUDIT).assignment
    assert set(assignment.splits) == {TRAIN, VALIDATION, TEST}
    assert (assignment.splits[::2] == assignment.splits[1::2]).all()
    assert assignment.test_origin == origin


def test_predictions_are_not_evaluated_on_rows_marked_as_training(tmp_path):
    labels, splits = np.arange(40) % 2, np.repeat([TRAIN, TEST], 20)
    groups = np.where(splits == TRAIN, np.arange(40) // 2 % 2, -1)
    np.savez(tmp_path / "a.npz", embeddings=np.eye(40), labels=labels, predictions=labels, splits=splits, groups=groups)
    with pytest.raises(SasError, match="Only training samples"):
        load_audit_inputs(tmp_path / "a.npz", AUDIT)


@pytest.mark.parametrize(("class_count", "expected_steps"), [(2, 500), (300, 1500)])
def test_default_audit_steps_follow_the_class_count(tmp_path, class_count, expected_steps):
    labels = np.arange(6 * class_count) % class_count
    np.savez(tmp_path / "a.npz", embeddings=np.random.default_rng(0).normal(size=(len(labels), 4)), labels=labels)
    settings = AuditConfig()
    assert (
        AuditRunner(load_audit_inputs(tmp_path / "a.npz", settings), settings).context.train_config.steps
        == expected_steps
    )
