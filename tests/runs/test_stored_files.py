"""Checksums, the directory lock, and the replacement of finished results."""

import json
import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from sas import SasError, load_model, load_shield
from sas.backbones.hardware import Hardware
from sas.data.attributes import ClassAttributes
from sas.mllm.client import MllmClient
from sas.pipeline import context
from sas.probing.extraction import AttributeExtractor
from sas.utils.files import lock_directory
from tests.chat_server import serve_chat_completions

RESULT_FILES = ("results.json", "report.html", "model.safetensors")


def read_result_files(directory):
    return [(directory / name).read_bytes() for name in RESULT_FILES]


def test_run_rejects_locked_directory(run, tmp_path):
    with lock_directory(tmp_path / "run"), pytest.raises(SasError, match="Another process is writing"):
        run()
    assert not (tmp_path / "run/inputs.json").exists()


def test_run_holds_lock_while_it_trains(run, monkeypatch):
    monkeypatch.setattr("sas.pipeline.train.load_or_train_method", lambda *arguments: run())
    with pytest.raises(SasError, match="Another process is writing"):
        run()


def test_finished_result_survives_until_a_newer_one_is_complete(run, tmp_path, monkeypatch):
    run()
    expected_files = read_result_files(tmp_path / "run")
    (tmp_path / "mine.yaml").write_text("leaf: {spurious: [sand]}")
    run(until="pseudo")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("sas.pipeline.run.render_run_report", lambda *arguments: 1 / 0)
        run()
    assert read_result_files(tmp_path / "run") == expected_files

    run(until="train")
    assert read_result_files(tmp_path / "run/previous") == expected_files
    assert not (tmp_path / "run/results.json").exists()
    assert list(run()["shield"]["pseudo_images"]) == ["sand"]
    assert not (tmp_path / "run/previous").exists()


def test_reverted_edit_restores_pseudo_images(run, tmp_path):
    run()
    original_text = (tmp_path / "mine.yaml").read_text()
    (tmp_path / "mine.yaml").write_text("leaf: {spurious: [sand]}")
    run(until="pseudo")
    (tmp_path / "mine.yaml").write_text(original_text)
    run()
    assert list(json.loads((tmp_path / "run/pseudo/index.json").read_text())["attributes"]) == ["snow", "table"]


@pytest.mark.parametrize("corrupt", [lambda content: content[:-100], lambda content: content[:-100] + bytes(100)])
def test_corrupt_model_file_is_rejected_then_rewritten(corrupt, run, tmp_path):
    run()
    path = tmp_path / "run/model.safetensors"
    expected_tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(SasError, match=r"model\.safetensors"):
        load_model(tmp_path / "run")
    run()
    torch.testing.assert_close(load_file(path), expected_tensors)


def test_corrupt_cached_weights_are_trained_again(run, cache_directory, tmp_path):
    run(until="train")
    for path in cache_directory.glob("trained/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    run(out="other", until="train")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("run", "other")))


def test_cached_image_that_still_decodes_is_generated_again(run, cache_directory):
    run(until="pseudo")
    expected_contents = {path: path.read_bytes() for path in cache_directory.glob("pictures/*.jpg")}
    assert expected_contents
    for path in expected_contents:
        Image.new("RGB", (32, 32)).save(path)
    run(out="other", until="pseudo")
    assert {path: path.read_bytes() for path in expected_contents} == expected_contents


def test_corrupt_pseudo_image_is_rejected_then_rewritten(run, tmp_path):
    run()
    path = next(tmp_path.glob("run/pseudo/snow*/*.jpg"))
    expected_content = path.read_bytes()
    Image.new("RGB", (32, 32)).save(path)
    with pytest.raises(SasError, match="missing or corrupt"):
        load_shield(tmp_path / "run", ["apple", "leaf", "plum"], lambda image: image)
    run()
    assert path.read_bytes() == expected_content


def test_altered_mllm_response_is_requested_again(run, settings, httpserver, cache_directory):
    del settings["attributes"]
    settings |= {"mllm": serve_chat_completions(httpserver), "probe.images": 1}
    run(until="probe")
    request_count = len(httpserver.log)
    path = next(cache_directory.glob("answers/*/*.json"))
    record = json.loads(path.read_text())
    record["answer"]["text"] += "x"
    path.write_text(json.dumps(record))
    run(out="other", until="probe")
    assert len(httpserver.log) == request_count + 1


def test_probed_attributes_follow_the_backbone_revision(
    run, settings, httpserver, model_directory, tmp_path, monkeypatch
):
    del settings["attributes"]
    backbone = shutil.copytree(model_directory("clip"), tmp_path / "backbone")
    settings |= {"mllm": serve_chat_completions(httpserver), "probe.images": 1, "backbone": str(backbone)}
    run(until="probe")
    first_text = (tmp_path / "run/attributes.yaml").read_text()
    with monkeypatch.context() as patch:
        patch.setattr(MllmClient, "get_responses", None)
        run(until="probe")
    shutil.rmtree(backbone)
    shutil.copytree(model_directory("siglip"), backbone)
    run(until="probe")
    run(out="other", until="probe")
    assert (
        first_text != (tmp_path / "run/attributes.yaml").read_text() == (tmp_path / "other/attributes.yaml").read_text()
    )


def test_finished_run_is_valid_on_a_host_with_another_automatic_precision(run, monkeypatch):
    monkeypatch.setattr(context, "select_hardware", lambda precision, device: Hardware(device, "bf16"))
    expected_results = run({"precision": "auto"})
    monkeypatch.setattr(context, "select_hardware", lambda precision, device: Hardware(device, "fp32"))
    assert run({"precision": "auto"}) == expected_results


def test_unwritable_cache_allows_predict_and_stops_a_run(run, dataset, tmp_path, monkeypatch):
    run()
    expected_rows = load_model(tmp_path / "run").predict([dataset.test[0].path])
    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "mine.yaml/cache"))
    assert load_model(tmp_path / "run").predict([dataset.test[0].path])[0]["id"] == expected_rows[0]["id"]
    with pytest.raises(SasError, match="SAS_CACHE_DIR"):
        run(out="other")


def test_run_continues_on_a_host_without_the_mllm(run, settings, model_directory, tmp_path, monkeypatch):
    del settings["attributes"]
    mllm_directory = shutil.copytree(model_directory("clip"), tmp_path / "mllm")
    settings["mllm.model"] = str(mllm_directory)
    probe_calls = []

    def extract_attributes(extractor):
        probe_calls.append(extractor)
        return {name: ClassAttributes(name) for name in ("apple", "leaf", "plum")}

    monkeypatch.setattr(AttributeExtractor, "extract_attributes", extract_attributes)
    run()
    (mllm_directory / "new_revision.txt").touch()
    expected_results = run()
    assert len(probe_calls) == 2
    shutil.rmtree(mllm_directory)
    assert run() == expected_results
    (tmp_path / "run/results.json").unlink()
    assert run()["models"] == expected_results["models"]
    assert len(probe_calls) == 2
