"""Runs, sweeps and MLLM responses written in format 1 open whole; see `fixtures/format1/README.md`.

These tests use only the public interface, so that a refactoring leaves this file unchanged.
"""

import csv
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from typer.testing import CliRunner

import sas
from sas.cli.main import app

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "format1"
# The prefix of every absolute path in the stored files. Fingerprints hash those paths, so they cannot be rewritten.
ROOT = Path("/proc/self/cwd")
PREDICTIONS = json.loads((FIXTURE_DIRECTORY / "predictions.json").read_bytes())
CLASS_NAMES = ["apple", "leaf", "plum"]
COMMON_OVERRIDES = [
    f"backbone={ROOT}/backbone",
    f"pseudo.object_model={ROOT}/segmenter",
    "precision=fp32",
    "shots=4",
    "pseudo.gate=false",
    "shield.stand_down=false",
    "pseudo.images=2",
    "pseudo.crop_shots=2",
    "evaluation.saliency_classes=0",
]
SUPPLIED_OVERRIDES = [*COMMON_OVERRIDES, f"attributes={ROOT}/attributes.yaml"]
STATE_DICT_KEYS = {
    "zero_shot": "",
    "coop": "context",
    "cocoop": "context shift.0.bias shift.0.weight shift.2.bias shift.2.weight",
    "kgcoop": "context",
    "maple": """
        context couplings.0.bias couplings.0.weight couplings.1.bias couplings.1.weight couplings.2.bias
        couplings.2.weight deep_prompts.0 deep_prompts.1
    """,
    "promptsrc": "average context deep_prompts.0 deep_prompts.1 image_prompts",
    "lasp": """
        bias context norms.weights.image_0_layer_norm1_bias norms.weights.image_0_layer_norm1_weight
        norms.weights.image_0_layer_norm2_bias norms.weights.image_0_layer_norm2_weight
        norms.weights.image_1_layer_norm1_bias norms.weights.image_1_layer_norm1_weight
        norms.weights.image_1_layer_norm2_bias norms.weights.image_1_layer_norm2_weight
        norms.weights.image_2_layer_norm1_bias norms.weights.image_2_layer_norm1_weight
        norms.weights.image_2_layer_norm2_bias norms.weights.image_2_layer_norm2_weight
    """,
    "tcp": "context expand.bias expand.weight reduce.bias reduce.weight",
    "cpl": """
        adapter_share key_of keys levels.0.bias levels.0.weight levels.1.bias levels.1.weight projector.linear1.bias
        projector.linear1.weight projector.linear2.bias projector.linear2.weight projector.multihead_attn.in_proj_bias
        projector.multihead_attn.in_proj_weight projector.multihead_attn.out_proj.bias
        projector.multihead_attn.out_proj.weight projector.norm1.bias projector.norm1.weight projector.norm2.bias
        projector.norm2.weight projector.norm3.bias projector.norm3.weight projector.self_attn.in_proj_bias
        projector.self_attn.in_proj_weight projector.self_attn.out_proj.bias projector.self_attn.out_proj.weight
        projector_share task_adapter
    """,
    "argue": """
        bias choice.chosen context norms.weights.image_0_layer_norm1_bias norms.weights.image_0_layer_norm1_weight
        norms.weights.image_0_layer_norm2_bias norms.weights.image_0_layer_norm2_weight
        norms.weights.image_1_layer_norm1_bias norms.weights.image_1_layer_norm1_weight
        norms.weights.image_1_layer_norm2_bias norms.weights.image_1_layer_norm2_weight
        norms.weights.image_2_layer_norm1_bias norms.weights.image_2_layer_norm1_weight
        norms.weights.image_2_layer_norm2_bias norms.weights.image_2_layer_norm2_weight
    """,
    "map": "choice.chosen context key.weight query.weight tokens value.weight",
    "clip_adapter": "adapter.0.weight adapter.2.weight",
    "tip_adapter": "keys labels sharpness strength",
    "tip_adapter_f": "keys labels sharpness strength",
    "clip_lora": """
        lora.weights.image_0_self_attn_k_proj_lora_A_weight lora.weights.image_0_self_attn_k_proj_lora_B_weight
        lora.weights.image_0_self_attn_q_proj_lora_A_weight lora.weights.image_0_self_attn_q_proj_lora_B_weight
        lora.weights.image_0_self_attn_v_proj_lora_A_weight lora.weights.image_0_self_attn_v_proj_lora_B_weight
        lora.weights.image_1_self_attn_k_proj_lora_A_weight lora.weights.image_1_self_attn_k_proj_lora_B_weight
        lora.weights.image_1_self_attn_q_proj_lora_A_weight lora.weights.image_1_self_attn_q_proj_lora_B_weight
        lora.weights.image_1_self_attn_v_proj_lora_A_weight lora.weights.image_1_self_attn_v_proj_lora_B_weight
        lora.weights.image_2_self_attn_k_proj_lora_A_weight lora.weights.image_2_self_attn_k_proj_lora_B_weight
        lora.weights.image_2_self_attn_q_proj_lora_A_weight lora.weights.image_2_self_attn_q_proj_lora_B_weight
        lora.weights.image_2_self_attn_v_proj_lora_A_weight lora.weights.image_2_self_attn_v_proj_lora_B_weight
        lora.weights.text_0_self_attn_k_proj_lora_A_weight lora.weights.text_0_self_attn_k_proj_lora_B_weight
        lora.weights.text_0_self_attn_q_proj_lora_A_weight lora.weights.text_0_self_attn_q_proj_lora_B_weight
        lora.weights.text_0_self_attn_v_proj_lora_A_weight lora.weights.text_0_self_attn_v_proj_lora_B_weight
        lora.weights.text_1_self_attn_k_proj_lora_A_weight lora.weights.text_1_self_attn_k_proj_lora_B_weight
        lora.weights.text_1_self_attn_q_proj_lora_A_weight lora.weights.text_1_self_attn_q_proj_lora_B_weight
        lora.weights.text_1_self_attn_v_proj_lora_A_weight lora.weights.text_1_self_attn_v_proj_lora_B_weight
        lora.weights.text_2_self_attn_k_proj_lora_A_weight lora.weights.text_2_self_attn_k_proj_lora_B_weight
        lora.weights.text_2_self_attn_q_proj_lora_A_weight lora.weights.text_2_self_attn_q_proj_lora_B_weight
        lora.weights.text_2_self_attn_v_proj_lora_A_weight lora.weights.text_2_self_attn_v_proj_lora_B_weight
    """,
    "mmrlpp": """
        projection_down projection_up to_image.biases to_image.down to_image.shared to_image.up to_text.biases
        to_text.down to_text.shared to_text.up tokens
    """,
}

