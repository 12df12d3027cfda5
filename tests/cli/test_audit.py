import json
from urllib.parse import unquote

import numpy as np
import pytest
from typer.testing import CliRunner

from sas.cli.main import app
from sas.errors import SasError
from sas.testing.synthetic import GaussianCase


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_audit_prints_verdict_table_and_skipped_methods(tmp_path):
    dataset = GaussianCase(agreement=0.9, dimension=6).sample_dataset(2000, np.random.default_rng(0), is_training=True)
    np.savez(tmp_path / "arrays.npz", embeddings=dataset.features, labels=dataset.labels, groups=dataset.attributes)
    output = run_cli("audit", tmp_path / "arrays.npz", "--out", tmp_path / "out", "steps=50", "mitigations=[leace]")
    assert output.startswith("Shortcut detected.")
    assert "LEACE" in output
    assert "Skipped SpRAy" in output


def test_study_writes_table_and_plot(tmp_path):
    assert "0.947" in run_cli("study", "hospital-tag", "--rates", "0.9", "--out", tmp_path)
    assert [row["rate"] for row in json.loads((tmp_path / "study.json").read_text())["table"]] == [0.9]
    report = unquote((tmp_path / "study.html").read_text())
    for legend_label in ("same hospitals", "new hospital", "no tag"):
        assert f">{legend_label}</text>" in report


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["audit", "arrays.npz", "pixels.photo=8"], "Did you mean 'pixels.photos'"),
        (["audit", "arrays.npz", "pixels.box=[0, 0, 20, 20]"], "fractions of the width"),
        (["study", "digit-markers", "--rates", "half"], "Cannot parse --rates"),
    ],
)
def test_command_rejects_invalid_arguments(tmp_path, arguments, message):
    with pytest.raises(SasError, match=message):
        run_cli(*arguments, "--out", tmp_path)
