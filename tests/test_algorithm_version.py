"""Seeded runs and configuration defaults equal the values stored for the current algorithm version.

A failure means that cached weights and finished runs no longer match the code. If the change is intended, increment
`ALGORITHM_VERSION` and write the values of the new version, without xdist:

    SAS_WRITE_ALGORITHM_VALUES=1 pytest tests/test_algorithm_version.py

That command only adds missing values, so it also records the default of a new configuration key.
These tests use only the public interface, so that a refactoring leaves this file unchanged.
"""

import json
import os
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml
from pydantic_core import to_jsonable_python
from safetensors import safe_open
from typer.testing import CliRunner
from werkzeug import Response

import sas
from sas.cli.main import app
from sas.settings import Settings

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format1"
VALUES_PATH = FIXTURE_DIRECTORY.parent / "algorithm_versions.json"
METHOD_NAMES = [
    *("zero_shot", "coop", "cocoop", "kgcoop", "maple", "promptsrc", "lasp", "tcp", "cpl", "argue", "map"),
    *("clip_adapter", "tip_adapter", "tip_adapter_f", "clip_lora", "mmrlpp"),
]
OPTION_OVERRIDES = {
    "tip_adapter": {"crops": 2},
    "cocoop": {"reduction": 2},
    "mmrlpp": {"token_width": 16, "projection_rank": 4},
}
# Every train key is explicit, so no recipe contributes a value. SGD, unlike Adam, does not amplify rounding errors.
TRAIN_CONFIG = {
    "optimiser": "sgd",
    "learning_rate": 0.002,
    "weight_decay": 0.01,
    "momentum": 0.9,
    "epsilon": 1e-3,
    "clip_norm": None,
    "batch_size": 6,
    "drop_last": True,
    "epochs": 2,
    "max_steps": None,
    "decay_every": "step",
    "warmup_epochs": 0,
    "warmup_rate": 1e-4,
    "final_rate": 0.0,
    "views": 2,
    "crop_area": [0.5, 1.0],
    "flip": True,
}
TRAIN_OVERRIDES = {
    "adam": {"optimiser": "adam", "epochs": None, "max_steps": 3, "clip_norm": 1.0, "final_rate": 1e-4},
    "adamw": {"optimiser": "adamw", "batch_size": 5, "drop_last": False, "flip": False},
    "warmup": {"epochs": 3, "warmup_epochs": 1, "decay_every": "epoch", "views": None},
}
RUN_CONFIG = {
    "seed": 1,
    "shots": 4,
    "precision": "fp32",
    "backbone": str(FIXTURE_DIRECTORY / "backbone"),
    "attributes": str(FIXTURE_DIRECTORY / "attributes.yaml"),
    "train": TRAIN_CONFIG,
    # The gate and the scene detection are disabled because random weights cannot recognize an image.
    "pseudo": {"object_model": str(FIXTURE_DIRECTORY / "segmenter"), "gate": False, "images": 3},
    "shield": {"weight": 1.0, "refit": True, "stand_down": False},
    "evaluation": {"saliency_classes": 0},
}
METRIC_NAMES = ("accuracy", "count", "interval", "counter_accuracy", "counter_count", "worst_group", "group_mean")


