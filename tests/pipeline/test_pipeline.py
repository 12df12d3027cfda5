import errno
import json
import random
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from sas.config import ModelVariant
from sas.data.checks import check_data
from sas.data.images import View
from sas.data.loading import load_dataset
from sas.data.textures import render_texture
from sas.errors import SasError
from sas.methods.registry import METHODS
from sas.pipeline.embed import embed_dataset
from sas.probing.extraction import AttributeExtractor
from sas.pseudo.segmentation import ForegroundSegmenter
from sas.runs.loading import load_model
from sas.settings import read_yaml
from tests.chat_server import serve_chat_completions
from tests.images import save_class_directories, save_image

RUN_FILE_NAMES = {
    "attributes.yaml",
    "config.yaml",
    "inputs.json",
    "model.safetensors",
    "pseudo",
    "report.html",
    "results.json",
}


def test_run_writes_its_files_and_its_config_reproduces_it(run, settings, tmp_path, cache_directory):
    results = run()
    assert {path.name for path in (tmp_path / "run").glob("[!.]*")} == RUN_FILE_NAMES
    assert json.loads((tmp_path / "run/results.json").read_text()) == results
    assert results["shield"]["local_loss_classes"] == ["apple", "plum"]
    assert results["models"]["baseline"]["count"] == 12
    assert (results["preprocessing"]["size"], len(results["preprocessing"]["mean"])) == (32, 3)
    assert len({results["models"][name]["counter_count"] for name in ModelVariant}) == 1
    index = json.loads((tmp_path / "run/pseudo/index.json").read_text())["attributes"]
    assert {attribute: len(rows) for attribute, rows in index.items()} == {"snow": 3, "table": 3}
    assert {row["crop_of"] for row in index["snow"]} <= {path for path, _, _ in results["shots"]}
    state = load_file(tmp_path / "run/model.safetensors")
    assert not state["baseline/context"].equal(state["shielded/context"])

    settings.clear()
    shutil.rmtree(cache_directory)
    repeated_results = run(out="again", recipe=str(tmp_path / "run/config.yaml"))
    assert (repeated_results["models"], repeated_results["fingerprint"]) == (results["models"], results["fingerprint"])


def test_paper_recipe_runs_every_stage_within_its_call_limit(
    run, settings, httpserver, model_directory, tmp_path, monkeypatch, cache_directory
):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-for-this-test")
    for key in ("attributes", "pseudo.gate", "shield.weight", "shield.stand_down"):
        del settings[key]
    diffusion = {"model": str(model_directory("diffusion")), "candidates": 5, "steps": 2}
    overrides = {"mllm": serve_chat_completions(httpserver), "pseudo.diffusion": diffusion, "probe.images": 1}

    with pytest.raises(SasError, match=r"needs up to 51 calls, and mllm\.max_calls is 20"):
        run(overrides | {"mllm.max_calls": 20}, recipe="paper")
    assert not httpserver.log

    results = run(overrides, recipe="paper")
    attributes = read_yaml(tmp_path / "run/attributes.yaml")["classes"]
    top_class = max(attributes, key=lambda name: float(attributes[name]["scr"]))
    assert results["shield"]["local_loss_classes"] == [top_class]
    assert results["shield"]["parts"] == ["local loss"]
    assert results["shield"]["pseudo_images"] == dict.fromkeys(attributes[top_class]["spurious"], 3)
    assert results["models"]["shielded"]["counter_count"] > 0
    assert (results["fast_paths"], results["config"]["train"]["optimiser"]) == ([], "sgd")
    assert results["mllm_calls"] == len(httpserver.log) == 21 + len(attributes[top_class]["spurious"])

    assert run(overrides | {"shield.weight": 3, "mllm.max_calls": 0}, out="other", recipe="paper")["mllm_calls"] == 0
    written_paths = [path for root in (tmp_path, cache_directory) for path in root.rglob("*") if path.is_file()]
    assert not any(b"sk-made-up" in path.read_bytes() for path in written_paths)


def test_paper_recipe_requires_an_endpoint(run, settings, model_directory):
    del settings["attributes"]
    with pytest.raises(SasError, match=r"mllm\.base_url=URL"):
        run({"pseudo.diffusion.model": str(model_directory("diffusion"))}, recipe="paper")