pytestmark = pytest.mark.skipif(not ROOT.exists(), reason=f"the stored paths start with {ROOT}, which needs Linux")


@pytest.fixture(autouse=True)
def mount_fixture(tmp_path, monkeypatch):
    """Make a copy of the fixture the working directory, and make `ROOT` its canonical path, as a bind mount would."""
    copy_directory = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "format1").resolve()
    original_realpath = os.path.realpath

    def resolve_path(path, **options):
        resolved_path = original_realpath(path, **options)
        if isinstance(resolved_path, str) and Path(resolved_path).is_relative_to(copy_directory):
            return str(ROOT / Path(resolved_path).relative_to(copy_directory))
        return resolved_path

    monkeypatch.chdir(copy_directory)
    monkeypatch.setattr(os.path, "realpath", resolve_path)
    monkeypatch.setenv("SAS_CACHE_DIR", str(tmp_path / "empty_cache"))


@pytest.fixture(autouse=True)
def request_log(httpserver, monkeypatch):
    """Send every HTTP request to `httpserver`, because no server listens on the stored `mllm.base_url`."""
    monkeypatch.setenv("http_proxy", httpserver.url_for("/"))
    for variable in ("no_proxy", "NO_PROXY", "OPENAI_API_KEY"):
        monkeypatch.delenv(variable, raising=False)
    return httpserver.log


@pytest.fixture
def optimizer_steps():
    steps = []
    with register_optimizer_step_pre_hook(lambda optimizer, *_: steps.append(optimizer)):
        yield steps


