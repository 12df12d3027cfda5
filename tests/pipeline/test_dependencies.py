"""A result is recomputed or refused exactly when something that it depends on has changed."""

import csv
import importlib
import json
import random
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from pydantic import create_model
from safetensors.torch import load_file

from sas import SasError, code_version, load_model
from sas.config import RunConfig
from sas.data.loading import load_dataset
from sas.pipeline import dependencies, recipes
from sas.pipeline.context import prepare_run
from sas.pipeline.recipes import load_config_overrides
from sas.pipeline.run import run_pipeline
from sas.runs import directory
from scripts.update_baseline import build_baseline
from tests.images import save_class_directories, save_image

METHOD_SOURCE = """
from dataclasses import replace

from examples.own_method import TextAdapter


class Scaled(TextAdapter):
    def forward(self, images, classes, candidates=None):
        from user_package.helper import get_scale

        scores = super().forward(images, classes, candidates)
        return replace(scores, logits=get_scale() * scores.logits)
"""


@dataclass
class Workspace:
    """The editable inputs of a run: a table, images, attributes, a corpus, a backbone and a user's method."""

    root: Path
    settings: dict
    rows: list[dict] = field(default_factory=list)

    def write_table(self):
        with (self.root / "data.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, ["path", "label", "split", "group"])
            writer.writeheader()
            writer.writerows(self.rows)

    def write_helper(self, scale):
        (self.root / "user_package/helper.py").write_text(f"def get_scale():\n    return {scale}\n")

    def append_text(self, name, text):
        with (self.root / name).open("a") as file:
            file.write(text)

    def run(self, output_name, until="eval"):
        unload_user_package()
        values = load_config_overrides(None, self.settings)
        results = run_pipeline(
            prepare_run(load_dataset(self.root / "data.csv"), self.root / output_name, values), until
        )
        return results and results.to_json()


def unload_user_package():
    """Make the next run import the user's code again, as a new process would."""
    for name in [name for name in sys.modules if name.startswith("user_package")]:
        del sys.modules[name]
    importlib.invalidate_caches()


@pytest.fixture
def workspace(settings, image_directory, model_directory, tmp_path, monkeypatch):
    shutil.copytree(image_directory, tmp_path / "images")
    shutil.copytree(model_directory("clip"), tmp_path / "backbone")
    save_class_directories(tmp_path / "corpus", count=2, seed=50)
    (tmp_path / "user_package").mkdir()
    (tmp_path / "user_package/__init__.py").touch()
    (tmp_path / "user_package/unrelated.py").touch()
    (tmp_path / "user_package/method.py").write_text(METHOD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    overrides = {"method": "user_package.method:Scaled", "backbone": str(tmp_path / "backbone"), "train.max_steps": 3}
    overrides |= {
        "pseudo.source": "retrieval",
        "pseudo.corpus": str(tmp_path / "corpus"),
        "evaluation.saliency_classes": 0,
    }
    workspace = Workspace(tmp_path, settings | overrides)
    for index, path in enumerate(sorted((tmp_path / "images").rglob("*.png"))):
        split, label = path.parts[-3:-1]
        workspace.rows.append({"path": str(path), "label": label, "split": split, "group": "ab"[index % 2]})
    workspace.write_table()
    workspace.write_helper(1.0)
    yield workspace
    unload_user_package()


def edit_cell(workspace, rng, column, choices):
    row = rng.choice(workspace.rows)
    row[column] = rng.choice([choice for choice in choices if choice != row[column]])
    workspace.write_table()


def edit_backbone(workspace, rng):
    path = workspace.root / "backbone/config.json"
    config = json.loads(path.read_text())
    config["vision_config"]["layer_norm_eps"] = rng.random()
    path.write_text(json.dumps(config))


def edit_corpus(workspace, rng):
    for path in (workspace.root / "corpus").rglob("*.png"):
        save_image(path, seed=rng.randrange(10**6))


def edit_attributes(workspace, rng):
    attribute = rng.choice(["sand", "mud", "ice", "grass"])
    Path(workspace.settings["attributes"]).write_text(f"{rng.choice(['apple', 'leaf'])}: {{spurious: [{attribute}]}}")


def corrupt_files(paths):
    for path in paths:
        path.write_bytes(path.read_bytes()[:-64] + bytes(64))


EDITS = {
    "group": lambda workspace, rng: edit_cell(workspace, rng, "group", "abc"),
    "label": lambda workspace, rng: edit_cell(workspace, rng, "label", ["apple", "leaf", "plum"]),
    "split": lambda workspace, rng: edit_cell(workspace, rng, "split", ["train", "val", "test"]),
    "image": lambda workspace, rng: save_image(Path(rng.choice(workspace.rows)["path"]), seed=rng.randrange(10**6)),
    "attributes": edit_attributes,
    "corpus": edit_corpus,
    "backbone": edit_backbone,
    "helper": lambda workspace, rng: workspace.write_helper(rng.uniform(-1, 1)),
    "setting": lambda workspace, rng: workspace.settings.update({"train.learning_rate": rng.uniform(0.001, 0.1)}),
    "comment": lambda workspace, rng: workspace.append_text("user_package/helper.py", "# A comment\n"),
    "model file": lambda workspace, rng: corrupt_files(workspace.root.glob("warm*/model.safetensors")),
    "cached weights": lambda workspace, rng: corrupt_files(workspace.root.glob("warm_cache/trained/*")),
}


@pytest.mark.parametrize("seed", range(2))
def test_warm_run_is_refused_or_equals_cold_run_after_any_edits(seed, workspace, monkeypatch):
    rng = random.Random(seed)
    monkeypatch.setenv("SAS_CACHE_DIR", str(workspace.root / "warm_cache"))
    output_name = "warm"
    workspace.run(output_name)
    for step, edit_name in enumerate(rng.sample(list(EDITS), len(EDITS))):
        EDITS[edit_name](workspace, rng)
        monkeypatch.setenv("SAS_CACHE_DIR", str(workspace.root / "warm_cache"))
        try:
            warm_results = workspace.run(output_name)
        except SasError as error:
            assert "Give a new --out" in str(error)
            assert edit_name in ("label", "split", "image", "setting")
            output_name = f"warm{step}"
            warm_results = workspace.run(output_name)
        monkeypatch.setenv("SAS_CACHE_DIR", str(workspace.root / f"cold_cache{step}"))
        cold_results = workspace.run(f"cold{step}")
        assert warm_results["models"] == cold_results["models"], edit_name
        warm_tensors, cold_tensors = (
            load_file(workspace.root / name / "model.safetensors") for name in (output_name, f"cold{step}")
        )
        torch.testing.assert_close(warm_tensors, cold_tensors, atol=1e-3, rtol=1e-3, msg=edit_name)


def test_comments_and_unrelated_modules_keep_results_and_weights(workspace, training_calls):
    expected_results = workspace.run("run")
    workspace.append_text("user_package/helper.py", '\n# A comment\n"""A docstring."""\n')
    workspace.append_text("user_package/unrelated.py", "SCALE = 2\n")
    workspace.append_text(workspace.settings["attributes"], "# A comment\n")
    workspace.settings["mllm.timeout"] = 5
    assert workspace.run("run") == expected_results
    assert workspace.run("other")["fingerprint"] == expected_results["fingerprint"]
    assert len(training_calls) == 2


def test_new_key_at_its_default_keeps_results_and_weights(workspace, training_calls, monkeypatch):
    expected_results = workspace.run("run")
    extended_config = create_model("RunConfig", __base__=RunConfig, new_key=(int, 3))
    for module in (dependencies, recipes, directory):
        monkeypatch.setattr(module, "RunConfig", extended_config)
    assert workspace.run("run") == expected_results
    assert workspace.run("other")["config"]["new_key"] == 3
    assert len(training_calls) == 2


@pytest.mark.parametrize(
    ("module_name", "expected_training_count"),
    [("sas.data.augmentation", 4), ("sas.backbones.text_tower", 4), ("sas.shielding.refit", 2), ("sas.methods.tcp", 2)],
)
def test_edit_of_builtin_module_retrains_only_if_training_executes_it(
    module_name, expected_training_count, run, training_calls, monkeypatch
):
    fingerprint = run()["fingerprint"]
    monkeypatch.setitem(code_version.read_baseline()["modules"], module_name, "the hash of other code")
    assert (run()["fingerprint"] == fingerprint) is (module_name == "sas.methods.tcp")
    assert len(training_calls) == expected_training_count


def test_load_model_names_the_edited_helper(workspace):
    workspace.run("run", until="train")
    workspace.append_text("user_package/helper.py", "# A comment\n")
    unload_user_package()
    assert load_model(workspace.root / "run").predict([workspace.rows[0]["path"]])
    workspace.write_helper(-1.0)
    unload_user_package()
    with pytest.raises(SasError, match=r"user_package/helper\.py has changed"):
        load_model(workspace.root / "run")


def test_loaded_module_keeps_the_hash_of_the_code_that_executes(workspace):
    helper = importlib.import_module("user_package.helper")
    code_hash = code_version.hash_code(helper.__name__)
    workspace.write_helper(-1.0)
    assert code_version.hash_code(helper.__name__) == code_hash
    assert code_version.hash_code(importlib.reload(helper).__name__) != code_hash


@pytest.mark.parametrize(
    "statement",
    [
        "from . import helper",
        "import user_package.helper as alias",
        "from .helper import get_scale",
        "def load():\n    return importlib.import_module('user_package.helper')",
        "import importlib\nhelper = importlib.import_module(__package__ + '.helper')",
    ],
)
def test_collect_modules_follows_each_form_of_import(statement, workspace):
    (workspace.root / "user_package/entry.py").write_text(statement)
    importlib.import_module("user_package.entry")
    assert list(code_version.collect_modules(["user_package.entry"])) == [
        "user_package",
        "user_package.entry",
        "user_package.helper",
    ]


def test_baseline_matches_source():
    assert code_version.read_baseline() == build_baseline(), "Run `make baseline`."
