import sys

import pytest

import sas
from sas.errors import SasError
from sas.methods.registry import get_method_class
from sas.pipeline.recipes import load_config_overrides, resolve_config

METHOD_SOURCE = """
from dataclasses import replace

from method_constants import SCALE

from sas.methods.coop import CoOp


class Scaled(CoOp):
    recipes = {"short": {"train": {"learning_rate": 0.0123}}}

    def forward(self, *arguments):
        scores = super().forward(*arguments)
        return replace(scores, logits=SCALE * scores.logits)
"""


def save_method(directory, scale=1):
    directory.mkdir(exist_ok=True)
    (directory / "method.py").write_text(METHOD_SOURCE)
    (directory / "method_constants.py").write_text(f"SCALE = {scale}")
    return f"{directory / 'method.py'}:Scaled"


def unload_methods():
    """Remove the saved modules, as a new process would."""
    for name in [name for name in sys.modules if name.startswith("method_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    unload_methods()


def test_method_path_is_relative_to_recipe_and_supplies_its_recipes(tmp_path):
    method_name = save_method(tmp_path / "my methods")
    (tmp_path / "recipe.yaml").write_text("method: my methods/method.py:Scaled")
    config = resolve_config(load_config_overrides(str(tmp_path / "recipe.yaml"), []))
    assert (config.method, config.train.learning_rate) == (method_name, 0.0123)


def test_edit_of_imported_module_invalidates_run_and_model(run, image_directory, tmp_path, monkeypatch):
    save_method(tmp_path / "source")
    monkeypatch.chdir(tmp_path)
    overrides = {"method": "source/method.py:Scaled", "shield.weight": 0}
    first_results = run(overrides)
    monkeypatch.chdir(image_directory)
    unload_methods()
    assert len(sas.load_model(tmp_path / "run").predict(["test/leaf/0.png"])) == 1

    save_method(tmp_path / "source", scale=0.25)
    unload_methods()
    with pytest.raises(SasError, match=r"method_constants\.py has changed"):
        sas.load_model(tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    assert run(overrides)["fingerprint"] != first_results["fingerprint"]


def test_files_of_same_name_give_different_classes(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "method.py").write_text(f"import sas\nclass Custom(sas.Method):\n    origin = '{name}'")
        assert get_method_class(f"{tmp_path / name}/method.py:Custom").origin == name


def test_conflicting_sibling_modules_raise(tmp_path):
    get_method_class(save_method(tmp_path / "first"))
    with pytest.raises(SasError, match=r"'method_constants' resolves to .*first"):
        get_method_class(save_method(tmp_path / "second", scale=2))


@pytest.mark.parametrize(("name", "message"), [("absent.py:Scaled", "does not exist"), ("method.py:Absent", "Absent")])
def test_missing_file_or_class_raises(name, message, tmp_path):
    save_method(tmp_path)
    with pytest.raises(SasError, match=message):
        get_method_class(f"{tmp_path}/{name}")
