import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image

import sas
from sas.cli.run import export
from sas.methods.cocoop import CoCoOp
from sas.runs.export import _HeadAxisMode
from tests import tiny_classifiers

MANUAL_PATH = Path(__file__).parents[2] / "docs" / "export.md"
BLOCKED_IMPORTS = "import sys; sys.modules.update(sas=None, torch=None)\n"


class UndeclaredImageConditioning(CoCoOp):
    texts_by_image = False


@pytest.fixture
def image_path(tmp_path):
    """An image whose crop margin is odd, so that the rounding rule matters."""
    Image.effect_mandelbrot((61, 40), (-2, -1, 1, 1), 20).convert("RGB").save(tmp_path / "image.jpg")
    return tmp_path / "image.jpg"


def run_serving_snippet(working_directory):
    """Run the manual's snippet in a process that cannot import sas or torch, and return its probabilities."""
    (snippet,) = re.findall(r"^```python\n(import json.*?)^```", MANUAL_PATH.read_text(), re.DOTALL | re.MULTILINE)
    code = BLOCKED_IMPORTS + snippet + "print(json.dumps(dict(zip(metadata['class_ids'], probabilities[0].tolist()))))"
    output = subprocess.check_output([sys.executable, "-I", "-c", code], cwd=working_directory, text=True)
    return json.loads(output.splitlines()[-1])


def test_exported_shield_serves_without_sas(run, image_path, tmp_path):
    assert "neutral refit" in run({"shield.weight": 0})["shield"]["parts"]
    export(tmp_path / "run", tmp_path / "export")
    expected = sas.load_model(tmp_path / "run").predict(image_path)[0]["probabilities"]
    assert run_serving_snippet(tmp_path) == pytest.approx(expected, abs=1e-4)
    assert sorted(path.name for path in (tmp_path / "export").iterdir()) == ["metadata.json", "model.onnx"]


@pytest.mark.usefixtures("forced_head_refit")
def test_exported_classifier_serves_without_sas_and_is_checked(run, image_path, tmp_path, monkeypatch):
    run({"classifier": str(tiny_classifiers.save_transformers_classifier(tmp_path / "classifier"))}, until="train")
    sas.export_model(tmp_path / "run", tmp_path / "export")
    expected = sas.load_model(tmp_path / "run").predict(image_path)[0]["probabilities"]
    assert run_serving_snippet(tmp_path) == pytest.approx(expected, abs=1e-4)

    # The check must notice that the shielded model's file is not the baseline.
    onnx_path = tmp_path / "export" / "model.onnx"
    monkeypatch.setattr("sas.runs.export._write_onnx", lambda model, metadata, path: onnx_path.copy(path))
    with pytest.raises(sas.SasError, match="differs from `sas predict`"):
        sas.export_model(tmp_path / "run", tmp_path / "baseline", "baseline")
    assert not list(tmp_path.glob("baseline/*"))


def test_tracing_adds_head_axis_to_attention_as_in_map():
    attention = torch.nn.Module()
    attention.forward = lambda *inputs: torch.nn.functional.scaled_dot_product_attention(*inputs)
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 2, 5, 8, generator=generator)
    inputs = query, key, value, torch.arange(5) <= torch.tensor([1, 3])[:, None, None]
    with _HeadAxisMode():
        program = torch.export.export(attention, inputs)
    (node,) = program.graph.find_nodes(op="call_function", target=torch.ops.aten.scaled_dot_product_attention.default)
    assert node.args[0].meta["val"].ndim == 4
    torch.testing.assert_close(program.module()(*inputs), attention(*inputs))


@pytest.mark.parametrize("library", tiny_classifiers.SAVERS)
@pytest.mark.usefixtures("forced_head_refit")
def test_export_saves_refitted_classifier_in_library_format(library, run, image_path, tmp_path, monkeypatch):
    for function_name in ("_write_onnx", "_check_onnx"):  # slow, and covered above
        monkeypatch.setattr(f"sas.runs.export.{function_name}", lambda *arguments: None)
    run({"classifier": str(tiny_classifiers.SAVERS[library](tmp_path / library))}, until="train")
    sas.export_model(tmp_path / "run", tmp_path / "export")
    expected = sas.load_model(tmp_path / "run").predict(image_path)[0]["probabilities"]
    directory = tmp_path / "export" / "classifier"
    probabilities = tiny_classifiers.compute_library_probabilities(library, directory, Image.open(image_path))
    assert probabilities == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize(
    ("method_name", "message"),
    [
        ("cocoop", "CoCoOp cannot be exported"),
        (f"{__name__}:UndeclaredImageConditioning", "UndeclaredImageConditioning cannot be exported"),
    ],
)
def test_export_rejects_image_conditional_method(method_name, message, run, tmp_path):
    run({"method": method_name, "train.max_steps": 1, "shield.weight": 0, "shield.refit": False}, until="train")
    with pytest.raises(sas.SasError, match=message):
        sas.export_model(tmp_path / "run", tmp_path / "export")
    assert not list(tmp_path.glob("export/*"))


def test_export_rejects_nonempty_output_directory(image_path, tmp_path):
    with pytest.raises(sas.SasError, match="is not empty"):
        sas.export_model(tmp_path / "run", tmp_path)