def run_cli(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def read_outputs(directory):
    """Return the bytes of every result, model and attribute file below `directory`, by relative path."""
    names = ("results.json", "model.safetensors", "attributes.yaml")
    return {path.relative_to(directory): path.read_bytes() for name in names for path in directory.rglob(name)}


def assert_outputs_unchanged(directory_name):
    expected = read_outputs(FIXTURE_DIRECTORY / directory_name)
    assert expected
    assert read_outputs(ROOT / directory_name) == expected


def assert_table_unchanged():
    """Compare the stored columns, which include the counts of missing and stale runs."""
    expected, actual = (
        list(csv.DictReader((root / "sweep/table.csv").read_text(encoding="utf-8").splitlines()))
        for root in (FIXTURE_DIRECTORY, ROOT)
    )
    assert {row["stale"] for row in actual} == {"0"}
    assert [{column: row[column] for column in expected[0]} for row in actual] == expected


def preprocess_image(image):
    return torch.tensor(np.array(image.resize((8, 8)))).permute(2, 0, 1) / 255


@pytest.mark.parametrize("model_name", ["zero_shot", "baseline", "shielded"])
@pytest.mark.parametrize("run_name", PREDICTIONS)
def test_load_model_reproduces_stored_predictions(run_name, model_name):
    expected = PREDICTIONS[run_name][model_name]
    rows = sas.load_model(ROOT / run_name, model=model_name).predict(list(expected))
    assert {row["image"]: row["probabilities"] for row in rows} == {
        image: pytest.approx(probabilities, abs=1e-4) for image, probabilities in expected.items()
    }


@pytest.mark.parametrize(
    ("run_name", "expected_names"),
    [("supplied_run", {"snow", "table"}), ("probed_run", {"picnic blanket", "wicker basket", "snow", "moss", "table"})],
)
def test_load_shield_reads_pseudo_images_and_swaps(run_name, expected_names):
    shield = sas.load_shield(ROOT / run_name, CLASS_NAMES, preprocess_image)
    assert set(shield.names) == expected_names

    pixels, labels = torch.linspace(0, 1, 6 * 3 * 8 * 8).view(6, 3, 8, 8), torch.arange(6) % 3
    assert len(shield.extend(pixels, labels)) == 10  # one pseudo image for each apple and each plum
    logits, local_loss = shield.split(torch.zeros(10, 3 + len(shield.prompts)))
    assert logits.shape == (6, 3)
    assert local_loss > 0

    refit = shield.refit(lambda batch: (batch.mean((2, 3)), batch.mean(3).flatten(1)), [(pixels, labels)])
    assert refit.state()["weights"].shape == (24, 3)


@pytest.mark.parametrize("run_name", ["supplied_run", "probed_run"])
def test_eval_keeps_finished_run(run_name, optimizer_steps, request_log):
    for _ in range(2):  # the second command reads whatever the first one migrated
        run_cli("eval", ROOT / run_name)
        assert_outputs_unchanged(run_name)
    assert not optimizer_steps
    assert not request_log


def test_original_command_keeps_finished_run(optimizer_steps):
    overrides = [*SUPPLIED_OVERRIDES, "shield.weight=1", "train.max_steps=10", "evaluation.saliency_classes=1"]
    run_cli("run", ROOT / "data/fruit.csv", "--out", ROOT / "supplied_run", *overrides)
    assert_outputs_unchanged("supplied_run")
    assert not optimizer_steps


def test_eval_retrains_after_attribute_edit(optimizer_steps):
    attribute_path = ROOT / "attributes.yaml"
    attribute_path.write_text(attribute_path.read_text().replace("[snow, table]", "[snow, grass]"))
    run_cli("eval", ROOT / "supplied_run")
    results = json.loads((ROOT / "supplied_run/results.json").read_bytes())
    assert results["shield"]["pseudo_images"].keys() == {"snow", "grass"}
    assert optimizer_steps


@pytest.mark.parametrize("run_name", ["supplied_run", "probed_run"])
def test_audit_reads_stored_run(run_name):
    overrides = ["model=shielded", "mitigations=group_dro", "steps=5", "ssa.T=5", "pixels.classes=0"]
    run_cli("audit", ROOT / run_name, "--out", ROOT / "audit", *overrides)
    actual = json.loads((ROOT / "audit/audit.json").read_bytes())["model"]
    expected = json.loads((FIXTURE_DIRECTORY / run_name / "results.json").read_bytes())["models"]["shielded"]
    for metric in ("accuracy", "count", "worst_group", "group_mean"):
        assert actual[metric] == pytest.approx(expected[metric])
    assert_outputs_unchanged(run_name)


def test_table_has_no_stale_run():
    (ROOT / "sweep/table.csv").unlink()
    run_cli("table", ROOT / "sweep")
    assert_table_unchanged()
    assert_outputs_unchanged("sweep")


def test_repeated_sweep_finds_jobs_with_unchanged_defaults_finished(optimizer_steps):
    (ROOT / "sweep/table.csv").unlink()
    overrides = [*SUPPLIED_OVERRIDES, "methods=tip_adapter"]
    run_cli("sweep", ROOT / "sweep.yaml", "--data", ROOT / "data", "--out", ROOT / "sweep", *overrides)
    assert not optimizer_steps
    assert_outputs_unchanged("sweep")
    assert_table_unchanged()


def run_probe():
    base_url = yaml.safe_load((ROOT / "probed_run/config.yaml").read_bytes())["mllm"]["base_url"]
    overrides = [f"mllm.base_url={base_url}", "mllm.model=mock", "mllm.retries=0", "probe.images=1", "probe.wordings=1"]
    run_cli("probe", ROOT / "data/fruit.csv", "--out", ROOT / "new_run", *COMMON_OVERRIDES, *overrides)


def test_cached_mllm_responses_are_found(request_log, monkeypatch):
    monkeypatch.setenv("SAS_CACHE_DIR", str(ROOT / "cache"))
    run_probe()
    assert not request_log
    actual, expected = (
        yaml.safe_load((ROOT / name).read_bytes())["classes"]
        for name in ("new_run/attributes.yaml", "probed_attributes.yaml")
    )
    for class_name in CLASS_NAMES:
        for role in ("spurious", "core", "non_core"):
            assert actual[class_name][role] == pytest.approx(expected[class_name][role], abs=3e-4)


def test_empty_cache_causes_mllm_requests(request_log):
    """The control for the previous test: `request_log` does record requests."""
    with pytest.raises(sas.SasError):
        run_probe()
    assert request_log


@pytest.mark.parametrize("method_name", STATE_DICT_KEYS)
def test_state_dict_keys(method_name):
    overrides = [f"method={method_name}", "train.max_steps=1", "train.views=1", "shield.refit=false"]
    run_cli("train", ROOT / "data/fruit.csv", "--out", ROOT / "new_run", *SUPPLIED_OVERRIDES, *overrides)
    assert load_file(ROOT / "new_run/model.safetensors").keys() == {
        f"{model_name}/{key}" for model_name in ("baseline", "shielded") for key in STATE_DICT_KEYS[method_name].split()
    }
