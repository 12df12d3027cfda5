"""The `data.*` settings and the dataset's warnings reach every command."""

import json
import os

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from sas.cli.main import app
from sas.runs.loading import load_model
from tests.images import COLORS, save_class_directories, save_image
from tests.tables import save_table

COLUMN_SETTINGS = ["data.path_column=id", "data.label_column=fruit"]


def invoke(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def renamed_table(tmp_path):
    path = save_table(tmp_path / "data")
    path.write_text(path.read_text().replace("path,label,split", "id,fruit,subset"))
    return path


def test_check_embed_and_audit_accept_data_settings(renamed_table, settings, tmp_path):
    output = invoke("data", "check", renamed_table, *COLUMN_SETTINGS)
    assert 'Class plum: "a photo of a plum." (4 training, 4 validation, 4 test)' in output
    assert "Group a: 4 training, 4 validation, 4 test" in output
    arguments = [*COLUMN_SETTINGS, f"backbone={settings['backbone']}"]
    invoke("embed", renamed_table, "--out", tmp_path / "e.npz", *arguments)
    assert np.load(tmp_path / "e.npz")["splits"].tolist() == ["train"] * 8 + ["val"] * 8 + ["test"] * 8
    audit_settings = ["mitigations=plain", "steps=3", "pixels.classes=0", "ssa.T=3"]
    invoke("audit", renamed_table, "--out", tmp_path / "audit", *arguments, *audit_settings)
    assert json.loads((tmp_path / "audit/audit.json").read_text())["settings"]["data"]["label_column"] == "fruit"


def test_sweep_accepts_data_settings(renamed_table, settings, tmp_path):
    sweep = {"datasets": [renamed_table.name], "methods": ["zero_shot"], "seeds": [1], "settings": settings}
    (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(sweep))
    invoke(
        "sweep", tmp_path / "sweep.yaml", "--data", renamed_table.parent, "--out", tmp_path / "sweep", *COLUMN_SETTINGS
    )
    (results_path,) = (tmp_path / "sweep").rglob("results.json")
    assert list(json.loads(results_path.read_text())["classes"]) == ["apple", "plum"]
    assert "stale" not in invoke("table", tmp_path / "sweep")


def test_run_reports_data_and_ignores_zero_shot_for_numeric_names(run, tmp_path, caplog):
    colors = dict(zip("012", COLORS.values(), strict=True))
    data = save_class_directories(tmp_path / "data/train", 4, colors=colors).parent
    save_class_directories(data / "test", 2, seed=1, colors={"0": colors["0"], "1": colors["1"]})
    latin1_path = save_image(data / "test/0" / os.fsdecode(b"caf\xe9.jpg"), seed=9)
    latin1_path.write_bytes(latin1_path.read_bytes()[:-2])
    (tmp_path / "numeric.yaml").write_text("0: {spurious: [snow]}")
    changes = {"attributes": str(tmp_path / "numeric.yaml")}
    with caplog.at_level("INFO", "sas"):
        results = run(changes, data=data)
    for expected in ("data.class_names=FILE", "are not tested: 2.", "1 images are truncated"):
        assert expected in " ".join(results["notes"])
    assert 'Class 2: "a photo of a 2." (4 training, 0 test)' in caplog.text
    assert load_model(tmp_path / "run").classifier.refit.blend == 1.0
    assert run(changes, data=data) == results  # the stored Latin-1 file name matches again


def test_run_without_data_settings_opens_with_its_layout_and_names(run, tmp_path):
    """Reproduce a format-1 run on CamelCase classes that have the same subdirectories."""
    data = tmp_path / "data"
    for seed, (class_id, site) in enumerate([(name, site) for name in ("RedApple", "RipePlum") for site in "xy"]):
        save_class_directories(data / class_id, 3, seed, {site: COLORS["apple"]})
    (tmp_path / "names.yaml").write_text("RedApple: RedApple\nRipePlum: RipePlum")
    (tmp_path / "old.yaml").write_text("RedApple: {name: RedApple, spurious: [snow]}")
    changes = {"data.layout": "classes", "data.class_names": str(tmp_path / "names.yaml"), "method": "zero_shot"}
    run(changes | {"attributes": str(tmp_path / "old.yaml")}, data=data)
    (tmp_path / "run/config.yaml").unlink()
    for name in ("inputs.json", "results.json"):
        content = json.loads((tmp_path / "run" / name).read_text())
        del content["config"]["data"]
        (tmp_path / "run" / name).write_text(json.dumps(content))

    assert load_model(tmp_path / "run").classes.names == ["RedApple", "RipePlum"]
    invoke("audit", tmp_path / "run", "--out", tmp_path / "audit", "mitigations=plain", "steps=3", "pixels.classes=0")
    invoke("eval", tmp_path / "run")
    assert load_model(tmp_path / "run").classes.names == ["Red Apple", "Ripe Plum"]