def flatten_dict(values, prefix=""):
    flat_values = {}
    for key, value in values.items():
        flat_values |= flatten_dict(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat_values


def list_subclasses(base):
    return [subclass for child in base.__subclasses__() for subclass in (child, *list_subclasses(child))]


def get_schema_defaults(schema):
    fields = schema.model_fields.items()
    return {name: to_jsonable_python(field.get_default(call_default_factory=True)) for name, field in fields}


def get_option_defaults(method_name):
    module_name = f"sas.methods.{method_name}"
    import_module(module_name)
    (method_class,) = {subclass for subclass in list_subclasses(sas.Method) if subclass.__module__ == module_name}
    return get_schema_defaults(method_class.Options)


def summarize_weights(run_directory):
    """Return the training losses, and each tensor's norm and its projection on a fixed unit vector."""
    summary = {}
    with safe_open(run_directory / "model.safetensors", "pt") as model_file:
        for key in model_file.keys():  # noqa: SIM118 (safe_open is not iterable)
            tensor = model_file.get_tensor(key).double().flatten()
            direction = torch.arange(len(tensor), dtype=torch.float64).square().cos()
            summary[key] = [tensor.norm().item(), (tensor @ direction / direction.norm().clamp(min=1)).item()]
        trained_models = json.loads(model_file.metadata()["sas"])["trained"]
    for model_name, model in trained_models.items():
        for step_losses in model["losses"]:
            for loss_name, loss in step_losses.items():
                summary.setdefault(f"{model_name} {loss_name} loss", []).append(loss)
    return summary


def read_results(run_directory):
    return json.loads((run_directory / "results.json").read_bytes())


def summarize_metrics(run_directory):
    models = read_results(run_directory)["models"]
    return {f"{model}.{name}": metrics.get(name) for model, metrics in models.items() for name in METRIC_NAMES}


def summarize_attributes(run_directory):
    classes = yaml.safe_load((run_directory / "attributes.yaml").read_bytes())["classes"]
    keys = ("scr", "spurious", "core", "non_core")
    return flatten_dict({name: {key: entry[key] for key in keys} for name, entry in classes.items()})


@pytest.fixture(scope="module")
def run_command(tmp_path_factory):
    """Return a function that runs a command with `RUN_CONFIG` and returns its run directory."""
    cache_directory = tmp_path_factory.mktemp("cache")

    def run_command(command, method_name="coop", **overrides):
        directory = tmp_path_factory.mktemp(method_name)
        options = get_option_defaults(method_name) | OPTION_OVERRIDES.get(method_name, {})
        config_path, run_directory = directory / "config.yaml", directory / "run"
        config_path.write_text(yaml.safe_dump(RUN_CONFIG | {"method": method_name, "options": options} | overrides))
        arguments = [command, FIXTURE_DIRECTORY / "data/fruit.csv", "--out", run_directory, "--config", config_path]
        environment = {"SAS_CACHE_DIR": str(cache_directory), "OPENAI_API_KEY": None}
        result = CliRunner().invoke(app, list(map(str, arguments)), env=environment, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return run_directory

    return run_command


@pytest.fixture(scope="module")
def reference_run(run_command):
    return run_command("run")


@pytest.fixture(scope="module")
def assert_stored_values(reference_run):
    """Return a function that compares values with one section of the current version in `VALUES_PATH`."""
    version = str(read_results(reference_run).get("algorithm_version", 1))

    def assert_stored_values(section, actual, tolerance=2e-5, allow_new_keys=False):
        versions = json.loads(VALUES_PATH.read_bytes())
        if os.environ.get("SAS_WRITE_ALGORITHM_VALUES"):
            rounded = json.loads(json.dumps(actual), parse_float=lambda text: float(f"{float(text):.7g}"))
            sections = versions.setdefault(version, {})
            sections[section] = rounded | sections.get(section, {})
            VALUES_PATH.write_text(json.dumps(versions, indent=1, sort_keys=True) + "\n")
        assert version in versions, f"{VALUES_PATH} has no algorithm version {version}; see this module's docstring"
        expected = versions[version][section]
        if allow_new_keys:
            actual = {key: value for key, value in actual.items() if key in expected}
        if tolerance:
            expected = {
                key: value and pytest.approx(value, rel=tolerance, abs=tolerance) for key, value in expected.items()
            }
        assert actual == expected, f"'{section}' differs from algorithm version {version}; increment the version"

    return assert_stored_values


@pytest.mark.parametrize("method_name", METHOD_NAMES)
def test_trained_weights_and_refit(method_name, run_command, assert_stored_values):
    summary = summarize_weights(run_command("train", method_name))
    assert "refit/weights" in summary
    assert_stored_values(f"weights of {method_name}", summary)


@pytest.mark.parametrize("variant", TRAIN_OVERRIDES)
def test_optimizers_and_schedules(variant, run_command, assert_stored_values):
    run_directory = run_command("train", train=TRAIN_CONFIG | TRAIN_OVERRIDES[variant])
    assert_stored_values(f"weights of coop with {variant}", summarize_weights(run_directory))


@pytest.mark.parametrize("method_name", ["coop", "tip_adapter_f"])
def test_metrics(method_name, run_command, assert_stored_values):
    run_directory = run_command("run", method_name)
    assert read_results(run_directory)["shield"]["local_loss_classes"] == ["apple", "plum"]
    assert_stored_values(f"metrics of {method_name}", summarize_metrics(run_directory))


def test_weights_of_supplied_attributes(reference_run, assert_stored_values):
    # attributes.yaml rounds to four decimals, so the last digit can differ between CPUs.
    assert_stored_values("supplied attributes", summarize_attributes(reference_run), tolerance=3e-4)


def test_probed_attributes(run_command, assert_stored_values, httpserver):
    def build_response(request):
        prompt = json.dumps(request.get_json()["messages"][-1])
        if "object: yes" in prompt:
            text = "- table: no\n- snow: no\n- moss: no\n- stalk: yes"
        elif "synonyms" in prompt:
            text = "fruit"
        elif any(f" {class_name}" in prompt for class_name in ("apple", "leaf", "plum")):
            text = "- smooth skin\n- stalk\n- veins"
        else:
            text = "1. Table\n2. Snow\n3. Moss\n4. Stalk"
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        return Response(json.dumps({"choices": [choice]}), content_type="application/json")

    httpserver.expect_request("/v1/chat/completions", "POST").respond_with_handler(build_response)
    httpserver.expect_request("/v1/models").respond_with_json({"data": []})
    mllm = {"base_url": httpserver.url_for("/v1"), "model": "mock"}
    run_directory = run_command("probe", attributes=None, mllm=mllm, probe={"images": 1, "minimum_weight": None})
    assert_stored_values("probed attributes", summarize_attributes(run_directory), tolerance=3e-4)


def test_run_config_defaults(assert_stored_values):
    """Cache keys omit values that equal their default, so a changed default needs a new algorithm version."""
    (schema,) = {schema for schema in list_subclasses(Settings) if {"shots", "train"} <= schema.model_fields.keys()}
    assert_stored_values("run defaults", flatten_dict(get_schema_defaults(schema)), tolerance=0, allow_new_keys=True)


def test_method_option_defaults(assert_stored_values):
    defaults = flatten_dict({method_name: get_option_defaults(method_name) for method_name in METHOD_NAMES})
    assert_stored_values("option defaults", defaults, tolerance=0, allow_new_keys=True)
