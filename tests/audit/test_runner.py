import json

import numpy as np
import pytest
from PIL import Image

from sas.audit.api import run_audit
from sas.audit.config import AuditConfig
from sas.audit.dataset import concatenate_datasets
from sas.audit.mitigations.registry import MITIGATIONS
from sas.audit.results import AuditResults
from sas.errors import SasError
from sas.testing.synthetic import GaussianCase
from sas.utils.files import lock_directory
from tests.images import COLORS, save_image

FAST_SETTINGS = {"steps": 10, "ssa": {"T": 10}, "pixels": {"photos": 6, "heatmaps": 4, "grid": 4, "swaps": 8}}
TRAIN_MASK = np.arange(1500) < 900


def create_arrays():
    case = GaussianCase(agreement=0.9, dimension=6)
    rng = np.random.default_rng(0)
    dataset = concatenate_datasets(case.sample_dataset(900, rng, True), case.sample_dataset(600, rng, False))
    return {"embeddings": dataset.features, "labels": dataset.labels, "groups": dataset.attributes}


ARRAYS = create_arrays()


@pytest.fixture
def audit(tmp_path):
    """Audit `source`, or `ARRAYS` with `overrides`, and return the contents of audit.json."""

    def audit_source(source=None, overrides=None, **settings):
        if source is None:
            source = tmp_path / "arrays.npz"
            np.savez(source, **{key: value for key, value in (ARRAYS | (overrides or {})).items() if value is not None})
        run_audit(source, tmp_path / "audit", AuditConfig(**FAST_SETTINGS | settings))
        return json.loads((tmp_path / "audit" / "audit.json").read_text())

    return audit_source


def test_audit_detects_shortcut_from_partial_groups(audit):
    overrides = {"groups": np.where(TRAIN_MASK, -1, ARRAYS["groups"]), "class_names": ["cat", "dog"]}
    results = audit(overrides=overrides, steps=60, ssa={"T": 100}, mitigations="ssa, group_dro")
    assert results["verdict"] == "detected"
    assert results["reliance"]["aligned"] == {"cat": "0", "dog": "1"}
    assert results["mitigations"]["ssa"]["worst_group"] > results["model"]["worst_group"] + 10
    assert set(results["skipped"]) == {"group_dro", "region_masks", "frequency_removal", "spray"}


def test_audit_report_states_verdict_and_escapes_names(audit, tmp_path):
    audit(overrides={"class_names": ["<b>cat", "dog"]}, mitigations=[])
    report = (tmp_path / "audit" / "report.html").read_text()
    assert "Shortcut detected" in report
    assert "&lt;b&gt;cat" in report
    assert "<b>cat" not in report


def test_audit_results_round_trip_through_json(audit):
    results = audit(mitigations=["plain"])
    assert AuditResults.model_validate(results).to_json() == results


def test_audit_pseudo_labels_single_unknown_group(audit):
    results = audit(overrides={"groups": np.r_[-1, ARRAYS["groups"][1:]]}, mitigations=["group_dro"])
    assert results["reliance"]["training_groups_guessed"] == 1
    assert results["mitigations"]["group_dro"]["labels_used"].startswith("training groups, with SSA pseudo-labels")


def test_audit_uses_supplied_splits_and_predictions(audit):
    splits = np.where(TRAIN_MASK, "Train", np.where(np.arange(1500) % 3, "test", "val"))
    results = audit(overrides={"splits": splits, "predictions": ARRAYS["labels"]}, mitigations=[])
    assert results["rows"] == {"train": 900, "validation": 200, "test": 400}
    assert (results["verdict"], results["model"]["accuracy"]) == ("not_detected", 100)


def test_audit_is_independent_of_array_dtype_and_layout(audit):
    overrides = {
        "embeddings": np.asfortranarray(ARRAYS["embeddings"].astype(">f8")),
        "labels": ARRAYS["labels"].astype(float)[:, None],
        "groups": ARRAYS["groups"].astype("S"),
    }
    assert audit(overrides=overrides, mitigations=["plain"]) == audit(mitigations=["plain"])


