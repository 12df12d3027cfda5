import json
from html import unescape
from pathlib import Path

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import sas

NOTEBOOK_PATH = Path(__file__).parents[1] / "examples" / "repair_classifier.ipynb"


@pytest.fixture
def model(run, tmp_path):
    run({"method": "clip_adapter", "shield.weight": 0}, until="train")
    return sas.load_model(tmp_path / "run")


def test_run_continues_and_returns_stored_outputs(settings, image_directory, tmp_path):
    probed_run = sas.run(image_directory, tmp_path / "run", last_stage="probe", **settings, probe={"images": 2})
    assert probed_run.results is None
    assert probed_run._repr_html_() is None
    assert probed_run.attributes["apple"].spurious_texts == ["snow", "table"]

    finished_run = sas.run(tmp_path / "run")
    assert finished_run == sas.load_run(tmp_path / "run")
    assert finished_run.config.probe.images == 2
    assert finished_run.results.to_json() == json.loads((tmp_path / "run" / "results.json").read_bytes())
    assert (tmp_path / "run" / "report.html").read_text() in unescape(finished_run._repr_html_())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"out": None}, "out is required"),
        ({"shot": 4}, "Did you mean 'shots'"),
        ({"last_stage": "evaluate"}, "last_stage is 'evaluate'"),
        ({"classifier": torch.nn.Linear(1, 1)}, "requires transform"),
        ({"class_names": ["a", "b"]}, "apply only if classifier is an nn.Module"),
    ],
)
def test_run_rejects_invalid_arguments(arguments, message, image_directory, tmp_path):
    with pytest.raises(sas.SasError, match=message):
        sas.run(image_directory, **{"out": tmp_path / "run"} | arguments)


def test_predict_and_forward_agree_for_paths_and_pil_images(model, image_directory):
    paths = [image_directory / "test" / name / "0.png" for name in ("apple", "leaf", "plum")]
    images = [Image.open(path) for path in paths]
    expected = [pytest.approx(prediction["probabilities"], abs=1e-5) for prediction in model.predict(paths)]
    mixed_inputs = [images[0].convert("RGBA"), str(paths[1]), images[2]]
    assert [prediction["probabilities"] for prediction in model.predict(mixed_inputs)] == expected
    for single_input in (paths[0], str(paths[0]), images[0]):
        assert [prediction["probabilities"] for prediction in model.predict(single_input)] == expected[:1]

    assert isinstance(model, torch.nn.Module)
    probabilities = model(torch.stack([model.preprocess(image) for image in images])).softmax(1)
    assert [dict(zip(model.class_names, values, strict=True)) for values in probabilities.tolist()] == expected
    with pytest.raises(sas.SasError, match="got Tensor"):
        model.predict(probabilities)


def test_load_splits_matches_base_to_new_run(run, coop_root, tmp_path):
    settings = {"protocol": "base_to_new", "seed": 3, "shots": 1}
    results = run(settings | {"method": "zero_shot", "shield.refit": False}, data=coop_root / "dtd")
    splits = sas.load_splits(coop_root / "dtd", lambda image: torch.zeros(1), **settings)
    assert [sample.path.name for sample in splits.train.samples] == [Path(shot[0]).name for shot in results["shots"]]
    assert splits.train.prompts == list(results["classes"].values())
    for name, metrics in results["models"]["baseline"]["splits"].items():
        assert splits.evaluation[name].class_ids == list(metrics["per_class"])
        _, labels = next(iter(DataLoader(splits.evaluation[name], batch_size=1000)))
        assert labels.bincount().tolist() == [accuracy["count"] for accuracy in metrics["per_class"].values()]
    assert sas.load_splits(tmp_path / "run").train.samples == splits.train.samples


def test_example_notebook_runs(settings, image_directory, tmp_path, monkeypatch):
    """Every code cell runs, with a tiny dataset and tiny models instead of the demo's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sas.data.demo.create_demo_dataset", lambda directory: image_directory)
    cells = json.loads(NOTEBOOK_PATH.read_bytes())["cells"]
    first_cell, *other_cells = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    namespace = {}
    exec(first_cell, namespace)
    namespace["settings"] = settings
    exec("\n".join(other_cells), namespace)
    assert namespace["run"].results.models["baseline"].accuracy == 100
    assert list(namespace["predictions"][0]["probabilities"]) == ["apple", "leaf", "plum"]
    assert (namespace["work_directory"] / "export" / "model.onnx").is_file()
