"""`classifier=` in runs, predictions, embeddings and audits."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from PIL import Image

import sas
from sas.config import RunConfig
from sas.pipeline.embed import write_embeddings
from sas.pipeline.recipes import load_config_overrides, resolve_config
from tests import tiny_classifiers
from tests.tiny_classifiers import LABEL_NAMES, TRANSFORM, build_module, save_timm_classifier

AUDIT_SETTINGS = {"mitigations": [], "steps": 3, "pixels": {"classes": 0}}


@pytest.fixture
def image_path(image_directory):
    return image_directory / "test" / "leaf" / "0.png"


@pytest.fixture
def timm_directory(tmp_path):
    return save_timm_classifier(tmp_path / "timm")


def predict_probabilities(run_directory, variant, image, **options):
    return sas.load_model(run_directory, variant, **options).predict(image)[0]["probabilities"]


@pytest.mark.parametrize("library", tiny_classifiers.SAVERS)
@pytest.mark.usefixtures("forced_head_refit")
def test_baseline_is_the_classifier_and_shielded_is_refitted(library, run, image_path, tmp_path):
    directory = tiny_classifiers.SAVERS[library](tmp_path / library)
    results = run({"classifier": str(directory)})
    expected = tiny_classifiers.compute_library_probabilities(library, directory, Image.open(image_path))
    assert predict_probabilities(tmp_path / "run", "baseline", image_path) == pytest.approx(expected, abs=2e-3)
    assert predict_probabilities(tmp_path / "run", "shielded", image_path) != pytest.approx(expected, abs=2e-3)
    assert results["shield"]["parts"] == ["neutral refit"]
    assert results["config"]["method"] == "classifier"
    assert sas.load_model(tmp_path / "run", "zero_shot").backbone.name == results["backbone"]["name"]


def test_changed_classifier_invalidates_result_and_saved_model(run, timm_directory, image_path, tmp_path):
    overrides = {"classifier": str(timm_directory)}
    fingerprint = run(overrides)["fingerprint"]
    probabilities = predict_probabilities(tmp_path / "run", "baseline", image_path)
    save_timm_classifier(timm_directory, LABEL_NAMES[::-1])
    with pytest.raises(sas.SasError, match="is not the classifier that this run was trained on"):
        sas.load_model(tmp_path / "run")
    assert run(overrides)["fingerprint"] != fingerprint
    assert predict_probabilities(tmp_path / "run", "baseline", image_path)["plum"] == pytest.approx(
        probabilities["leaf"]
    )


def test_moved_classifier_predicts_among_its_own_classes_only(run, timm_directory, image_path, tmp_path):
    run({"classifier": str(timm_directory)}, until="train")
    model = sas.load_model(tmp_path / "run", classifier=timm_directory.rename(tmp_path / "moved"))
    assert list(model.predict(image_path, ["plum", "leaf"])[0]["probabilities"]) == ["plum", "leaf"]
    with pytest.raises(sas.SasError, match="no output for fig"):
        model.predict(image_path, ["plum", "fig"])


def test_mismatched_labels_raise_before_anything_is_written(run, tmp_path):
    directory = save_timm_classifier(tmp_path / "timm", ["cat", "dog", "fox"])
    with pytest.raises(sas.SasError, match=r"(?s)cat, dog, fox.*apple, leaf, plum"):
        run({"classifier": str(directory)})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["classifier=name", "method=coop"], "method=coop does not apply"),
        (["classifier=name", "protocol=base_to_new"], "protocol must be few_shot"),
        (["method=classifier"], "requires classifier="),
    ],
)
def test_conflicting_settings_raise(overrides, message):
    with pytest.raises(sas.SasError, match=message):
        load_config_overrides(None, overrides)


def test_classifier_raises_default_shot_count_only():
    config = resolve_config({"classifier": "name"})
    assert (config.shots, config.pseudo.crop_shots) == (64, 64)
    assert resolve_config({"classifier": "name", "shots": 4}).shots == 4
    assert resolve_config({}).shots == 16


def test_module_classifier_is_unchanged_and_loads_from_moved_run(settings, image_directory, image_path, tmp_path):
    module = build_module().train()
    initial_state = deepcopy(module.state_dict())
    arguments = {"classifier": module, "transform": TRANSFORM, "class_names": LABEL_NAMES, **settings}
    first_run = sas.run(image_directory, tmp_path / "run", **arguments)
    assert module.training
    torch.testing.assert_close(module.state_dict(), initial_state)
    assert sas.run(image_directory, tmp_path / "run", **arguments).results == first_run.results

    plum, apple, leaf = module.eval()(TRANSFORM(Image.open(image_path))[None]).softmax(1)[0].tolist()
    moved_directory = (tmp_path / "run").rename(tmp_path / "moved")
    probabilities = predict_probabilities(moved_directory, "baseline", image_path)
    assert probabilities == pytest.approx({"apple": apple, "leaf": leaf, "plum": plum}, abs=1e-5)

    module[0].bias.data += 1
    with pytest.raises(sas.SasError, match="holds no run of this classifier"):
        sas.run(image_directory, moved_directory, **arguments)


def test_embed_and_audit_use_classifier_features_and_predictions(run, timm_directory, image_directory, tmp_path):
    results = run({"classifier": str(timm_directory)})
    write_embeddings(image_directory, tmp_path / "features.npz", RunConfig(classifier=str(timm_directory)))
    arrays = np.load(tmp_path / "features.npz")
    model = sas.load_model(tmp_path / "run", "baseline")
    predictions = model.predict([image_directory / path for path in arrays["paths"]])
    assert arrays["embeddings"].shape[1] == model.backbone.dimension
    assert arrays["class_names"][arrays["predictions"]].tolist() == [prediction["name"] for prediction in predictions]

    run_audit = sas.run_audit(tmp_path / "run", tmp_path / "run_audit", **AUDIT_SETTINGS)
    dataset_audit = sas.run_audit(image_directory, tmp_path / "audit", classifier=timm_directory, **AUDIT_SETTINGS)
    assert dataset_audit.model.title == f"the classifier {timm_directory}"
    assert run_audit.model.accuracy == dataset_audit.model.accuracy == results["models"]["baseline"]["accuracy"]


@pytest.mark.parametrize("source", ["dataset", "run"])
def test_audit_of_classifier_scores_cues_with_backbone(
    source, run, settings, timm_directory, image_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr("sas.audit.swaps.find_scene_classes", lambda labeled_masks: set())
    monkeypatch.setattr("sas.audit.runner.DETECTORS", {})
    options = {"mitigations": [], "steps": 3, "pixels": {"swaps": 4, "failures": 0}}
    if source == "run":
        run({"classifier": str(timm_directory)})
    else:
        options |= {"classifier": timm_directory, "object_model": settings["pseudo.object_model"]}
        options |= {key: settings[key] for key in ("backbone", "attributes")}
    results = sas.run_audit(tmp_path / "run" if source == "run" else image_directory, tmp_path / "audit", **options)
    cue_texts = {result.name: {cue.text for cue in result.cues} for result in results.background_swap}
    assert cue_texts == {"apple": {"snow", "table"}, "plum": {"snow"}}