@pytest.mark.parametrize(
    ("overrides", "expected_reason"),
    [
        ({"groups": None}, "No sample has a group"),
        ({"groups": np.zeros(1500)}, "nothing to compare"),
        ({"groups": ARRAYS["labels"]}, "no conflicting samples"),
        ({"groups": 2 * ARRAYS["labels"] + ARRAYS["groups"]}, "attribute alone"),
        ({"groups": np.where(ARRAYS["labels"], -1, ARRAYS["groups"])}, "there are none in '1'"),
        ({key: value[-14:] for key, value in ARRAYS.items()}, "Label"),
    ],
)
def test_audit_explains_unknown_verdict_and_accounts_for_every_mitigation(audit, overrides, expected_reason):
    results = audit(overrides=overrides, steps=2, ssa={"T": 2})
    assert results["verdict"] == "unknown"
    assert expected_reason in results["reliance"]["reason"]
    assert set(MITIGATIONS) <= set(results["mitigations"]) | set(results["skipped"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"embeddings": np.where(np.eye(1500, 6), np.nan, 0)}, "NaN"),
        ({"labels": None}, "no 'labels'"),
        ({"labels": np.ones(1500)}, "two classes"),
        ({"groups": np.zeros(3)}, "1500 embeddings"),
        ({"groups": np.arange(1500)}, "limit"),
        ({"labels": ARRAYS["labels"].astype(object)}, "astype"),
        ({"splits": np.full(1500, "dev2")}, "dev2"),
        ({"splits": np.full(1500, "test")}, "no training samples"),
        ({"class_names": ["one"]}, "a name for each"),
    ],
)
def test_audit_rejects_invalid_arrays(audit, overrides, message):
    with pytest.raises(SasError, match=message):
        audit(overrides=overrides)


def test_audit_rejects_corrupt_archive(audit, tmp_path):
    (tmp_path / "text.npz").write_text("embeddings")
    with pytest.raises(SasError, match="corrupt"):
        audit(tmp_path / "text.npz")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [({"mitigations": ["dfrr"]}, "Did you mean 'dfr'"), ({"backbone": "clip"}, "does not apply")],
)
def test_audit_rejects_invalid_settings(audit, overrides, message):
    with pytest.raises(SasError, match=message):
        audit(**overrides)


def test_audit_rejects_locked_output_directory(audit, tmp_path):
    with lock_directory(tmp_path / "audit"), pytest.raises(SasError, match="Another process"):
        audit(mitigations=[])


def test_dataset_audit_runs_all_methods_given_groups_attributes_and_masks(audit, settings, tmp_path):
    lines = ["path,label,group,split"]
    mask = Image.fromarray(np.pad(np.ones((12, 12), np.uint8), 12))
    (tmp_path / "masks").mkdir()
    for index in range(72):
        class_name = ("apple", "plum")[index % 2]
        value = index // 2 % 2
        save_image(tmp_path / f"{index}.jpg", np.add(COLORS[class_name], 40 * value), index)
        mask.save(tmp_path / "masks" / f"{index}.png")
        lines.append(f"{index}.jpg,{class_name},{('dim', 'bright')[value]},{('train', 'val', 'test')[index // 24]}")
    (tmp_path / "table.csv").write_text("\n".join(lines))
    model_settings = {key: settings[key] for key in ("backbone", "attributes")}
    results = audit(tmp_path / "table.csv", masks=tmp_path / "masks", steps=4, **model_settings)
    assert set(results["skipped"]) <= {"eiil_irm"}  # its reference head may classify every image correctly
    assert results["detectors"]["region_masks"]["table"][-1]["region"] == "background"
    assert results["mitigations"]["class_balanced"]["worst_group"] == 100


def test_run_audit_evaluates_stored_models_and_protects_run_directory(audit, run, tmp_path, monkeypatch):
    # The masks of a segmenter with random weights would mark every class as a scene.
    monkeypatch.setattr("sas.audit.swaps.find_scene_classes", lambda labeled_masks: set())
    run()
    expected = json.loads((tmp_path / "run" / "results.json").read_text())["models"]
    results = audit(tmp_path / "run", model="shielded", mitigations=["zero_shot", "roboshot"])
    assert results["model"]["accuracy"] == expected["shielded"]["accuracy"]
    assert results["mitigations"]["zero_shot"]["accuracy"] == expected["zero_shot"]["accuracy"]
    assert results["rows"] == {"train": 12, "validation": 6, "test": 12}
    assert {"region_masks", "spray"} <= set(results["detectors"])
    assert results["reliance"]["evidence"] == "background_swap"
    with pytest.raises(SasError, match="other than an audit"):
        run_audit(tmp_path / "run", tmp_path / "run", AuditConfig())
