"""A finished run is verified by hashing: no model is loaded and no image is decoded."""

import shutil
import subprocess
import sys
from collections import Counter

import open_clip
import pytest
from PIL import Image

from sas import code_version
from sas.backbones import identity
from sas.pipeline import context
from tests.conftest import CPU
from tests.tiny_classifiers import save_timm_classifier


@pytest.fixture
def call_counts(monkeypatch):
    counts = Counter()

    def count_calls(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *arguments, **options: counts.update([name]) or function(*arguments, **options)
        )

    for module, name in [(identity, "load_backbone"), (identity, "load_classifier"), (context, "read_corpus")]:
        count_calls(module, name)
    count_calls(Image, "open")
    return counts


@pytest.mark.parametrize("backbone_name", ["clip", "open_clip"])
def test_finished_run_loads_no_model_and_opens_no_image(backbone_name, run, model_directory, call_counts, tmp_path):
    overrides = {"backbone": str(model_directory(backbone_name))}
    overrides |= {"classifier": str(save_timm_classifier(tmp_path / "timm"))}
    expected_results = run(overrides)
    assert call_counts.pop("open")
    assert call_counts == {"load_backbone": 1, "load_classifier": 1}
    call_counts.clear()
    assert run(overrides) == expected_results
    assert not call_counts


def test_run_reads_corpus_once(run, image_directory, call_counts):
    run({"pseudo.source": "retrieval", "pseudo.corpus": str(image_directory / "train")})
    assert call_counts["read_corpus"] == 1


def test_finished_run_loads_backbone_once_after_cache_is_deleted(run, cache_directory, call_counts):
    expected_results = run()
    shutil.rmtree(cache_directory)
    call_counts.clear()
    assert run() == run() == expected_results
    assert call_counts == {"load_backbone": 1}


def test_finished_run_imports_no_model_library(run, tmp_path):
    run()
    script = "import sys, sas; sas.run(sys.argv[1]); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "run"], text=True)
    assert {"diffusers", "open_clip", "scipy.stats", "sklearn", "timm", "torch._dynamo", "transformers"}.isdisjoint(
        output.split()
    )


@pytest.mark.parametrize("changed_input", ["file", "library", "code"])
@pytest.mark.parametrize("backbone_name", ["clip", "open_clip"])
def test_cached_identity_expires_with_its_inputs(backbone_name, changed_input, model_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(model_directory(backbone_name), tmp_path / "backbone")
    identity.load_and_record_backbone(str(directory), CPU)
    assert identity.read_identity(str(directory), "backbone")
    if changed_input == "file":
        with max(directory.iterdir(), key=lambda path: path.stat().st_size).open("ab") as file:
            file.write(b" ")
    elif changed_input == "library":
        monkeypatch.setattr(identity, "version", lambda package: "another version")
    else:
        name = "sas.backbones.tokenizer"
        spec, code = code_version._parsed_modules[name]
        edited_code = code_version.ModuleCode(code.path, "another hash", code.imported_names)
        monkeypatch.setitem(code_version._parsed_modules, name, (spec, edited_code))
        monkeypatch.setitem(code_version.read_baseline()["modules"], name, "another hash")  # as in a new release
    assert identity.read_identity(str(directory), "backbone") is None


def test_cached_identity_of_open_clip_tag_expires_with_checkpoint(tiny_backbone, tmp_path, monkeypatch):
    checkpoint_path = tmp_path / "checkpoint.bin"
    checkpoint_path.write_bytes(b"first")
    monkeypatch.setattr(open_clip, "get_pretrained_cfg", lambda *_: {"file": str(checkpoint_path)})
    monkeypatch.setattr(identity, "load_backbone", lambda *_: tiny_backbone("open_clip"))
    name = "open_clip:ViT-B-16/openai"
    backbone = identity.load_and_record_backbone(name, CPU)
    assert identity.read_identity(name, "backbone")[0] == backbone.revision
    checkpoint_path.write_bytes(b"second")
    assert identity.read_identity(name, "backbone") is None