def test_attribute_edit_is_preserved_and_retrains_only_the_shielded_model(
    run, settings, httpserver, tmp_path, training_calls, monkeypatch
):
    del settings["attributes"]
    settings |= {
        "mllm": serve_chat_completions(httpserver),
        "probe.images": 1,
        "probe.threshold": -1,
        "probe.minimum_weight": None,
    }
    run()
    assert len(training_calls) == 2
    (tmp_path / "run/pseudo/notes.txt").write_text("mine")
    edited_text = "# a comment\napple:\n  spurious:\n    gravel:\n"
    (tmp_path / "run/attributes.yaml").write_text(edited_text)
    monkeypatch.setattr(AttributeExtractor, "extract_attributes", None)
    run(until="probe")

    assert run()["shield"]["pseudo_images"] == {"gravel": 3}
    assert [arguments[5].attributes for arguments in training_calls[2:]] == [{0: ["gravel"]}]
    assert (tmp_path / "run/attributes.yaml").read_text() == edited_text
    assert sorted(path.name[:5] for path in (tmp_path / "run/pseudo").iterdir()) == ["grave", "index", "notes", "swaps"]


def test_invalid_attribute_edit_deletes_no_file(run, tmp_path):
    run()
    (tmp_path / "run/attributes.yaml").write_text("aple: {spurious: [snow]}")
    with pytest.raises(SasError, match="Did you mean 'apple'"):
        run()
    assert {path.name for path in (tmp_path / "run").glob("[!.]*")} == RUN_FILE_NAMES


def test_supplied_attributes_apply_unless_their_copy_was_edited_too(run, tmp_path):
    run()
    (tmp_path / "mine.yaml").write_text("leaf: {spurious: [sand]}")
    assert list(run()["shield"]["pseudo_images"]) == ["sand"]
    (tmp_path / "run/attributes.yaml").write_text("leaf: {spurious: [mud]}")
    assert list(run()["shield"]["pseudo_images"]) == ["mud"]
    (tmp_path / "mine.yaml").write_text("leaf: {spurious: [ice]}")
    with pytest.raises(SasError, match=r"Both .* were edited"):
        run()


def test_run_without_spurious_attributes_keeps_the_baseline(run, tmp_path, training_calls):
    (tmp_path / "mine.yaml").write_text("apple: {non_core: [snow, moss]}")
    results = run()
    assert len(training_calls) == 1
    assert results["models"]["shielded"] == results["models"]["baseline"]
    assert results["models"]["shielded"]["counter_accuracy"] is None
    assert "None of the 2 non-core attributes" in results["finding"]
    assert "attributes=FILE" in results["finding"]
    assert "no shortcut" not in (tmp_path / "run/report.html").read_text().lower()


def test_disabled_shield_equals_the_baseline(run):
    results = run({"shield.weight": 0, "shield.refit": False})
    assert results["models"]["shielded"] == results["models"]["baseline"]
    assert "keeps the baseline" in results["finding"]


@pytest.mark.parametrize("protocol", ["few_shot", "base_to_new"])
def test_stages_before_evaluation_load_no_test_image(protocol, run, coop_root, monkeypatch, training_calls):
    loaded_paths, load = set(), View.load
    monkeypatch.setattr(View, "load", lambda view: loaded_paths.add(view.path) or load(view))
    run({"protocol": protocol, "method": "tip_adapter_f"}, data=coop_root / "dtd", until="train")
    loaded_names = {path.name for path in loaded_paths if path.is_relative_to(coop_root)}
    assert {name[:-6] for name in loaded_names} == {"train", "val"}
    assert {name[-6] for name in loaded_names} == set("01" if protocol == "base_to_new" else "0123")


def test_base_to_new_and_transfer_evaluate_each_label_space_separately(run, coop_root, tmp_path):
    (tmp_path / "mine.yaml").write_text("apple: {spurious: [snow]}")
    model = run({"protocol": "base_to_new"}, data=coop_root / "eurosat")["models"]["shielded"]
    base, new = model["splits"].values()
    assert (list(base["per_class"]), list(new["per_class"])) == (["0", "1"], ["2", "3"])
    assert model["harmonic_mean"] * (base["accuracy"] + new["accuracy"]) == pytest.approx(
        2 * base["accuracy"] * new["accuracy"]
    )

    targets = [str(coop_root / name) for name in ("imagenet-rendition", "dtd")]
    model = run({"protocol": "transfer", "targets": targets}, "transfer", coop_root / "imagenet")["models"]["shielded"]
    sizes = {name: len(split["per_class"]) for name, split in model["splits"].items()}
    assert sizes == {"source": 4, "ImageNetR": 2, "DescribableTextures": 4}


def test_run_directory_rejects_other_settings_and_images(run, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    run(data=data)
    with pytest.raises(SasError, match=r"shield\.weight: 1\.0 -> 2\.0"):
        run({"shield.weight": 2}, data=data)
    save_image(data / "test/leaf/0.png", seed=99)
    with pytest.raises(SasError, match="images or labels have changed"):
        run(data=data)
    assert (tmp_path / "run/results.json").exists()


def test_run_directory_inside_the_dataset_is_not_a_class(run, tmp_path):
    data = save_class_directories(tmp_path / "data")
    first_results = run(data=data, out="data/runs/first")
    assert (
        run(data=data, out="data/second")["models"] == run(data=data, out="third")["models"] == first_results["models"]
    )


def test_bf16_run_stores_fp32_weights(run, model_directory, tmp_path):
    results = run({"precision": "bf16", "backbone": str(model_directory("siglip"))})
    assert (results["backbone"]["precision"], results["shield"]["parts"]) == ("bf16", ["local loss", "neutral refit"])
    assert {tensor.dtype for tensor in load_file(tmp_path / "run/model.safetensors").values()} == {torch.float32}


def test_run_rejects_nonempty_output_directory(run, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("theirs")
    with pytest.raises(SasError, match="not a run directory"):
        run()
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["theirs"]


@pytest.mark.parametrize("method", [*METHODS, "examples.own_method:TextAdapter"])
def test_moved_run_predicts_as_it_was_evaluated(method, run, model_directory, dataset, tmp_path, cache_directory):
    results = run({"method": method, "backbone": str(model_directory("siglip" if len(method) % 2 else "clip"))})
    shutil.rmtree(cache_directory)
    moved_directory = shutil.move(tmp_path / "run", tmp_path / "moved")
    for name in ModelVariant:
        predictions = load_model(moved_directory, name).predict([sample.path for sample in dataset.test])
        correct = [row["id"] == sample.path.parent.name for row, sample in zip(predictions, dataset.test, strict=True)]
        assert 100 * np.mean(correct) == pytest.approx(results["models"][name]["accuracy"])
    probabilities = load_model(moved_directory).predict([dataset.test[0].path], ["Plum", "sea_lion"])[0][
        "probabilities"
    ]
    assert list(probabilities) == ["plum", "sea_lion"]
    assert sum(probabilities.values()) == pytest.approx(1)


def test_load_model_rejects_another_backbone(run, model_directory, tmp_path):
    run(until="train")
    with pytest.raises(SasError, match="not the backbone"):
        load_model(tmp_path / "run", backbone=str(model_directory("siglip")))
    assert load_model(tmp_path / "run", backbone=str(shutil.copytree(model_directory("clip"), tmp_path / "copy")))


def test_report_escapes_names_and_is_self_contained(run, tmp_path):
    data = save_class_directories(tmp_path / "data", colors={"<b>bold & co": (200, 0, 0), "{{ 7*7 }}": (0, 0, 200)})
    (tmp_path / "mine.yaml").write_text("'<b>bold & co': {spurious: ['../<i>sky']}")
    results = run({"shots": 16}, data=data)
    page = (tmp_path / "run/report.html").read_text()
    assert "&lt;b&gt;bold &amp; co" in page
    assert "{{ 7*7 }}" in page
    assert not any(text in page for text in ("<b>", "<i>sky", "<script", "http://", "https://"))
    assert page.count("<img") == page.count('src="data:image/jpeg') >= 9
    assert len(list((tmp_path / "run/pseudo").glob("i-sky-*/*.jpg"))) == 3
    assert any("fewer than 16 training images" in note for note in results["notes"])


def test_run_rejects_class_names_with_equal_tokens(run, model_directory, tmp_path):
    data = save_class_directories(tmp_path / "data", colors={"737-800": (200, 0, 0), "737800": (0, 0, 200)})
    with pytest.raises(SasError, match="as the same text"):
        run({"backbone": str(model_directory("siglip"))}, data=data)


def test_embed_dataset_preserves_table_order(tiny_backbone, image_directory, tmp_path):
    rows = [f"{image_directory}/test/plum/0.png,plum,test,far", f"{image_directory}/train/leaf/0.png,leaf,train,"]
    (tmp_path / "t.csv").write_text("\n".join(["path,label,split,group", *rows]))
    dataset = load_dataset(tmp_path / "t.csv")
    arrays = embed_dataset(dataset, tiny_backbone())
    assert (arrays["labels"].tolist(), arrays["groups"].tolist()) == ([1, 0], [0, -1])
    np.testing.assert_array_equal(arrays["embeddings"][:1], tiny_backbone().embed_images([dataset.test[0].view]))


def test_run_resumes_after_a_full_disk_without_retraining(run, image_directory, tmp_path, training_calls, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    modification_times = {path: path.stat().st_mtime_ns for path in image_directory.rglob("*")}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr("sas.pipeline.run.save_models", raise_disk_full)
        run()
    assert not (tmp_path / "run/results.json").exists()
    assert run()["shield"]["parts"] == ["local loss", "neutral refit"]
    assert len(training_calls) == 2
    assert {
        path: path.stat().st_mtime_ns for path in image_directory.rglob("*")
    } == modification_times  # the data may be read-only


def test_run_reports_a_test_image_that_is_also_a_shot(run, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    shutil.copy(data / "train/leaf/0.png", data / "test/leaf/copy.png")
    assert "copy.png" in run({"shots": "all"}, data=data)["notes"][0]


def test_run_reports_a_test_image_that_is_a_resized_shot(run, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    image = render_texture("brick", (200, 160), random.Random(0), held_out=False)
    image.save(data / "train/leaf/0.png")
    image.resize((150, 120)).save(data / "test/plum/copy.jpg", quality=80)
    (note,) = run({"shots": "all"}, data=data)["notes"]
    assert note.startswith("data: 1 test images are copies of training images")
    assert "copy.jpg" in note
    (problem,) = check_data(data)[0].problems
    assert "copy.jpg is a copy of the training image" in problem


def test_finished_run_is_rewritten_only_if_a_file_is_missing(run, tmp_path):
    first_results, modification_times = (
        run(),
        {path: path.stat().st_mtime_ns for path in (tmp_path / "run").glob("[mr]*")},
    )
    assert run() == first_results
    assert {path: path.stat().st_mtime_ns for path in modification_times} == modification_times
    (tmp_path / "run/report.html").unlink()
    assert run()["models"] == first_results["models"]
    assert (tmp_path / "run/report.html").is_file()


def test_run_logs_the_cost_of_per_image_texts(run, caplog):
    caplog.set_level("INFO", "sas")
    run({"method": "cocoop"}, until="probe")
    assert "60 to train and 36 to evaluate" in caplog.text  # 5 steps of 4 images, 12 test images, 3 classes


def test_shield_skips_textures_and_reports_the_reason(run, tmp_path, monkeypatch):
    monkeypatch.setattr(
        ForegroundSegmenter,
        "predict_masks",
        lambda self, image_directory: [np.tri(32, dtype=bool)] * len(image_directory),
    )
    results = run({"shield.stand_down": True})
    assert results["models"]["shielded"] == results["models"]["baseline"]
    assert "the background is the class" in results["finding"]
    assert "Not shielded: the images have no separable foreground" in (tmp_path / "run/report.html").read_text()


def test_run_reports_classes_with_too_few_pseudo_images(run):
    results = run({"pseudo.images": 99, "pseudo.minimum_images": 99})
    assert results["shield"]["parts"] == []
    assert all("too few pseudo images" in results["shield"]["unshielded"][name] for name in ("apple", "plum"))


def test_cleaned_pool_excludes_spurious_attributes(run, tmp_path):
    run({"method": "argue", "shield.weight": 0, "shield.refit": False}, until="train")
    pools = [load_model(tmp_path / "run", name).classes[0].attributes for name in ("baseline", "shielded")]
    assert pools == [("stalk", "snow", "table"), ("stalk",)]


def test_use_of_unseen_class_names_is_off_by_default_and_reported(run, coop_root):
    for index, (recipe, expected) in enumerate([(None, False), ("lasp", True)]):
        results = run({"method": "lasp", "protocol": "base_to_new"}, str(index), coop_root / "dtd", recipe)
        assert any("saw the names" in note for note in results["notes"]) is expected
